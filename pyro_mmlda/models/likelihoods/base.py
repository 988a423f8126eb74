"""What every likelihood answers, and what the built-in ones answer besides."""

from collections.abc import Mapping
from functools import reduce
from typing import Any, NamedTuple

import torch
from pyro.distributions import TorchDistribution
from torch import Tensor

from pyro_mmlda.data.schema import Kind
from pyro_mmlda.models.calls import Part
from pyro_mmlda.models.categories import Categories
from pyro_mmlda.models.effects import ContentEffects


class Likelihood(Part):
    """The distribution of a modality's rows, given their proportions of the categories.

    For one of your own, subclass this with `setup` and `forward`, and pass an instance in an
    estimator's `likelihoods`. It takes no arguments.

    >>> import pyro.distributions as dist
    >>> from pyro_mmlda import DeepMMLDA
    >>> class Poisson(Likelihood):
    ...     def setup(self, start):  # start.means is (categories, features).
    ...         self.log_rates = torch.nn.Parameter((start.means + 0.1).log())
    ...     def forward(self, proportions, totals):
    ...         return dist.Poisson(proportions @ self.log_rates.exp()).to_event(1)
    >>> model, guide, batch = DeepMMLDA(2, likelihoods={"x": Poisson()}).build([[9, 0], [0, 9]])
    """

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


class Usage(NamedTuple):
    """How the training rows have borne on a modality's categories."""

    weights: Tensor
    """(categories, 1): the tokens, or real vectors, that would tell as much if none were mixed."""
    surroundings: Tensor
    """(categories, categories): the mean proportions of the rows that tell most of each."""

    @classmethod
    def of(cls, shares: Tensor, weight: float) -> "Usage":
        """From typical rows' posterior mean proportions, each of which stands for some tokens."""
        gram = weight * shares.double().T @ shares.double()
        gram.diagonal().add_(1e-3)
        stress = shares.square() + 1e-20
        weights = gram.inverse().diagonal().reciprocal().to(shares)
        return cls(weights[:, None], (stress / stress.sum(0)).T @ shares)


class BuiltIn(Likelihood):
    """Its parameters are the point estimates of sites, and give way to values that are drawn."""

    def site_priors(self, beta: float) -> dict[str, TorchDistribution]:
        raise NotImplementedError

    def estimates(self) -> dict[str, Tensor]:
        """The value of each of those sites."""
        raise NotImplementedError

    def components(self, values: Mapping[str, Tensor]) -> Tensor:
        """(categories, features) probabilities or means, from values of those sites."""
        raise NotImplementedError

    def draw_about_estimates(self, usage: Usage, beta: Tensor) -> dict[str, Tensor]:
        """From their posterior, if the rows' proportions were as well known as `usage` says."""
        raise NotImplementedError

    def curvature(self, row: Any, x: Any) -> Tensor:
        """(rows, categories, categories): minus the Hessian of `row.log_prob(x)` in its shares."""
        raise NotImplementedError
