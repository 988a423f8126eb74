"""Measures of a fit against known classes."""

from typing import Any

from scipy.optimize import linear_sum_assignment
from sklearn.metrics.cluster import contingency_matrix


def matched_accuracy(labels: Any, categories: Any) -> float:
    """The share of rows that are right after the best one-to-one match of categories to labels.

    >>> matched_accuracy(["a", "a", "b", "b"], [1, 1, 0, 1])
    0.75
    """
    table = contingency_matrix(labels, categories)
    return float(table[linear_sum_assignment(table, maximize=True)].sum() / table.sum())
