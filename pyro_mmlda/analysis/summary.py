"""A fit's categories, described by their top features."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from pyro_mmlda.analysis.fit import Fit
from pyro_mmlda.analysis.metrics import top_columns
from pyro_mmlda.data.checks import check_name
from pyro_mmlda.data.matrices import Array


def summarize(fit: Fit, n_top: int = 5) -> pd.DataFrame:
    """One row for each category and modality: the category's size and its top features.

    A child concept has a row too, in which its categories are the features.
    """
    records, links = [], fit.links_
    for concept, modalities in fit.structure_.members.items():
        top = {name: top_features(fit, name, concept, n_top) for name in modalities}
        for child in fit.structure_.children[concept]:
            top[child_heading(child)] = _ranked(links[child], range(links[child].shape[1]), n_top)
        for category, size in enumerate(fit.category_sizes_[concept]):
            for name in top:
                records.append(
                    (concept, category, name, size, ", ".join(top[name][category].index))
                )
    columns = ["concept", "category", "modality", "rows", "top_features"]
    return pd.DataFrame(records, columns=columns).set_index(columns[:3])


def top_features(fit: Fit, modality: str, concept: str | None, n_top: int) -> list[pd.Series]:
    """For each category, the scores of its top features by their labels, best first.

    Counts are scored by probability. Real features each have a unit of their own, so their score
    is how far the category's mean lies above the other categories', in standard deviations.
    """
    owners = fit.structure_.owners(modality)
    if concept is None and len(owners) > 1:
        raise ValueError(f"Modality {modality!r} is shared. Pass one of {owners} as `concept`.")
    check_name(f"concept of modality {modality!r}", concept or owners[0], owners)
    scores = fit.components_[concept or owners[0], modality]
    if fit.schema_.kinds[modality] == "real":
        spread = scores.std(axis=0)
        scores = (scores - scores.mean(axis=0)) / np.where(spread > 0, spread, 1)
    return _ranked(scores, fit.schema_.columns.get(modality, range(scores.shape[1])), n_top)


def child_heading(child: str) -> str:
    return f"categories of {child}"


def _ranked(scores: Array, labels: Sequence[Any], n_top: int) -> list[pd.Series]:
    return [
        pd.Series(row[columns], [str(labels[column]) for column in columns])
        for row, columns in zip(scores, top_columns(scores, n_top), strict=True)
    ]
