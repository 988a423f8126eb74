"""The features that set each category apart."""

import math
from decimal import Decimal

import numpy as np
import pandas as pd

from pyro_mmlda.analysis.fit import Fit
from pyro_mmlda.analysis.metrics import top_columns
from pyro_mmlda.data.checks import check_name
from pyro_mmlda.data.matrices import Array

_LEAST_RATIO = 1.5
"""How many times as likely as in the other categories a distinctive feature must be."""
_LEAST_SHARE = 0.25
"""Of the score of a category's best feature. What falls below it is mostly noise."""


def distinctive_features(
    fit: Fit, modality: str, concept: str | None = None, *, n_top: int = 5
) -> pd.DataFrame:
    """The features of `modality` that set each category apart from the others, best first.

    `fit` is a fitted topic model, and a modality that several concepts share needs `concept`.
    The result has up to `n_top` lines for each category, indexed by category and by rank from 1.
    They give the `feature`, its `value` in the category and its mean value in the `others`.
    A value is a probability for counts, and a mean for real values.

    >>> from pyro_mmlda import DeepMMLDA
    >>> words = pd.DataFrame([[9, 4, 0], [9, 0, 4]] * 10, columns=["the", "cup", "ball"])
    >>> fit = DeepMMLDA(2, random_state=0).fit({"words": words})
    >>> sorted(distinctive_features(fit, "words")["feature"])
    ['ball', 'cup']
    """
    values, names = components_of(fit, modality, concept), feature_names(fit, modality)
    scores = abs(standardised(values)) if is_real(fit, modality) else _distinction(values)
    others = _in_others(values)
    lines = [
        (category, rank, names[column], values[category, column], others[category, column])
        for category, columns in enumerate(top_columns(scores, n_top))
        for rank, column in enumerate(columns, 1)
        if rank == 1 or scores[category, column] > _LEAST_SHARE * abs(scores[category, columns[0]])
    ]
    headings = ["category", "rank", "feature", "value", "others"]
    return pd.DataFrame(lines, columns=headings).set_index(headings[:2])


def owner_of(fit: Fit, modality: str, concept: str | None) -> str:
    """The concept whose categories a user's arguments mean."""
    owners = fit.structure_.owners(modality)
    if concept is None and len(owners) > 1:
        raise ValueError(f"Modality {modality!r} is shared. Pass one of {owners} as `concept`.")
    check_name(f"concept of modality {modality!r}", concept or owners[0], owners)
    return concept or owners[0]


def components_of(fit: Fit, modality: str, concept: str | None) -> Array:
    return np.asarray(fit.components_[owner_of(fit, modality, concept), modality])


def feature_names(fit: Fit, modality: str) -> list[str]:
    """The labels of a modality's columns, or their numbers if it had none."""
    return list(map(str, fit.schema_.columns.get(modality, range(fit.schema_.width(modality)))))


def has_names(fit: Fit, modality: str) -> bool:
    """The numbers that head a DataFrame by default are no names."""
    return any(name != str(n) for n, name in enumerate(feature_names(fit, modality)))


def is_real(fit: Fit, modality: str) -> bool:
    return fit.schema_.kinds[modality] == "real"


def is_position(fit: Fit, modality: str) -> bool:
    return is_real(fit, modality) and fit.schema_.width(modality) in (2, 3)


def as_positions(means: Array) -> list[str]:
    """Each coordinate with the decimals that tell its categories apart."""
    columns = [rounded(column, np.ptp(column) or abs(column[0])) for column in means.T]
    return [f"({', '.join(f'{x:f}' for x in mean)})" for mean in zip(*columns, strict=True)]


def rounded(values: Array, extent: float) -> list[Decimal]:
    """All with as many decimals as give `extent` three digits."""
    decimals = max(0, 2 - math.floor(math.log10(extent or 1)))
    return [Decimal(f"{value:z.{decimals}f}") for value in values]


def written(value: float, n_digits: int = 2) -> str:
    """Without a power of ten."""
    return np.format_float_positional(value, n_digits, fractional=False, trim="-")


def written_values(top: pd.DataFrame, are_means: bool) -> list[str]:
    """Those of `distinctive_features`. A mean has an arrow, since it may be high or low."""
    if not are_means:
        return list(map(written, top["value"]))
    arrows = np.select([top["value"] > top["others"], top["value"] < top["others"]], [*"↑↓"], "")
    return [f"{written(x, 3)}{arrow}" for x, arrow in zip(top["value"], arrows, strict=True)]


def stand_out(values: Array) -> Array:
    """Where a category's probability is well above its mean in the other categories."""
    return values >= _LEAST_RATIO * _in_others(values)


def standardised(means: Array) -> Array:
    """Real features each have a unit of their own, so each is divided by its spread."""
    spread = means.std(axis=0)
    return (means - means.mean(axis=0)) / np.where(spread > 0, spread, 1)


def _in_others(values: Array) -> Array:
    return (values.sum(0) - values) / (len(values) - 1) if len(values) > 1 else values


def _distinction(values: Array) -> Array:
    """The ratio to the mean alone would pick the rarest features, and the value alone "the"."""
    if len(values) == 1:
        return values
    ratios = values.clip(1e-30) / values.mean(0).clip(1e-30)
    scores = values**0.25 * np.log(ratios)
    # Below all that pass, but in their own order, for a category in which none does.
    return np.where(stand_out(values), scores, scores - abs(scores).max())
