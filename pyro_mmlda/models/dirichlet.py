"""The original mMLDA, with every assignment summed out."""

from collections.abc import Mapping
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from pyro_mmlda.data.structure import Structure
from pyro_mmlda.distributions import MixtureMultinomial
from pyro_mmlda.kernels.normals import Normals
from pyro_mmlda.models import sites
from pyro_mmlda.models.calls import current_call
from pyro_mmlda.models.categories import Categories
from pyro_mmlda.models.graph import Link, NodePriors, TopicModel
from pyro_mmlda.models.likelihoods import Likelihood
from pyro_mmlda.models.named import NamedTensors
from pyro_mmlda.models.priors import Concentrations
from pyro_mmlda.models.sampled_normals import SampledNormals


class DirichletLink(Link):
    """Only the top node's proportions are random. A child's are its parent's times psi."""

    def __init__(self, node: str, structure: Structure, alpha: float) -> None:
        super().__init__()
        self.size, self.child_names = structure.sizes[node], structure.children[node]
        self.alpha = alpha

    def prior(self, origin: Tensor) -> dist.Dirichlet:
        return dist.Dirichlet((origin + self.alpha).expand(self.size))

    def sample(self, node: str, prior: Any) -> Tensor:
        if isinstance(prior, Tensor):
            # An export puts a row's own proportions at this site, but new tokens follow theta psi.
            pyro.deterministic(sites.proportions(node), prior, event_dim=1)
            return prior
        return pyro.sample(sites.proportions(node), prior)

    def typical(self, prior: Tensor) -> Tensor:
        return prior

    def below(self, theta: Tensor) -> NodePriors:
        shared = current_call.get().shared
        return {
            child: torch.einsum("...k,...kl->...l", theta, shared[sites.links(child)])
            for child in self.child_names
        }


class _SampledMixture(Likelihood):
    def __init__(self, modality: str) -> None:
        super().__init__()
        self.site = sites.components(modality)

    def forward(self, proportions: Tensor, totals: Tensor) -> MixtureMultinomial:
        return MixtureMultinomial(proportions, current_call.get().shared[self.site], totals)


class DirichletModel(TopicModel):
    """Section 2 of Aoki et al., at any depth. For a concept c with the parent p:

    psi_c   ~ Dirichlet(alpha_c)    phi_m ~ Dirichlet(beta_m)    theta ~ Dirichlet(alpha)
    theta_c = theta_p psi_c         x_m   ~ Multinomial(theta_c phi_m)

    The modalities in `reals` are Gaussian instead, with priors that follow from those clusters.

    `estimates` holds one value of each site that rows share. The model never reads it; samplers
    start there.
    """

    def __init__(
        self,
        structure: Structure,
        priors: Concentrations,
        reals: Mapping[str, Categories] | None = None,
    ) -> None:
        reals = reals or {}
        gaussians = {name: SampledNormals(name, start) for name, start in reals.items()}
        likelihoods = {m: gaussians.get(m) or _SampledMixture(m) for m in structure.widths}
        super().__init__(structure, priors, likelihoods)
        self.gaussians = gaussians
        for node in structure.sizes:
            self.nodes[node] = DirichletLink(node, structure, priors.alpha)
        self.concentrations: dict[str, float] = {}
        shapes = {}
        for concept, parent in structure.parents.items():
            self.concentrations[sites.links(concept)] = priors.alpha_c[concept]
            shapes[sites.links(concept)] = structure.sizes[parent], structure.sizes[concept]
        for modality, width in structure.widths.items():
            if modality not in reals:
                self.concentrations[sites.components(modality)] = priors.beta[modality]
                shapes[sites.components(modality)] = structure.total_categories(modality), width
        estimates = {name: torch.full(shape, 1 / shape[1]) for name, shape in shapes.items()}
        for modality, start in reals.items():
            assert start.normals is not None
            estimates |= gaussians[modality].named(start.normals)
        self.estimates = NamedTensors({name: x.contiguous() for name, x in estimates.items()})

    def parameter_prior(self) -> None:
        drawn = {}
        for name, concentration in self.concentrations.items():
            prior = dist.Dirichlet((self.origin + concentration).expand(self.estimates[name].shape))
            drawn[name] = self.sample_shared(name, prior.to_event(1))
        for modality, gaussian in self.gaussians.items():
            drawn |= gaussian.sample_normals()
            pyro.deterministic(sites.components(modality), gaussian.centres(drawn), event_dim=2)
        # The data identifies these products even where it leaves psi and phi free.
        for modality, product in self.features(drawn).items() if self.structure.parents else ():
            pyro.deterministic(sites.top_features(modality), product, event_dim=2)

    def normals(self, values: Mapping[str, Tensor]) -> dict[str, Normals]:
        """Each real modality's, in double precision, from the values of sites."""
        return {
            name: Normals(*(x.double() for x in gaussian.read(values)))
            for name, gaussian in self.gaussians.items()
        }

    def normal_sites(self) -> set[str]:
        """The latent sites whose values are not proportions."""
        return {site(name) for name in self.gaussians for site in (sites.means, sites.scales)}

    def features(self, drawn: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """For each modality, the matrix that takes them to probabilities or means: psi phi."""
        phi = {
            m: self.gaussians[m].centres(drawn)
            if m in self.gaussians
            else drawn[sites.components(m)]
            for m in self.structure.widths
        }
        return self.from_top(phi, drawn)
