"""A weight on a real vector, in a form that leaves the normals' prior conjugate."""

import math
from typing import NamedTuple

from torch import Tensor

from pyro_mmlda.distributions.normal_mixture import NormalMixture
from pyro_mmlda.kernels.normals import STRAY_SHARE, Normals, stray_log_density


class Tempering(NamedTuple):
    """A vector counts as `n_tokens` tokens, with each normal's density raised to `power`.

    Rounding the weight at random, as for counts, would drop whole rows where it is below 1.
    """

    n_tokens: int
    power: float

    @classmethod
    def of(cls, weight: float) -> "Tempering":
        return cls(math.ceil(weight), weight / math.ceil(weight))

    def log_terms(self, normals: Normals, x: Tensor) -> tuple[Tensor, Tensor]:
        """The two terms of a token's density: (rows, categories) usual, and (rows, 1) stray."""
        log_usual, log_stray = math.log1p(-STRAY_SHARE), math.log(STRAY_SHARE)
        broad = stray_log_density(x, STRAY_SHARE) - (log_stray - log_usual)
        return self.power * normals.log_densities(x) + log_usual, self.power * broad + log_stray


class TemperedMixture(NormalMixture):
    """Scaled by the weight, its `log_prob` is that of the tempered tokens, in standard units."""

    def __init__(self, plain: NormalMixture, tempering: Tempering) -> None:
        super().__init__(plain.proportions, plain.normals, plain.centre, plain.unit, plain.holes)
        self.tempering = tempering

    def by_category(self, value: Tensor) -> Tensor:
        rows = ((value - self.centre) / self.unit).reshape(-1, len(self.unit))
        usual, stray = self.tempering.log_terms(self.normals, rows)
        return usual.logaddexp(stray).reshape(*value.shape[:-1], -1)

    def log_prob(self, value: Tensor) -> Tensor:
        return super().log_prob(value) / self.tempering.power
