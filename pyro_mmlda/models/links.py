"""The links of Deep-mMLDA: a normal latent for every node."""

from collections.abc import Mapping

import pyro
import torch
from pyro.distributions import TorchDistribution
from torch import Tensor, nn

from pyro_mmlda.data.structure import Structure
from pyro_mmlda.distributions import DiagonalNormal
from pyro_mmlda.models import sites
from pyro_mmlda.models.calls import drawn
from pyro_mmlda.models.graph import Link, NodePriors
from pyro_mmlda.models.priors import Concentrations, normal_scale

WINNING_LOGIT = 7.0
_VECTOR_LANES = 16
"""On a CPU, a softmax along a shorter last dimension is ten times slower than one across it."""


class NormalLink(Link):
    """From a normal latent to proportions, and from those to the mean of each child's latent."""

    n_latents: int
    prior_scale: float

    def __init__(self, node: str, structure: Structure, priors: Concentrations) -> None:
        super().__init__()
        self.sizes = {child: structure.sizes[child] for child in structure.children[node]}
        if self.sizes:
            scales = [normal_scale(priors.alpha_c[name], size) for name, size in self.sizes.items()]
            self.usual_scales = scales
            self.log_scales = nn.Parameter(torch.tensor(scales).log())

    def proportions(self, z: Tensor) -> Tensor:
        raise NotImplementedError

    def link_logits(self) -> list[Tensor]:
        """B: for each child, (own categories, its categories)."""
        raise NotImplementedError

    def set_logits(self, link_logits: Mapping[str, Tensor]) -> None:
        """Set B."""
        raise NotImplementedError

    def start_at(self, link_logits: Mapping[str, Tensor]) -> Tensor:
        """Start anew at B. Returns, for each category, a latent at which it has nearly all."""
        raise NotImplementedError

    def logit_shifts(self, shifts: Tensor) -> Tensor:
        """From (..., latents) shifts of the latent to those of each category's logit."""
        raise NotImplementedError

    def curvature(self, z: Tensor, of_proportions: Tensor, pull: Tensor) -> Tensor:
        """That of a log-likelihood in the latent, from its curvature in the proportions.

        `pull` is its slope in the latent. Where it presses a share towards 0, the link's own bend
        adds as much again.
        """
        raise NotImplementedError

    def slopes_of_tokens(self, z: Tensor, tokens: Tensor) -> Tensor:
        """The log-likelihood's, from (rows, latents) tokens that bear on each latent."""
        raise NotImplementedError

    def prior(self, origin: Tensor) -> TorchDistribution:
        return DiagonalNormal(origin.new_zeros(self.n_latents), origin + self.prior_scale)

    def sample(self, node: str, prior: TorchDistribution) -> Tensor:
        theta = self.proportions(pyro.sample(sites.latent(node), prior))
        return pyro.deterministic(sites.proportions(node), theta, event_dim=1)

    def typical(self, prior: TorchDistribution) -> Tensor:
        return self.proportions(prior.mean)

    def below(self, theta: Tensor) -> NodePriors:
        children = zip(self.present_logits().items(), self.log_scales.exp(), strict=True)
        return {child: DiagonalNormal(theta @ b, scale) for (child, b), scale in children}

    def log_prior(self, firmness: float) -> Tensor:
        """A weak one for B, and for each log-spread `firmness` times its number of latents."""
        usual, sizes = map(self.log_scales.new_tensor, (self.usual_scales, [*self.sizes.values()]))
        of_links = torch.stack([b.square().sum() for b in self.link_logits()]) / (2 * usual) ** 2
        return -0.5 * (of_links + firmness * sizes * (self.log_scales - usual.log()).square()).sum()

    def present_logits(self) -> dict[str, Tensor]:
        """Each child's B, which follows from its psi where that is drawn."""
        found = dict(zip(self.sizes, self.link_logits(), strict=True))
        for child, estimate in found.items():
            if (psi := drawn(sites.links(child))) is not None:
                # psi says nothing of a row's mean logit, which no proportion depends on.
                found[child] = psi.log() + (estimate - psi.log()).mean(1, keepdim=True)
        return found


class SoftmaxLink(NormalLink):
    """A set number of categories, with `theta = softmax(z)`."""

    centre: Tensor

    def __init__(self, node: str, structure: Structure, priors: Concentrations) -> None:
        super().__init__(node, structure, priors)
        self.n_latents = size = structure.sizes[node]
        self.prior_scale = normal_scale(priors.alpha, size)
        self.register_buffer("centre", torch.zeros(size))
        self.links = nn.ParameterList(torch.zeros(size, n) for n in self.sizes.values())

    def prior(self, origin: Tensor) -> TorchDistribution:
        return DiagonalNormal(self.centre, origin + self.prior_scale)

    def expect(self, sizes: Tensor) -> None:
        """Centre the prior on classes of these sizes, or a rare one would absorb other rows."""
        logits = (sizes + 1).log()
        self.centre.copy_(logits - logits.mean())

    def proportions(self, z: Tensor) -> Tensor:
        if z.dim() > 1 and z.shape[-1] < _VECTOR_LANES:
            return z.mT.softmax(-2).mT.contiguous()
        return z.softmax(-1)

    def curvature(self, z: Tensor, of_proportions: Tensor, pull: Tensor) -> Tensor:
        theta = self.proportions(z)
        of_logs = of_proportions * theta[:, :, None] * theta[:, None]
        of_logs.diagonal(0, 1, 2).sub_(pull.clamp_max(0))
        # The Jacobian of the proportions' logarithms is the identity, less theta in every row.
        of_logs.addcmul_(of_logs.sum(2, keepdim=True), theta[:, None], value=-1)
        return of_logs.addcmul_(theta[:, :, None], of_logs.sum(1, keepdim=True), value=-1)

    def slopes_of_tokens(self, z: Tensor, tokens: Tensor) -> Tensor:
        return tokens - self.proportions(z) * tokens.sum(1, keepdim=True)

    def logit_shifts(self, shifts: Tensor) -> Tensor:
        return shifts - shifts.mean(-1, keepdim=True)  # A softmax sees only differences.

    def link_logits(self) -> list[Tensor]:
        return list(self.links)

    @torch.no_grad()
    def set_logits(self, link_logits: Mapping[str, Tensor]) -> None:
        for child, link in zip(self.sizes, self.links, strict=True):
            link.copy_(link_logits[child])

    def start_at(self, link_logits: Mapping[str, Tensor]) -> Tensor:
        self.set_logits(link_logits)
        return WINNING_LOGIT * torch.eye(self.n_latents)
