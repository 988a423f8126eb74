"""A real vector as one token: it draws a category, and comes from that category's normal."""

from typing import Any

import torch
from pyro.distributions import Categorical, constraints
from torch import Tensor

from pyro_mmlda.distributions.given_proportions import GivenProportions
from pyro_mmlda.kernels.normals import STRAY_SCALE, STRAY_SHARE, Normals, with_strays

_MOST_NATS = 12.0


class NormalMixture(GivenProportions):
    """`sum_l proportions_l Normal_l`, with the normals in standard units about `centre`.

    A value may hold NaN, which is integrated out. One draw in 10,000 is a stray from a broad
    normal, which `mean` and `variance` leave out.
    """

    support = constraints.real_vector

    def __init__(
        self,
        proportions: Tensor,
        normals: Normals,
        centre: Tensor,
        unit: Tensor,
        holes: bool = True,
    ) -> None:
        """`holes=False` promises that no value has NaN, which is quicker."""
        self.proportions, self.normals, self.holes = proportions, normals, holes
        self.centre, self.unit = centre, unit
        super().__init__(proportions.shape[:-1], unit.shape, validate_args=False)

    @property
    def mean(self) -> Tensor:
        return self.centre + self.proportions @ self.normals.means * self.unit

    @property
    def variance(self) -> Tensor:
        means = self.normals.means
        squares = self.proportions @ (self.normals.variances() + means.square())
        return (squares - (self.proportions @ means).square()).clamp_min(0) * self.unit.square()

    def by_category(self, value: Tensor) -> Tensor:
        """(..., categories): a value's log-density under each."""
        standard = (value - self.centre) / self.unit
        rows = standard.reshape(-1, len(self.unit))
        found = with_strays(self.normals.log_densities(rows, self.holes), rows, STRAY_SHARE)
        found = found - (self.unit.log() * ~rows.isnan()).sum(1, keepdim=True)
        return found.reshape(*standard.shape[:-1], -1)

    def log_prob(self, value: Tensor) -> Tensor:
        return (self.by_category(value) + (self.proportions + 1e-30).log()).logsumexp(-1)

    def sample(self, sample_shape: Any = ()) -> Tensor:
        chosen = Categorical(self.proportions, validate_args=False).sample(sample_shape)
        means, factors = self.normals.means[chosen], self.normals.factors[chosen]
        noise = torch.randn_like(means)
        steps = (factors @ noise[..., None])[..., 0] if self.normals.is_full else factors * noise
        strays = torch.rand_like(noise[..., :1]) < STRAY_SHARE
        return (
            self.centre + torch.where(strays, STRAY_SCALE * noise, means + steps) * self.unit
        ).detach()


class ClassBound(NormalMixture):
    """In place of `log_prob`, Jensen's lower bound on it, which is tight where a row is one class.

    The normals learn as in EM, from each row's posterior, since the bound's own slope would widen
    them towards other classes. A modality may shift that posterior only so far, or a wide one
    would cluster in its own way.
    """

    def log_prob(self, value: Tensor) -> Tensor:
        found = self.by_category(value)
        with torch.no_grad():
            own_say = (found - found.amax(-1, keepdim=True)).clamp_min(-_MOST_NATS)
            posterior = (own_say + self.proportions.log()).softmax(-1)
        return (self.proportions * found.detach() + posterior * (found - found.detach())).sum(-1)
