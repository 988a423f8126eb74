"""What the distributions of a row, given its proportions of the categories, have in common."""

import copy
from typing import Any, ClassVar, Self

import torch
from pyro.distributions import TorchDistribution
from torch import Tensor


class GivenProportions(TorchDistribution):
    arg_constraints: ClassVar[dict[str, Any]] = {}
    proportions: Tensor
    """(..., categories)."""

    def expand(self, batch_shape: Any, _instance: Any = None) -> Self:
        if tuple(batch_shape) == self.batch_shape:
            return self
        expanded = copy.copy(self)
        expanded.proportions = self.proportions.expand(*batch_shape, -1)
        expanded._batch_shape = torch.Size(batch_shape)
        return expanded
