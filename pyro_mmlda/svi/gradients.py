"""One batch's ELBO and its gradients."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from pyro_mmlda.data.batch import Batch
from pyro_mmlda.models.traces import Program
from pyro_mmlda.svi.elbo import elbo_terms


class Gradients(NamedTuple):
    names: list[str]
    terms: Tensor
    """The values of `elbo_terms`, stacked."""
    of_parameters: Sequence[Tensor | None]


def gradients(model: Program, guide: Program, batch: Batch, parameters: list[Tensor]) -> Gradients:
    terms = elbo_terms(model, guide, batch)
    found = torch.autograd.grad(terms["loss"], parameters, allow_unused=True)
    terms["loss"] = terms["loss"].detach()
    return Gradients(list(terms), torch.stack(list(terms.values())), found)
