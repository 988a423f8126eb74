"""The one Pyro program of the topic models. They differ only in the links of their nodes."""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import pyro
import torch
from pyro import poutine
from pyro.distributions import TorchDistribution
from torch import Tensor, nn

from pyro_mmlda.data.batch import Batch
from pyro_mmlda.data.structure import Structure
from pyro_mmlda.distributions.multinomial import FactorisedMultinomial
from pyro_mmlda.models import sites
from pyro_mmlda.models.calls import Part, calling, rows_plate
from pyro_mmlda.models.likelihoods import Likelihood
from pyro_mmlda.models.named import Named
from pyro_mmlda.models.priors import Concentrations

NodePriors: TypeAlias = dict[str, Any]
"""For some nodes, the distribution of the latent, or the proportions if the parent fixes them."""


class Proportions(dict[str, Tensor]):
    """Those of each node, from the top down. As in `transform`, None asks for the top one's."""

    def __missing__(self, key: Any) -> Tensor:
        if key is not None:
            raise KeyError(key)
        return next(iter(self.values()))

    @classmethod
    def stack(cls, draws: list["Proportions"]) -> "Proportions":
        return cls({node: torch.stack([draw[node] for draw in draws]) for node in draws[0]})


class Link(nn.Module):
    """How a node gets its proportions, and what they say of its children."""

    def prior(self, origin: Tensor) -> TorchDistribution:
        """That of its latent if it has no parent. `origin` is a zero on the model's device."""
        raise NotImplementedError

    def sample(self, node: str, prior: Any) -> Tensor:
        """Draw the proportions, through the node's Pyro sites."""
        raise NotImplementedError

    def typical(self, prior: Any) -> Tensor:
        """The proportions at the centre of a prior."""
        raise NotImplementedError

    def below(self, theta: Tensor) -> NodePriors:
        raise NotImplementedError


class TopicModel(Part):
    """A Pyro model that is called with a `Batch`."""

    origin: Tensor
    """A zero on the model's device."""

    def __init__(
        self, structure: Structure, priors: Concentrations, likelihoods: Mapping[str, Likelihood]
    ) -> None:
        super().__init__()
        self.structure, self.priors = structure, priors
        self.likelihoods = Named(likelihoods)
        self.nodes: Named[Any] = Named({})
        self.register_buffer("origin", torch.zeros(()), persistent=False)

    def __call__(self, batch: Batch, *arguments: Any, **options: Any) -> Any:
        with calling(batch):
            return super().__call__(batch, *arguments, **options)

    def forward(self, batch: Batch) -> Proportions:
        self.parameter_prior()
        with rows_plate(batch):
            proportions = self.sample_proportions()
            for modality, totals in batch.totals.items():
                likelihood = self.likelihoods[modality](self.mix(modality, proportions), totals)
                observe(modality, likelihood, batch)
        return proportions

    def rows_plate(self) -> pyro.plate:
        """The plate over the batch's rows, in which a variant's `forward` may add sites."""
        return rows_plate(self.batch)

    def parameter_prior(self) -> None:
        """Score or sample what all rows share."""
        raise NotImplementedError

    def sample_proportions(self) -> Proportions:
        return self.walk(lambda node, prior: self.nodes[node].sample(node, prior))

    def top_priors(self) -> NodePriors:
        top = self.structure.top
        return {top: self.nodes[top].prior(self.origin)}

    def child_priors(self, node: str, theta: Tensor) -> NodePriors:
        """The priors of a node's children, given its proportions."""
        return self.nodes[node].below(theta)

    def walk(
        self, choose: Callable[[str, Any], Tensor], priors: NodePriors | None = None
    ) -> Proportions:
        """Go down the graph, with `choose` giving each node's proportions from its prior."""
        priors, proportions = dict(self.top_priors() if priors is None else priors), Proportions()
        for node, children in self.structure.children.items():
            if node in priors:
                proportions[node] = choose(node, priors[node])
                if children:
                    priors |= self.child_priors(node, proportions[node])
        return proportions

    def spread(self, given: Mapping[str, Tensor]) -> Proportions:
        """Some nodes' proportions, and the typical ones of all that lies below them."""

        def typical(node: str, prior: Any) -> Tensor:
            return given[node] if node in given else self.nodes[node].typical(prior)

        return self.walk(typical, dict.fromkeys(given))

    def mix(self, modality: str, proportions: Mapping[str, Tensor]) -> Tensor:
        """The proportions behind a modality. Concepts that share it each give an equal part."""
        owners = [proportions[concept] for concept in self.structure.owners(modality)]
        return owners[0] if len(owners) == 1 else torch.cat(owners, -1) / len(owners)

    def from_top(self, phi: Mapping[str, Tensor], drawn: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Some modalities' components, times every psi on the way to them from the top node."""
        structure, like = self.structure, next(iter(phi.values()), self.origin)
        if not structure.parents:
            return dict(phi)
        identity = torch.eye(structure.sizes[structure.top]).to(like)
        reach = {structure.top: identity.expand(*like.shape[:-2], -1, -1)}
        for node in list(structure.sizes)[1:]:
            reach[node] = reach[structure.parents[node]] @ drawn[sites.links(node)]
        return {name: self.mix(name, reach) @ matrix for name, matrix in phi.items()}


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
