"""Deep-mMLDA's generative model."""

from collections.abc import Mapping

import pyro
import torch
from pyro.distributions import TorchDistribution
from torch import Tensor

from pyro_mmlda.data.batch import Batch
from pyro_mmlda.data.structure import Structure
from pyro_mmlda.distributions import DiagonalNormal
from pyro_mmlda.models import sites
from pyro_mmlda.models.base import Proportions, TopicModel, observe
from pyro_mmlda.models.likelihoods import Likelihood
from pyro_mmlda.models.links import Topics
from pyro_mmlda.models.named import Named
from pyro_mmlda.models.priors import Concentrations, normal_scale


class DeepModel(TopicModel):
    """Eq. 1-3 of Aoki et al. Without `topics`, the concepts are independent.

    z   ~ Normal(0, s)                theta   = softmax(z)
    z_c ~ Normal(theta B_c, sigma_c)  theta_c = softmax(z_c)
    x_m ~ likelihood_m(theta_c)
    """

    def __init__(
        self, structure: Structure, priors: Concentrations, likelihoods: Mapping[str, Likelihood]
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
        for concept, prior in self.concept_priors(proportions.get(None)).items():
            z = pyro.sample(sites.latent(concept), prior)
            proportions[concept] = sites.record_proportions(concept, z.softmax(-1))
        return proportions

    def topic_prior(self) -> TorchDistribution:
        assert self.topics is not None
        return self._centred_normal(self.topics.n_latents, self.topics.prior_scale)

    def concept_priors(self, theta: Tensor | None) -> dict[str, TorchDistribution]:
        """The prior of each concept's logits, given the topic proportions if there are any."""
        if self.topics is not None and theta is not None:
            return {name: DiagonalNormal(*link) for name, link in self.topics.below(theta).items()}
        return {
            concept: self._centred_normal(size, normal_scale(self.priors.alpha, size))
            for concept, size in self.structure.n_categories.items()
        }

    def parameter_prior(self) -> None:
        terms = [likelihood.log_prior() for _, likelihood in self.likelihoods.items()]
        if present := [term for term in terms if term is not None]:
            pyro.factor(sites.PARAMETER_PRIOR, torch.stack(present).sum())

    def _centred_normal(self, size: int, scale: float) -> TorchDistribution:
        return DiagonalNormal(self.origin.new_zeros(size), self.origin.new_full((), scale))
