"""A fit's categories, described by their top features."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from pyro_mmlda.analysis.fit import Fit
from pyro_mmlda.analysis.metrics import top_columns
from pyro_mmlda.data.checks import check_name
from pyro_mmlda.data.label_codes import Label
from pyro_mmlda.data.matrices import Array


def summarize(fit: Fit, n_top: int = 5) -> pd.DataFrame:
    """One row for each category and modality: the category's size and its top features.

    A child concept has a row too, in which its categories are the features. If the fit was given
    labels, a further column has each category's, or None.
    """
    records, links = [], fit.links_
    for concept, modalities in fit.structure_.members.items():
        top = {name: top_features(fit, name, concept, n_top) for name in modalities}
        for child in fit.structure_.children[concept]:
            top[child_heading(child)] = _ranked(links[child], category_names(fit, child), n_top)
        for category, size in enumerate(fit.category_sizes_[concept]):
            for name in top:
                records.append(
                    (concept, category, name, size, ", ".join(top[name][category].index))
                )
    columns = ["concept", "category", "modality", "rows", "top_features"]
    table = pd.DataFrame(records, columns=columns).set_index(columns[:3])
    if fit.label_counts_:
        owners = {concept: category_labels(fit, concept) for concept in fit.structure_.members}
        labels = [owners[concept][category] for concept, category, _ in table.index]
        table.insert(0, "label", pd.Series(labels, table.index, dtype=object))
    return table


def category_labels(fit: Fit, node: str) -> list[Label | None]:
    """The label that owns each of a node's categories, if any does."""
    counts = fit.label_counts_.get(node)
    return [None] * fit.structure_.sizes[node] if counts is None else counts.names()


def category_names(fit: Fit, node: str) -> list[str]:
    """Each category's number, followed by its label if it has one."""
    labels = category_labels(fit, node)
    return [str(n) if label is None else f"{n}: {label}" for n, label in enumerate(labels)]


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
