"""A fit's categories, described by their top features."""

from collections.abc import Sequence

import pandas as pd

from pyro_mmlda.analysis import features
from pyro_mmlda.analysis.fit import Fit
from pyro_mmlda.analysis.metrics import top_columns
from pyro_mmlda.data.checks import positive_integer
from pyro_mmlda.data.label_codes import Label
from pyro_mmlda.data.matrices import Array


def summarize(fit: Fit, n_top: int = 5) -> pd.DataFrame:
    """One row for each category and modality: the category's size and its top features.

    A child concept has a row too, in which its categories are the features. If the fit was given
    labels, a further column has each category's, or None.
    """
    n_top, records, links = positive_integer("n_top", n_top), [], fit.links_
    for concept, modalities in fit.structure_.members.items():
        top = {name: _likeliest(fit, name, concept, n_top) for name in modalities}
        for child in fit.structure_.children[concept]:
            top[child_heading(child)] = _joined(links[child], category_names(fit, child), n_top)
        for category, size in enumerate(fit.category_sizes_[concept]):
            records += [(concept, category, name, size, top[name][category]) for name in top]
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


def child_heading(child: str) -> str:
    return f"categories of {child}"


def _likeliest(fit: Fit, modality: str, concept: str, n_top: int) -> list[str]:
    """For each category, its top features as text. A position that has room is given whole."""
    names, values = features.feature_names(fit, modality), fit.components_[concept, modality]
    if features.is_position(fit, modality) and len(names) <= n_top:
        return features.as_positions(values)
    is_real = features.is_real(fit, modality)
    return _joined(features.standardised(values) if is_real else values, names, n_top)


def _joined(scores: Array, names: Sequence[str], n_top: int) -> list[str]:
    return [", ".join(names[column] for column in row) for row in top_columns(scores, n_top)]
