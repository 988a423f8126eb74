"""How much each modality's likelihood counts."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Literal, TypeAlias

import numpy as np

from pyro_mmlda.data.checks import check_name
from pyro_mmlda.data.matrices import Array, Matrix, row_totals
from pyro_mmlda.data.multimodal import MultimodalData
from pyro_mmlda.data.schema import Schema

BALANCED_LENGTH = 200.0
"""The mean number of tokens in a row to which long modalities are scaled."""
_STEEPNESS = 4
"""Values of 1/2 may raise a weight 16-fold, which brings most proportions to full length."""


@dataclass(frozen=True)
class TokensPerRow:
    """Weights that rescale every row of a modality to one length, as Serket's users do.

    Args:
        lengths: For each of some modalities of counts, the total that its rows are to have. The
            other modalities get automatic weights.

    >>> from pyro_mmlda import DeepMMLDA
    >>> lda = DeepMMLDA(2, weights=TokensPerRow({"image": 100}))
    >>> lda.fit({"image": [[400, 0], [0, 400]]}).weights_
    {'image': 0.25}
    """

    lengths: Mapping[str, float]


WeightsOption: TypeAlias = Mapping[str, float] | TokensPerRow | Literal["auto"] | None


@dataclass(frozen=True)
class Weights:
    """The weights of a fit. For a modality with a set row length, the multiplier is the mean."""

    multipliers: dict[str, float]
    row_lengths: dict[str, float]

    @classmethod
    def resolve(cls, option: WeightsOption, data: MultimodalData, schema: Schema) -> "Weights":
        """Follow the user's option, and balance the modalities that it does not name."""
        if option is None:
            return cls(dict.fromkeys(data.matrices, 1.0), {})
        automatic = {name: _balance(name, data, schema) for name in data.matrices}
        if isinstance(option, TokensPerRow):
            counted = [name for name, kind in schema.kinds.items() if kind != "real"]
            lengths = _positive(option.lengths, counted)
            means = {name: n / observed_lengths(name, data).mean() for name, n in lengths.items()}
            return cls(automatic | {name: float(mean) for name, mean in means.items()}, lengths)
        if isinstance(option, Mapping):
            return cls(automatic | _positive(option, list(schema.kinds)), {})
        if not isinstance(option, str) or option != "auto":
            raise ValueError(
                f"weights must be 'auto', None, a dict or TokensPerRow, not {option!r}."
            )
        return cls(automatic, {})

    def joined(self, other: "Weights") -> "Weights":
        return Weights(self.multipliers | other.multipliers, self.row_lengths | other.row_lengths)


def mean_lengths(data: MultimodalData) -> dict[str, float]:
    """That of each modality's observed rows, and at least 1."""
    return {name: max(1.0, float(observed_lengths(name, data).mean())) for name in data.matrices}


def observed_lengths(name: str, data: MultimodalData) -> Array:
    """The total of each row in which a modality is observed."""
    return data.totals(name)[data.observed[name]]


def _balance(name: str, data: MultimodalData, schema: Schema) -> float:
    is_tokens = schema.kinds[name] == "tokens"
    length = float(observed_lengths(name, data).mean() if is_tokens else schema.width(name))
    balanced = BALANCED_LENGTH / length
    as_counts = min(1.0, balanced) if len(schema.kinds) > 1 else 1.0
    if not is_tokens:
        return as_counts
    # Proportions and TF-IDF have lost their number of tokens. The further their values lie below
    # a count of 1, the further the weight may move towards the balanced one.
    freedom = min(1.0, _typical_value(data.matrices[name])) ** -_STEEPNESS
    return float(np.clip(balanced, as_counts / freedom, as_counts * freedom))


def _typical_value(matrix: Matrix) -> float:
    """The non-zeros' value if all are equal. Unlike their mean, it ignores a dust of tiny ones."""
    roots = row_totals(matrix, lambda values: np.sqrt(values, dtype=float))
    return max(1e-30, (row_totals(matrix).sum() / roots.sum()) ** 2)


def _positive(values: Mapping[str, float], modalities: list[str]) -> dict[str, float]:
    if not isinstance(values, Mapping):
        raise ValueError(f"TokensPerRow takes {{modality: length}}, not {values!r}.")
    for name, value in values.items():
        check_name("modality in weights", name, modalities)
        if not isinstance(value, Real) or not 0 < float(value) < math.inf:
            raise ValueError(
                f"The weight of modality {name!r} must be positive and finite, not {value!r}. "
                "To ignore a modality, leave it out of the concepts and of X."
            )
    return {name: float(value) for name, value in values.items()}
