"""How a modality's features follow from category proportions."""

import copy
from collections.abc import Iterable, Mapping
from functools import reduce
from typing import TypeAlias, get_args

import torch
from pyro.distributions import TorchDistribution
from torch import Tensor, nn

from pyro_mmlda.data.checks import check_name
from pyro_mmlda.data.schema import Kind
from pyro_mmlda.distributions import MixtureMultinomial, ProductMultinomial
from pyro_mmlda.distributions.multinomial import FactorisedMultinomial, ShiftedMixture, ShiftedProduct
from pyro_mmlda.distributions.normal import PartlyKnownNormal
from pyro_mmlda.distributions.normal_mixture import ClassBound, NormalMixture
from pyro_mmlda.kernels.normals import Normals, prior_rows
from pyro_mmlda.kernels.sparse import grams
from pyro_mmlda.data.batch import Values
from pyro_mmlda.models.calls import Part
from pyro_mmlda.models.categories import Categories
from pyro_mmlda.models.effects import ContentEffects

_LEAST_ROWS = 0.01
"""These hold the mean of a category that has no rows."""


class Likelihood(Part):
    """Subclass this for a likelihood of your own, with `setup` and `forward`."""

    kind: Kind = "counts"
    """"real" allows negative values. Under "tokens" a row of zeros is missing."""
    takes_holes = False
    """Whether its distribution integrates out the NaN in a row of real values."""

    modality: str
    """The name of the one that it explains."""
    content_effects: ContentEffects | None

    def __init__(self) -> None:
        super().__init__()
        self.register_module("content_effects", None)

    def content_shift(self) -> Tensor | float:
        """(rows, features): what covariates of content add to real values, or to log-counts."""
        return 0.0 if self.content_effects is None else self.content_effects(self.batch)

    def setup(self, start: Categories) -> None:
        """Create the parameters."""
        raise NotImplementedError

    def forward(self, proportions: Tensor, totals: Tensor) -> TorchDistribution:
        """The distribution of a row, given (..., rows, categories) proportions and row totals."""
        raise NotImplementedError

    def log_prior(self) -> Tensor | None:
        """The log-density of the parameters, up to a constant, if they have a prior."""
        return None

    def remember(self, rows: Tensor, length: float) -> None:
        """Make the prior say what (categories,) earlier `rows` said, before more rows come."""

    def expected(self, draws: Tensor) -> Tensor:
        """The mean row over (draws, rows, categories) proportions; for tokens, probabilities."""
        ones = draws.new_ones(draws.shape[1])
        return reduce(torch.add, (self(draw, ones).mean for draw in draws)) / len(draws)

    def spread(self, draws: Tensor) -> Tensor:
        """The standard deviation about `expected`."""
        mean, ones = self.expected(draws), draws.new_ones(draws.shape[1])
        rows = (self(draw, ones) for draw in draws)
        return (
            reduce(torch.add, (x.variance + (x.mean - mean) ** 2 for x in rows)) / len(draws)
        ).sqrt()


class _Multinomial(Likelihood):
    kind: Kind = "tokens"
    concentration: Tensor

    def setup(self, start: Categories) -> None:
        self.logits = nn.Parameter(start.frequencies().log())
        self.register_buffer("concentration", start.beta + start.anchor * start.counts())

    def log_prior(self) -> Tensor:
        # Over logits, a Dirichlet's density has the concentration as its exponent, not 1 less.
        return (self.concentration * self.logits.log_softmax(-1)).sum()

    def curvature(self, row: FactorisedMultinomial, x: Values) -> Tensor:
        return row.curvature(x)

    def remember(self, rows: Tensor, length: float) -> None:
        self.concentration = (rows[:, None] * length + 1) * self.logits.detach().softmax(-1)


class Mixture(_Multinomial):
    """`Multinomial(theta softmax(W))`, mMLDA's own likelihood. Its cost follows the non-zeros."""

    step_scale = 8.0  # A rare feature's logit has far to go.

    def forward(self, proportions: Tensor, totals: Tensor) -> TorchDistribution:
        if isinstance(shift := self.content_shift(), Tensor):
            return ShiftedMixture(proportions, self.logits.softmax(-1), totals, shift)
        return MixtureMultinomial(proportions, self.logits.softmax(-1), totals)

    def expected(self, draws: Tensor) -> Tensor:
        return super().expected(draws.mean(0, keepdim=True))  # It is linear in the proportions.


class Product(_Multinomial):
    """`Multinomial(softmax(theta W))`, eq. 1 of the paper. Its cost follows rows x features."""

    step_scale = 2.0

    def forward(self, proportions: Tensor, totals: Tensor) -> TorchDistribution:
        if isinstance(shift := self.content_shift(), Tensor):
            return ShiftedProduct(proportions, self.logits, totals, shift)
        return ProductMultinomial(proportions, self.logits, totals)


class Gaussian(Likelihood):
    """`sum_l theta_l Normal(mu_l, Sigma_l)`: a real vector is one token, which draws its category.

    Sigma is full for up to 12 features, and diagonal beyond.
    """

    kind: Kind = "real"
    takes_holes = True
    centre: Tensor
    unit: Tensor
    first_means: Tensor
    first_factors: Tensor
    prior_means: Tensor
    prior_factors: Tensor
    mean_rows: Tensor
    spread_rows: Tensor

    def setup(self, start: Categories) -> None:
        assert start.normals is not None
        normals, self.are_classes = start.normals, start.are_classes
        buffers = {
            "centre": start.overall_mean(),
            "unit": start.overall_scale(),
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

    def forward(self, proportions: Tensor, totals: Tensor) -> TorchDistribution:
        form = ClassBound if self.training and self.are_classes else NormalMixture
        centre, holes = self.centre + self.content_shift(), self.modality in self.batch.holes
        return form(proportions, self.normals(), centre, self.unit, holes)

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


class Blend(Likelihood):
    """`Normal(theta W, sigma)`, for real values that are blends of their categories'."""

    kind: Kind = "real"
    takes_holes = True
    centre: Tensor
    unit: Tensor
    anchor_means: Tensor
    anchor_rows: Tensor

    def setup(self, start: Categories) -> None:
        # The parameters are in standard units, so that one learning rate suits any data.
        self.register_buffer("centre", start.overall_mean())
        self.register_buffer("unit", start.overall_scale())
        self.register_buffer("anchor_means", (start.means - self.centre) / self.unit)
        self.register_buffer("anchor_rows", start.anchor * start.sizes[:, None])
        self.means = nn.Parameter(self.anchor_means.clone())
        self.log_scale = nn.Parameter((start.variances.sqrt() / self.unit).clamp_min(0.05).log())

    def forward(self, proportions: Tensor, totals: Tensor) -> TorchDistribution:
        mean = self.centre + proportions @ self.means * self.unit + self.content_shift()
        return PartlyKnownNormal(mean, self._scale() * self.unit)

    def curvature(self, row: PartlyKnownNormal, x: Tensor) -> Tensor:
        return grams((~x.isnan()).to(x), (self.means / self._scale()).T)

    def log_prior(self) -> Tensor:
        gaps = (self.means - self.anchor_means) / self._scale()
        return -0.5 * (self.anchor_rows * gaps**2).sum()

    def remember(self, rows: Tensor, length: float) -> None:
        self.anchor_means, self.anchor_rows = self.means.detach().clone(), rows[:, None]

    def _scale(self) -> Tensor:
        # The floor stops a feature that is constant within categories from deciding everything.
        return self.log_scale.exp() + 0.05


LikelihoodsOption: TypeAlias = Mapping[str, str | Likelihood] | str | Likelihood | None

BUILT_IN = {"mixture": Mixture, "product": Product, "gaussian": Gaussian, "blend": Blend}


def resolve_likelihoods(option: LikelihoodsOption, names: Iterable[str]) -> dict[str, Likelihood]:
    """A new likelihood for each modality, not yet set up. The user's own are copied."""
    names = list(names)
    chosen = (
        dict.fromkeys(names, option) if isinstance(option, str | Likelihood) else dict(option or {})
    )
    for name, choice in chosen.items():
        check_name("modality in likelihoods", name, names)
        if not isinstance(choice, Likelihood):
            check_name("likelihood (or give a Likelihood instance)", choice, BUILT_IN)
        else:
            check_name(f"kind of the likelihood of {name!r}", choice.kind, get_args(Kind))
            if getattr(choice, "modality", name) != name:
                raise ValueError(
                    f"The likelihood of {name!r} has its own attribute `modality`, which the "
                    f"estimator would overwrite with {name!r}. Rename that attribute."
                )
    choices = {name: chosen.get(name, "mixture") for name in names}
    return {
        name: BUILT_IN[choice]() if isinstance(choice, str) else copy.deepcopy(choice)
        for name, choice in choices.items()
    }
