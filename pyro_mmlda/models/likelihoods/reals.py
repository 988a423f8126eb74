"""The likelihoods of real values."""

from collections.abc import Mapping

import pyro.distributions as dist
import torch
from pyro.distributions import TorchDistribution
from torch import Tensor, nn

from pyro_mmlda.data.schema import Kind
from pyro_mmlda.distributions.inverse_wishart import scale_prior
from pyro_mmlda.distributions.normal import PartlyKnownNormal
from pyro_mmlda.distributions.normal_mixture import ClassBound, NormalMixture
from pyro_mmlda.kernels.normals import Normals, prior_rows
from pyro_mmlda.kernels.pieces import grams
from pyro_mmlda.models import sites
from pyro_mmlda.models.calls import drawn
from pyro_mmlda.models.categories import Categories
from pyro_mmlda.models.likelihoods.base import BuiltIn, Usage

_LEAST_ROWS = 0.01
"""These hold the mean of a category that has no rows."""

_PRIOR_SCALE = 3.0
"""Of a category's mean, in standard units, where that is sampled."""


class _Real(BuiltIn):
    """Its parameters are in standard units, so that one learning rate suits any data."""

    kind: Kind = "real"
    takes_holes = True
    centre: Tensor
    unit: Tensor

    def setup(self, start: Categories) -> None:
        self.register_buffer("centre", start.overall_mean())
        self.register_buffer("unit", start.overall_scale())

    def components(self, values: Mapping[str, Tensor]) -> Tensor:
        return self.centre + values[sites.means(self.modality)] * self.unit


class Gaussian(_Real):
    """`sum_l theta_l Normal(mu_l, Sigma_l)`: a real vector is one token, which draws its category.

    Sigma is full for up to 12 features, and diagonal beyond.
    """

    first_means: Tensor
    first_factors: Tensor
    prior_means: Tensor
    prior_factors: Tensor
    mean_rows: Tensor
    spread_rows: Tensor

    def setup(self, start: Categories) -> None:
        super().setup(start)
        assert start.normals is not None
        normals, self.are_classes = start.normals, start.are_classes
        buffers = {
            "first_means": normals.means,
            "first_factors": normals.factors,
            "prior_means": normals.means.clone(),
            "prior_factors": normals.pooled(start.sizes).factors.clone(),
            "mean_rows": start.anchor * start.sizes + _LEAST_ROWS,
            "spread_rows": torch.full_like(start.sizes, prior_rows(len(start.variances))),
        }
        for name, value in buffers.items():
            self.register_buffer(name, value.contiguous())
        # Changes are in units of each category's own first spread, so one rate suits any data.
        self.moves = nn.Parameter(torch.zeros_like(normals.means))
        self.stretches = nn.Parameter(torch.zeros_like(self.first_factors))

    def normals(self) -> Normals:
        return Normals(self.first_means, self.first_factors).moved(self.moves, self.stretches)

    @torch.no_grad()
    def restart_at(self, normals: Normals) -> None:
        self.first_means.copy_(normals.means)
        self.first_factors.copy_(normals.factors)
        self.moves.zero_()
        self.stretches.zero_()

    def site_priors(self, beta: float) -> dict[str, TorchDistribution]:
        of_means = dist.Normal(torch.zeros_like(self.first_means), _PRIOR_SCALE).to_event(2)
        of_factors = scale_prior(self.prior_factors, prior_rows(len(self.unit)))
        return dict(zip(self._sites(), (of_means, of_factors), strict=True))

    def estimates(self) -> dict[str, Tensor]:
        return dict(zip(self._sites(), self.normals(), strict=True))

    def draw_about_estimates(self, usage: Usage, beta: Tensor) -> dict[str, Tensor]:
        normals, n_rows = self.normals(), usage.weights
        moves = torch.randn_like(self.moves) / (n_rows + 1).sqrt()
        # A deviation's logarithm is known twice as well as a correlation is.
        n_rows = n_rows + prior_rows(len(self.unit))
        known = (
            n_rows[..., None] * (1 + torch.eye(len(self.unit))) if normals.is_full else 2 * n_rows
        )
        stretches = torch.randn_like(self.stretches) / known.sqrt()
        return dict(zip(self._sites(), normals.moved(moves, stretches), strict=True))

    def _sites(self) -> tuple[str, str]:
        return sites.means(self.modality), sites.scales(self.modality)

    def forward(self, proportions: Tensor, totals: Tensor) -> TorchDistribution:
        form = ClassBound if self.training and self.are_classes else NormalMixture
        centre, holes = self.centre + self.content_shift(), self.modality in self.batch.holes
        means, factors = map(drawn, self._sites())
        normals = self.normals() if means is None or factors is None else Normals(means, factors)
        return form(proportions, normals, centre, self.unit, holes)

    def expected(self, draws: Tensor) -> Tensor:
        return super().expected(self._summarised(draws))

    def spread(self, draws: Tensor) -> Tensor:
        return super().spread(self._summarised(draws))

    def _summarised(self, draws: Tensor) -> Tensor:
        """A normal guide's tails reach into other classes, so those go by the mean logits."""
        if self.are_classes:
            return draws.clamp_min(1e-30).log().mean(0, keepdim=True).softmax(-1)
        return draws.mean(0, keepdim=True)

    def curvature(self, row: NormalMixture, x: Tensor) -> Tensor:
        found = row.by_category(x).softmax(1)
        slopes = found / ((found * row.proportions).sum(1, keepdim=True) + 1e-14)
        return slopes[:, :, None] * slopes[:, None]

    def log_prior(self) -> Tensor:
        prior = Normals(self.prior_means, self.prior_factors)
        return self.normals().imaginary_log_likelihood(prior, self.mean_rows, self.spread_rows)

    def remember(self, rows: Tensor, length: float) -> None:
        self.prior_means, self.prior_factors = (x.detach() for x in self.normals())
        self.mean_rows, self.spread_rows = rows + _LEAST_ROWS, rows + prior_rows(len(self.unit))


class Blend(_Real):
    """`Normal(theta W, sigma)`, for real values that are blends of their categories'."""

    anchor_means: Tensor
    anchor_rows: Tensor

    def setup(self, start: Categories) -> None:
        super().setup(start)
        self.register_buffer("anchor_means", (start.means - self.centre) / self.unit)
        self.register_buffer("anchor_rows", start.anchor * start.sizes[:, None])
        self.means = nn.Parameter(self.anchor_means.clone())
        self.log_scale = nn.Parameter((start.variances.sqrt() / self.unit).clamp_min(0.05).log())

    def forward(self, proportions: Tensor, totals: Tensor) -> TorchDistribution:
        mean = self.centre + proportions @ self._means() * self.unit + self.content_shift()
        return PartlyKnownNormal(mean, self._scale() * self.unit)

    def site_priors(self, beta: float) -> dict[str, TorchDistribution]:
        prior = dist.Normal(torch.zeros_like(self.means), _PRIOR_SCALE)
        return {sites.means(self.modality): prior.to_event(2)}

    def estimates(self) -> dict[str, Tensor]:
        return {sites.means(self.modality): self.means}

    def draw_about_estimates(self, usage: Usage, beta: Tensor) -> dict[str, Tensor]:
        precisions = usage.weights / self._scale().square() + _PRIOR_SCALE**-2
        return {sites.means(self.modality): dist.Normal(self.means, precisions.rsqrt()).sample()}

    def curvature(self, row: PartlyKnownNormal, x: Tensor) -> Tensor:
        return grams((~x.isnan()).to(x), (self._means() / self._scale()).T)

    def log_prior(self) -> Tensor:
        gaps = (self.means - self.anchor_means) / self._scale()
        return -0.5 * (self.anchor_rows * gaps**2).sum()

    def remember(self, rows: Tensor, length: float) -> None:
        self.anchor_means, self.anchor_rows = self.means.detach().clone(), rows[:, None]

    def _means(self) -> Tensor:
        means = drawn(sites.means(self.modality))
        return self.means if means is None else means

    def _scale(self) -> Tensor:
        # The floor stops a feature that is constant within categories from deciding everything.
        return self.log_scale.exp() + 0.05
