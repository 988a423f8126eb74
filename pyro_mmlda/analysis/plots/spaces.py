"""Rows as points."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from sklearn.manifold import TSNE

from pyro_mmlda.analysis.fit import Fit
from pyro_mmlda.analysis.plots.canvas import add_legend, axes_or_new, literal, short
from pyro_mmlda.analysis.summary import category_names
from pyro_mmlda.analysis.variates import as_variates
from pyro_mmlda.data.checks import check_name, positive_integer
from pyro_mmlda.data.labels import one_per_row
from pyro_mmlda.data.matrices import Array, dense
from pyro_mmlda.data.multimodal import as_multimodal
from pyro_mmlda.runtime.isolation import in_turn

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MIN_TSNE_ROWS = 4
_MARKERS = "o^sDvP"
_N_COLOURS = 10


@in_turn()
def plot_topic_space(
    fit: Fit,
    X: Any,
    labels: Any = None,
    *,
    concept: str | None = None,
    max_rows: int = 1000,
    random_state: int | None = 0,
    ax: Axes | None = None,
) -> Axes:
    """t-SNE of the rows' topic proportions, or of a concept's, on a sample of `max_rows`.

    Points are coloured by `labels`, one for each row of `X`, or else by their largest proportion,
    which the legend calls by its label if it has one.
    """
    data = as_multimodal(X)
    n_shown = min(len(data), positive_integer("max_rows", max_rows))
    if n_shown < MIN_TSNE_ROWS:
        raise ValueError(f"t-SNE needs at least {MIN_TSNE_ROWS} rows, not {n_shown}.")
    if labels is not None:
        labels = one_per_row("labels", labels, "X", len(data), data.index)
    rows = np.random.default_rng(random_state).choice(len(data), n_shown, replace=False)
    theta = fit.transform(data[rows], concept)
    names = category_names(fit, fit.structure_.node(concept))
    groups = pd.Categorical.from_codes(theta.argmax(1), names) if labels is None else labels[rows]
    # A generator of its own, or with no seed t-SNE would draw from NumPy's global one.
    generator = np.random.RandomState(random_state)
    # A random start, since the default one divides by zero when all rows are alike.
    tsne = TSNE(perplexity=min(30, (n_shown - 1) / 3), init="random", random_state=generator)
    ax = axes_or_new(ax)
    _scatter(ax, tsne.fit_transform(theta), groups)
    ax.set(xticks=[], yticks=[], xlabel=f"t-SNE of {n_shown:,} of {len(data):,} rows")
    return ax


@in_turn()
def plot_variates(
    variates: Mapping[str, Any],
    labels: Any = None,
    *,
    views: Sequence[str] | None = None,
    component: int = 0,
    ax: Axes | None = None,
) -> Axes:
    """One canonical variate in one view against the same in another, by default the first two.

    `variates` is what a CCA estimator's `transform` returns. Rows that are all NaN are left out.
    """
    views = list(variates)[:2] if views is None else views
    if len(views) != 2:
        raise ValueError(f"The plot needs two views, not {views!r}.")
    for view in views:
        check_name("view", view, variates)
    data = as_variates({view: variates[view] for view in views})
    n_components = data.matrices[views[0]].shape[1]
    if not isinstance(component, Integral) or component not in range(n_components):
        raise ValueError(f"component must be from 0 to {n_components - 1}, not {component!r}.")
    shown = data.observed[views[0]] & data.observed[views[1]]
    if labels is not None:
        labels = one_per_row("labels", labels, "variates", len(data), data.index)[shown]
    points = np.column_stack([dense(data.matrices[view])[shown, int(component)] for view in views])
    ax = axes_or_new(ax)
    _scatter(ax, points, labels)
    correlation = pd.DataFrame(points).corr().iloc[0, 1]
    ax.set_title(f"component {component}: correlation {correlation:.2f}")
    ax.set_xlabel(short(views[0]), **literal())
    ax.set_ylabel(short(views[1]), **literal())
    return ax


def _scatter(ax: Axes, points: Array, groups: Array | pd.Categorical | None) -> None:
    style: dict[str, Any] = {"s": 16, "alpha": 0.8, "linewidths": 0}
    if groups is None:
        ax.scatter(*points.T, **style)
        return
    codes, names = pd.factorize(groups, sort=True, use_na_sentinel=False)
    looks: list[dict[str, Any]] = [
        {"color": f"C{colour}", "marker": marker}
        for marker in _MARKERS
        for colour in range(_N_COLOURS)
    ]
    drawn = []
    for number, look in enumerate(looks[: len(names)]):
        x, y = points[codes % len(looks) == number].T
        drawn.append(ax.scatter(x, y, **look, **style))
    # With more groups than looks, some share one, and a legend would mislead.
    if len(names) <= len(looks):
        add_legend(ax, dict(zip(names, drawn, strict=True)))
