"""The original mMLDA, with every assignment summed out."""

from collections.abc import Mapping

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from pyro_mmlda.data.batch import Batch
from pyro_mmlda.data.structure import Structure
from pyro_mmlda.distributions import MixtureMultinomial
from pyro_mmlda.models import sites
from pyro_mmlda.models.base import Proportions, TopicModel, observe
from pyro_mmlda.models.named import NamedTensors
from pyro_mmlda.models.priors import Concentrations


class DirichletModel(TopicModel):
    """Section 2 of Aoki et al. Without an upper layer, theta is over the categories.

    psi_c ~ Dirichlet(alpha_c)    phi_m ~ Dirichlet(beta_m)    theta ~ Dirichlet(alpha)
    x_m   ~ Multinomial(theta psi_c phi_m)

    `estimates` holds one value of each psi and phi. The model never reads it; samplers start there.
    """

    def __init__(self, structure: Structure, priors: Concentrations) -> None:
        super().__init__(structure, priors)
        self.top = None if structure.n_topics else next(iter(structure.members))
        """The level whose proportions are sampled."""
        self.n_top = structure.n_topics or structure.n_categories[str(self.top)]
        self.concentrations: dict[str, float] = {}
        shapes = {}
        for concept, size in structure.n_categories.items() if structure.n_topics else ():
            self.concentrations[sites.links(concept)] = priors.alpha_c[concept]
            shapes[sites.links(concept)] = self.n_top, size
        for modality, width in structure.widths.items():
            self.concentrations[sites.components(modality)] = priors.beta[modality]
            shapes[sites.components(modality)] = structure.total_categories(modality), width
        self.estimates = NamedTensors({name: torch.full(s, 1 / s[1]) for name, s in shapes.items()})

    def forward(self, batch: Batch) -> Proportions:
        drawn = {
            name: pyro.sample(name, self._dirichlet(value, self.estimates[name].shape).to_event(1))
            for name, value in self.concentrations.items()
        }
        if self.structure.n_topics:
            # The data identifies these products even where it leaves psi and phi free.
            for modality, product in self.features(drawn).items():
                pyro.deterministic(sites.topic_features(modality), product, event_dim=2)
        with sites.rows_plate(batch):
            prior = self._dirichlet(self.priors.alpha, (self.n_top,))
            proportions = self.spread(pyro.sample(sites.proportions(self.top), prior), drawn)
            for modality, totals in batch.totals.items():
                phi = drawn[sites.components(modality)]
                likelihood = MixtureMultinomial(self.mix(modality, proportions), phi, totals)
                observe(modality, likelihood, batch)
        return proportions

    def spread(self, theta: Tensor, drawn: Mapping[str, Tensor]) -> Proportions:
        """`theta`, and `theta psi` for each concept below it."""
        below = self.structure.members if self.structure.n_topics else ()
        return {self.top: theta} | {
            concept: torch.einsum("...k,...kl->...l", theta, drawn[sites.links(concept)])
            for concept in below
        }

    def features(self, drawn: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """For each modality, the matrix that takes theta to feature probabilities: psi phi."""
        products = {name: drawn[sites.components(name)] for name in self.structure.widths}
        if not self.structure.n_topics:
            return products
        links: Proportions = {name: drawn[sites.links(name)] for name in self.structure.members}
        return {name: self.mix(name, links) @ phi for name, phi in products.items()}

    def _dirichlet(self, concentration: float, shape: tuple[int, ...]) -> dist.Dirichlet:
        return dist.Dirichlet((self.origin + concentration).expand(shape))
