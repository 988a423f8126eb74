"""Measures of a fit: against known classes, and of the categories themselves."""

from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.optimize import linear_sum_assignment
from sklearn.metrics.cluster import contingency_matrix, normalized_mutual_info_score

from pyro_mmlda.data.matrices import Array
from pyro_mmlda.data.multimodal import BARE_MODALITY, MultimodalData
from pyro_mmlda.data.structure import positive_integer


def matched_accuracy(labels: Any, categories: Any) -> float:
    """The share of rows that are right after the best one-to-one match of categories to labels.

    >>> matched_accuracy(["a", "a", "b", "b"], [1, 1, 0, 1])
    0.75
    """
    table = contingency_matrix(*paired(labels, categories))
    return float(table[linear_sum_assignment(table, maximize=True)].sum() / table.sum())


def nmi(labels: Any, categories: Any) -> float:
    """Mutual information over the mean of the two entropies: 1 for the same partition.

    >>> nmi(["a", "a", "b", "b"], [1, 1, 0, 0])
    1.0
    """
    return float(normalized_mutual_info_score(*paired(labels, categories)))


def topic_coherence(components: Any, counts: Any, n_top: int = 10) -> Array:
    """For each category, the mean NPMI of the pairs among its `n_top` features.

    It is 1 where they always share a row of `counts`, 0 where they are independent, and -1 where
    they never meet. Empty and missing rows are left out.
    """
    matrix = MultimodalData({BARE_MODALITY: counts}).matrices[BARE_MODALITY]
    top = top_columns(components, n_top)
    if matrix.shape[1:] != np.shape(components)[1:] or top.shape[1] < 2:
        raise ValueError(
            f"Coherence needs two or more top features, and the same features in components "
            f"{np.shape(components)} as in counts {matrix.shape}."
        )
    present = sparse.csc_array(matrix > 0)
    if not (n_rows := int(np.count_nonzero(present.sum(axis=1)))):
        raise ValueError("counts has no row with anything in it.")
    return np.array([_mean_npmi(present[:, columns].astype(float), n_rows) for columns in top])


def topic_diversity(components: Any, n_top: int = 25) -> float:
    """The share of distinct features among all the categories' `n_top` features.

    >>> topic_diversity([[0.5, 0.4, 0.1], [0.1, 0.4, 0.5]], n_top=2)
    0.75
    """
    top = top_columns(components, n_top)
    return len(np.unique(top)) / top.size


def top_columns(scores: Any, n_top: int) -> Array:
    """Each row's columns with the highest scores, best first."""
    order = np.argsort(-np.asarray(scores, dtype=float), axis=1, kind="stable")
    return order[:, : positive_integer("n_top", n_top)]


def paired(labels: Any, categories: Any) -> tuple[Array, Array]:
    """Both as arrays, checked to have one value for each row."""
    labels, categories = np.asarray(labels), np.asarray(categories)
    if labels.ndim != 1 or labels.shape != categories.shape or not len(labels):
        raise ValueError(
            f"Give one label and one category for each row, not shapes {labels.shape} and "
            f"{categories.shape}."
        )
    if (unknown := pd.isna(labels)).any():
        raise ValueError(f"Row {unknown.argmax()} has no label. Leave such rows out.")
    return labels, categories


def _mean_npmi(present: sparse.csc_array, n_rows: int) -> float:
    together = (present.T @ present).toarray() / n_rows
    first, second = np.triu_indices_from(together, k=1)
    joint, alone = together[first, second], together.diagonal()
    with np.errstate(divide="ignore", invalid="ignore"):
        npmi = np.log(joint / (alone[first] * alone[second])) / -np.log(joint)
    return float(np.select([joint == 0, joint == 1], [-1.0, 1.0], npmi).mean())
