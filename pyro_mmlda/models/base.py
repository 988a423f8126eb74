"""What the topic models share: rows whose modalities follow from category proportions."""

from collections.abc import Mapping
from typing import TypeAlias

import pyro
import torch
from pyro import poutine
from pyro.distributions import TorchDistribution
from torch import Tensor, nn

from pyro_mmlda.data.batch import Batch
from pyro_mmlda.data.structure import Structure
from pyro_mmlda.distributions.multinomial import FactorisedMultinomial
from pyro_mmlda.models import sites
from pyro_mmlda.models.priors import Concentrations

Proportions: TypeAlias = dict[str | None, Tensor]
"""Each concept's category proportions and, under None, the topic proportions."""


class TopicModel(nn.Module):
    """A Pyro model that is called with a `Batch`."""

    origin: Tensor
    """A zero on the model's device."""

    def __init__(self, structure: Structure, priors: Concentrations) -> None:
        super().__init__()
        self.structure, self.priors = structure, priors
        self.register_buffer("origin", torch.zeros(()), persistent=False)

    def mix(self, modality: str, proportions: Mapping[str | None, Tensor]) -> Tensor:
        """The proportions behind a modality. Concepts that share it each give an equal part."""
        owners = [proportions[concept] for concept in self.structure.owners(modality)]
        return owners[0] if len(owners) == 1 else torch.cat(owners, -1) / len(owners)


def observe(modality: str, likelihood: TorchDistribution, batch: Batch) -> None:
    """Score a modality's observed rows with their weights, or draw it if it has no values."""
    value = batch.values.get(modality)
    with poutine.scale(scale=batch.weights[modality]):
        if isinstance(likelihood, FactorisedMultinomial):
            # A missing row has no tokens, so it scores 0 without a mask.
            pyro.sample(sites.observation(modality), likelihood, obs=value)
            return
        with poutine.mask(mask=batch.observed[modality]):
            dense = None if value is None else value.to_dense()
            pyro.sample(sites.observation(modality), likelihood, obs=dense)
