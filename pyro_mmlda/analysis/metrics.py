"""Measures of a fit: against known classes, and of the categories themselves."""

from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.optimize import linear_sum_assignment
from sklearn.metrics.cluster import contingency_matrix, normalized_mutual_info_score

from pyro_mmlda.data.checks import positive_integer
from pyro_mmlda.data.labelled_array import columns_of
from pyro_mmlda.data.labels import column_order, index_of, one_per_row, refuse_missing
from pyro_mmlda.data.matrices import Array
from pyro_mmlda.data.multimodal import BARE_MODALITY, MultimodalData


def matched_accuracy(labels: Any, categories: Any) -> float:
    """The share of rows that are right after the best one-to-one match of categories to labels.

    `labels` holds each row's known class, and `categories` the category that it was given.

    >>> matched_accuracy(["a", "a", "b", "b"], [1, 1, 0, 1])
    0.75
    """
    table = contingency_matrix(*_numbered(labels, categories))
    return float(table[linear_sum_assignment(table, maximize=True)].sum() / table.sum())


def nmi(labels: Any, categories: Any) -> float:
    """Mutual information over the mean of the two entropies: 1 for the same partition.

    `labels` holds each row's known class, and `categories` the category that it was given.

    >>> nmi(["a", "a", "b", "b"], [1, 1, 0, 0])
    1.0
    """
    return float(normalized_mutual_info_score(*_numbered(labels, categories)))


def topic_coherence(components: Any, counts: Any, n_top: int = 10) -> Array:
    """For each category, the mean NPMI of the pairs among its `n_top` features.

    `components` is (categories, features), and `counts` is (rows, features). The result is 1 where
    the features always share a row, 0 where they are independent, and -1 where they never meet.
    Empty and missing rows are left out. A DataFrame of `counts` is aligned with `components` that
    have labels: a DataFrame, or those of a fit on one.

    >>> topic_coherence([[0.5, 0.4, 0.1]], [[2, 1, 0], [0, 0, 3]], n_top=2).tolist()
    [1.0]
    """
    data = MultimodalData({BARE_MODALITY: counts})
    data.refuse_holes()
    matrix = data.matrices[BARE_MODALITY]
    top = top_columns(components, n_top)
    if matrix.shape[1:] != np.shape(components)[1:] or top.shape[1] < 2:
        raise ValueError(
            f"Coherence needs two or more top features, and the same features in components "
            f"{np.shape(components)} as in counts {matrix.shape}."
        )
    labels, expected = columns_of(counts), columns_of(components)
    if labels is not None and expected is not None:
        order = column_order(labels, expected, "counts", "components")
        top = top if order is None else order[top]
    present = sparse.csc_array(matrix > 0)
    if not (n_rows := int(np.count_nonzero(present.sum(axis=1)))):
        raise ValueError("counts has no row with anything in it.")
    return np.array([_mean_npmi(present[:, columns].astype(float), n_rows) for columns in top])


def topic_diversity(components: Any, n_top: int = 25) -> float:
    """The share of distinct features among all the categories' `n_top` features.

    `components` is (categories, features), as in a fit's `components_`.

    >>> topic_diversity([[0.5, 0.4, 0.1], [0.1, 0.4, 0.5]], n_top=2)
    0.75
    """
    top = top_columns(components, n_top)
    return len(np.unique(top)) / top.size


def top_columns(components: Any, n_top: int) -> Array:
    """Each row's columns with the highest scores, best first."""
    scores = np.asarray(components, dtype=float)
    if scores.ndim != 2 or not scores.size:
        raise ValueError(f"components must be (categories, features), not shape {scores.shape}.")
    if (unknown := np.isnan(scores).any(1)).any():
        raise ValueError(f"Category {unknown.argmax()} of components holds NaN. Leave it out.")
    return np.argsort(-scores, axis=1, kind="stable")[:, : positive_integer("n_top", n_top)]


def paired(labels: Any, categories: Any) -> tuple[Array, Array]:
    """Both as arrays, checked to have one value for each of the same rows."""
    truth = np.asarray(labels)
    if truth.ndim != 1 or not len(truth):
        raise ValueError(f"labels must have one value for each row, not shape {truth.shape}.")
    found = one_per_row("categories", categories, "labels", len(truth), index_of(labels))
    refuse_missing("labels", truth)
    refuse_missing("categories", found)
    return truth, found


def _numbered(labels: Any, categories: Any) -> list[Array]:
    """scikit-learn sorts the values, which fails on a mixture of numbers and text."""
    return [pd.factorize(values)[0] for values in paired(labels, categories)]


def _mean_npmi(present: sparse.csc_array, n_rows: int) -> float:
    together = (present.T @ present).toarray() / n_rows
    first, second = np.triu_indices_from(together, k=1)
    joint, alone = together[first, second], together.diagonal()
    with np.errstate(divide="ignore", invalid="ignore"):
        npmi = np.log(joint / (alone[first] * alone[second])) / -np.log(joint)
    return float(np.select([joint == 0, joint == 1], [-1.0, 1.0], npmi).mean())
