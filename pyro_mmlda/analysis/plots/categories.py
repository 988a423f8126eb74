"""How categories relate to the level above them, and to known classes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from scipy.optimize import linear_sum_assignment

from pyro_mmlda.analysis.fit import Fit
from pyro_mmlda.analysis.metrics import matched_accuracy, paired
from pyro_mmlda.analysis.plots.canvas import axes_or_new, heatmap, literal, short, write_cells
from pyro_mmlda.analysis.summary import category_names
from pyro_mmlda.data.checks import check_name
from pyro_mmlda.data.structure import TOPICS
from pyro_mmlda.runtime.isolation import in_turn

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_WRITTEN = 40
"""The most classes or categories whose cells have room for a number."""


@in_turn()
def plot_links(fit: Fit, concept: str, *, ax: Axes | None = None) -> Axes:
    """Shade the probabilities of a concept's categories under each topic, or category above it.

    The columns are ordered so that the strong links lie near the diagonal. Returns the axes.

    >>> plot_links(fit, "object").figure.savefig("links.pdf")  # doctest: +SKIP
    """
    if not (parents := fit.structure_.parents):
        raise ValueError("This fit has no upper layer, and so no links.")
    check_name("concept that has a parent", concept, parents)
    links, above = pd.DataFrame(fit.links_[concept]), parents[concept]
    order = links.idxmax().sort_values(kind="stable").index
    links = links.set_axis(category_names(fit, above)).set_axis(
        category_names(fit, concept), axis=1
    )
    ax = axes_or_new(ax, _size_for(links))
    heatmap(ax, links.iloc[:, order], "probability")
    ax.set_xlabel(f"category of {short(concept)}", **literal())
    ax.set_ylabel("topic" if above == TOPICS else f"category of {short(above)}", **literal())
    return ax


@in_turn()
def plot_confusion(labels: Any, categories: Any, *, ax: Axes | None = None) -> Axes:
    """Count the rows by their known `labels` and their `categories`, and return the axes.

    The best one-to-one match lies on the diagonal.

    >>> plot_confusion(["cup", "cup", "ball"], [1, 1, 0]).get_title()  # doctest: +SKIP
    'matched accuracy 1.00'
    """
    table = pd.crosstab(*paired(labels, categories))
    rows, columns = linear_sum_assignment(table.to_numpy(), maximize=True)
    table = table.iloc[_first(rows, table.shape[0]), _first(columns, table.shape[1])]
    ax = axes_or_new(ax, _size_for(table))
    has_room, counts = max(table.shape) <= _MOST_WRITTEN, table.to_numpy()
    heatmap(ax, table, None if has_room else "rows")
    if has_room:
        size = "x-small" if max(table.shape) > 15 else "small"
        write_cells(ax, np.where(counts > 0, counts.astype(str), ""), size)
    accuracy = matched_accuracy(labels, categories)
    ax.set(xlabel="category", ylabel="label", title=f"matched accuracy {accuracy:.2f}")
    return ax


def _size_for(table: pd.DataFrame) -> tuple[float, float]:
    """In inches, with room for the cells and for the labels beside them."""
    rows, columns = (np.clip(0.21 * n + 0.6, 2.0, 7.5) for n in table.shape)
    left, below = (0.07 * max(len(short(name)) for name in names) for names in table.axes)
    return columns + left + 1.2, rows + below + 0.6


def _first(chosen: Sequence[int], size: int) -> list[int]:
    """All positions, with the chosen ones first."""
    return [*chosen, *np.setdiff1d(range(size), chosen)]
