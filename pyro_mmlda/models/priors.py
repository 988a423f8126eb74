"""The hyperparameters of the paper."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real

from pyro_mmlda.data.structure import Structure, check_name


@dataclass(frozen=True)
class Priors:
    """Concentrations of symmetric Dirichlet priors. Smaller values give sharper proportions.

    `alpha` is for a row's topics (its categories, without an upper layer), `alpha_c` for a topic's
    categories and `beta` for a category's features. `alpha_c` may be a dict by concept and `beta`
    a dict by modality; names left out keep the default.

    `anchor` adds that share of the start's clusters to the prior of each category's features under
    SVI, which keeps a category a class of rows and not a part of many. 0 gives the paper's prior.
    """

    alpha: float = 0.5
    alpha_c: float | Mapping[str, float] = 0.4
    beta: float | Mapping[str, float] = 0.1
    anchor: float = 0.25

    def check(self, structure: Structure) -> None:
        if self.anchor != 0:
            _check("anchor", self.anchor)
        _check("alpha", self.alpha)
        for field, names in ("alpha_c", structure.members), ("beta", structure.widths):
            option = getattr(self, field)
            for name, value in option.items() if isinstance(option, Mapping) else [(None, option)]:
                _check(field, value)
                if name is not None:
                    check_name(f"key of priors.{field}", name, names)

    def alpha_of(self, concept: str) -> float:
        return self._lookup("alpha_c", concept)

    def beta_of(self, modality: str) -> float:
        return self._lookup("beta", modality)

    def _lookup(self, field: str, name: str) -> float:
        option = getattr(self, field)
        return option.get(name, getattr(Priors, field)) if isinstance(option, Mapping) else option


def normal_scale(alpha: float, size: int) -> float:
    """The scale of the logits whose softmax resembles a Dirichlet (Laplace's approximation)."""
    return math.sqrt((1 - 1 / max(size, 2)) / alpha)


def _check(field: str, value: object) -> None:
    if not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise ValueError(f"priors.{field} must be positive and finite, not {value!r}.")
