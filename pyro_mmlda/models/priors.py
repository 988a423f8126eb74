"""The hyperparameters of the paper."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

from pyro_mmlda.data.checks import check_name, refuse_unused
from pyro_mmlda.data.structure import Structure


@dataclass(frozen=True)
class Priors:
    """Concentrations of symmetric Dirichlet priors. Smaller values give sharper proportions.

    Whatever is None takes the model's default, and a fit's `priors_` has the values in use.

    Args:
        alpha: For a row's proportions at the top level.
        alpha_c: For a concept's categories under one of its parent's. It may be a dict by concept.
        beta: For a category's features. It may be a dict by modality.
        anchor: Under SVI, the share of the start's clusters that is added to the prior of each
            category's features. By default it follows from each concept's kind. Stating it lets
            training move rows between categories, and gives classes unless a concept states its
            kind.

    >>> from pyro_mmlda import DeepMMLDA
    >>> DeepMMLDA(2, priors=Priors(beta=0.5)).fit({"words": [[9, 0], [0, 9]]}).priors_.beta
    {'words': 0.5}
    """

    alpha: float | None = None
    alpha_c: float | Mapping[str, float] | None = None
    beta: float | Mapping[str, float] | None = None
    anchor: float | None = None


@dataclass(frozen=True)
class Concentrations:
    """`Priors`, checked and complete."""

    alpha: float
    alpha_c: dict[str, float]
    beta: dict[str, float]
    anchor: float | dict[str, float]
    """By modality only where the data has chosen differently for them."""

    @classmethod
    def resolve(cls, priors: Priors, defaults: Priors, structure: Structure) -> "Concentrations":
        def number(field: str, value: Any) -> float:
            value = getattr(defaults, field) if value is None else value
            least = 0 if field == "anchor" else math.ulp(0)
            if not isinstance(value, Real) or not least <= float(value) < math.inf:
                raise ValueError(f"priors.{field} must be positive and finite, not {value!r}.")
            return float(value)

        def by_name(field: str, names: Iterable[str]) -> dict[str, float]:
            option = getattr(priors, field)
            given = option if isinstance(option, Mapping) else dict.fromkeys(names, option)
            for name in given:
                check_name(f"key of priors.{field}", name, names)
            return {name: number(field, given.get(name)) for name in names}

        if not structure.parents:
            refuse_unused(priors, ["alpha_c"], "no concept has a parent; a flat model takes alpha")
        return cls(
            number("alpha", priors.alpha),
            by_name("alpha_c", structure.parents),
            by_name("beta", structure.widths),
            number("anchor", priors.anchor),
        )

    def with_anchors(self, anchors: Mapping[str, float]) -> "Concentrations":
        distinct = set(anchors.values())
        return replace(self, anchor=distinct.pop() if len(distinct) == 1 else dict(anchors))

    def anchor_of(self, modality: str) -> float:
        return self.anchor[modality] if isinstance(self.anchor, dict) else self.anchor


def refuse_beta_of_reals(priors: Priors, kinds: Mapping[str, str]) -> None:
    beta, real = priors.beta, {name for name, kind in kinds.items() if kind == "real"}
    if real & set(beta) if isinstance(beta, Mapping) else real == set(kinds):
        refuse_unused(priors, ["beta"], f"{sorted(real)} are real values, not counts")


def normal_scale(alpha: float, size: int) -> float:
    """The scale of the logits whose softmax resembles a Dirichlet (Laplace's approximation)."""
    return math.sqrt((1 - 1 / max(size, 2)) / alpha)
