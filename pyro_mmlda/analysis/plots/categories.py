"""What the categories are: their features, their topics, and the classes that they match."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from scipy.optimize import linear_sum_assignment

from pyro_mmlda.analysis.fit import Fit
from pyro_mmlda.analysis.metrics import matched_accuracy, paired
from pyro_mmlda.analysis.plots.canvas import axes_or_new, literal, short
from pyro_mmlda.analysis.summary import category_names, top_features
from pyro_mmlda.data.checks import check_name
from pyro_mmlda.data.structure import TOPICS
from pyro_mmlda.runtime.isolation import in_turn

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MAX_TICKS = 30


@in_turn()
def plot_top_features(
    fit: Fit, modality: str, concept: str | None = None, *, n_top: int = 5, ax: Axes | None = None
) -> Axes:
    """A row for each category, naming its top features and shaded by their probability."""
    top = top_features(fit, modality, concept, n_top)
    scores = np.stack(top)
    ax = axes_or_new(ax, (1.8 + 1.1 * scores.shape[1], 1.0 + 0.22 * max(len(top), 6)))
    is_real = fit.schema_.kinds[modality] == "real"
    meaning = "standard deviations above the mean" if is_real else "probability"
    names = category_names(fit, concept or fit.structure_.owners(modality)[0])
    _heatmap(ax, pd.DataFrame(scores, names, range(1, scores.shape[1] + 1)), meaning)
    style: dict[str, Any] = literal() | {"ha": "center", "va": "center", "fontsize": "small"}
    for category, features in enumerate(top):
        for rank, (name, score) in enumerate(features.items()):
            colour = "white" if score > 0.6 * scores.max() else "black"
            ax.text(rank, category, short(name), color=colour, **style)
    ax.set(xlabel="rank", ylabel="category")
    ax.set_title(short(modality), **literal())
    return ax


@in_turn()
def plot_links(fit: Fit, concept: str, *, ax: Axes | None = None) -> Axes:
    """A concept's categories under each of its parent's, ordered to lie near the diagonal."""
    if not (parents := fit.structure_.parents):
        raise ValueError("This fit has no upper layer, and so no links.")
    check_name("concept that has a parent", concept, parents)
    links, above = pd.DataFrame(fit.links_[concept]), parents[concept]
    order = links.idxmax().sort_values(kind="stable").index
    links = links.set_axis(category_names(fit, above)).set_axis(
        category_names(fit, concept), axis=1
    )
    ax = axes_or_new(ax)
    _heatmap(ax, links.iloc[:, order], "probability")
    if concept in fit.label_counts_:
        ax.tick_params("x", labelrotation=90)
    ax.set_xlabel(f"category of {short(concept)}", **literal())
    ax.set_ylabel("topic" if above == TOPICS else f"category of {short(above)}", **literal())
    return ax


@in_turn()
def plot_confusion(labels: Any, categories: Any, *, ax: Axes | None = None) -> Axes:
    """Rows counted by label and category, with the best one-to-one match on the diagonal."""
    table = pd.crosstab(*paired(labels, categories))
    rows, columns = linear_sum_assignment(table.to_numpy(), maximize=True)
    table = table.iloc[_first(rows, table.shape[0]), _first(columns, table.shape[1])]
    ax = axes_or_new(ax, (6.4, 4.8))
    _heatmap(ax, table, "rows")
    accuracy = matched_accuracy(labels, categories)
    ax.set(xlabel="category", ylabel="label", title=f"matched accuracy {accuracy:.2f}")
    return ax


def _first(chosen: Sequence[int], size: int) -> list[int]:
    """All positions, with the chosen ones first."""
    return [*chosen, *np.setdiff1d(range(size), chosen)]


def _heatmap(ax: Axes, table: pd.DataFrame, meaning: str) -> None:
    values = table.to_numpy()
    image = ax.imshow(values, cmap="Blues", vmin=0, aspect="auto", interpolation="none")
    ax.figure.colorbar(image, ax=ax, label=meaning)
    for axis, names in ((ax.xaxis, table.columns), (ax.yaxis, table.index)):
        ticks = range(0, len(names), math.ceil(len(names) / _MAX_TICKS))
        size = "x-small" if len(ticks) > 15 else "small"
        axis.set_ticks(ticks, [short(names[tick]) for tick in ticks], fontsize=size, **literal())
