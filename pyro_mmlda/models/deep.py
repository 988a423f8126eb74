"""Deep-mMLDA's generative model."""

import math
from collections.abc import Mapping

import pyro
import torch
from pyro.distributions import TorchDistribution
from torch import Tensor, nn

from pyro_mmlda.data.batch import Batch
from pyro_mmlda.data.structure import Structure
from pyro_mmlda.distributions import DiagonalNormal
from pyro_mmlda.models import sites
from pyro_mmlda.models.base import Proportions, TopicModel, observe
from pyro_mmlda.models.likelihoods import Likelihood
from pyro_mmlda.models.named import Named
from pyro_mmlda.models.priors import Priors, normal_scale


class Link(nn.Module):
    """One concept's parameters in the upper layer: B and sigma of `Normal(theta B, sigma)`."""

    def __init__(self, n_topics: int, n_categories: int, scale: float) -> None:
        super().__init__()
        self.logits = nn.Parameter(torch.zeros(n_topics, n_categories))
        self.log_scale = nn.Parameter(torch.tensor(math.log(scale)))


class Topics(nn.Module):
    """The upper layer: `theta = softmax(z)`, and a link to each concept."""

    def __init__(self, n_topics: int, structure: Structure, priors: Priors) -> None:
        super().__init__()
        self.n_topics = self.n_latents = n_topics
        self.prior_scale = normal_scale(priors.alpha, n_topics)
        self.links = Named(
            {
                concept: Link(n_topics, size, normal_scale(priors.alpha_of(concept), size))
                for concept, size in structure.n_categories.items()
            }
        )

    def proportions(self, z: Tensor) -> Tensor:
        return z.softmax(-1)

    def link_logits(self, concept: str) -> Tensor:
        return self.links[concept].logits


class DeepModel(TopicModel):
    """Eq. 1-3 of Aoki et al. Without `topics`, the concepts are independent.

    z   ~ Normal(0, s)                theta   = softmax(z)
    z_c ~ Normal(theta B_c, sigma_c)  theta_c = softmax(z_c)
    x_m ~ likelihood_m(theta_c)
    """

    def __init__(
        self, structure: Structure, priors: Priors, likelihoods: Mapping[str, Likelihood]
    ) -> None:
        super().__init__(structure, priors)
        self.likelihoods = Named(likelihoods)
        self.topics: Topics | None = None

    def forward(self, batch: Batch) -> Proportions:
        self.parameter_prior()
        with sites.rows_plate(batch):
            proportions = self.sample_proportions()
            for modality, totals in batch.totals.items():
                likelihood = self.likelihoods[modality](self.mix(modality, proportions), totals)
                observe(modality, likelihood, batch)
        return proportions

    def sample_proportions(self) -> Proportions:
        proportions: Proportions = {}
        if self.topics is not None:
            theta = self.topics.proportions(pyro.sample(sites.latent(), self.topic_prior()))
            proportions[None] = sites.record_proportions(None, theta)
        for concept in self.structure.members:
            z = pyro.sample(
                sites.latent(concept), self.concept_prior(concept, proportions.get(None))
            )
            proportions[concept] = sites.record_proportions(concept, z.softmax(-1))
        return proportions

    def topic_prior(self) -> TorchDistribution:
        assert self.topics is not None
        return self._centred_normal(self.topics.n_latents, self.topics.prior_scale)

    def concept_prior(self, concept: str, theta: Tensor | None) -> TorchDistribution:
        if self.topics is None or theta is None:
            size = self.structure.n_categories[concept]
            return self._centred_normal(size, normal_scale(self.priors.alpha, size))
        scale = self.topics.links[concept].log_scale.exp()
        return DiagonalNormal(theta @ self.topics.link_logits(concept), scale)

    def parameter_prior(self) -> None:
        terms = [likelihood.log_prior() for _, likelihood in self.likelihoods.items()]
        if present := [term for term in terms if term is not None]:
            pyro.factor("parameter_prior", torch.stack(present).sum())

    def _centred_normal(self, size: int, scale: float) -> TorchDistribution:
        return DiagonalNormal(self.origin.expand(size), self.origin + scale)
