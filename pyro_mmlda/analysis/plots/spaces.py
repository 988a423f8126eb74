"""Rows as points."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from scipy.spatial import KDTree
from sklearn.manifold import TSNE

from pyro_mmlda.analysis.fit import Fit
from pyro_mmlda.analysis.plots.canvas import (
    N_LOOKS,
    add_legend,
    axes_or_new,
    literal,
    look_of,
    open_frame,
    short,
)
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
_PUSHES = 100
_SIDE = 230
"""About that of a map, in points, from which the size of its markers follows."""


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
    """Map the rows of `X` by a t-SNE of their topic proportions, or of those of `concept`.

    It shows at most `max_rows`, which `random_state` samples, and moves apart any that would hide
    each other. Points are coloured by `labels`, one for each row of `X`, or else by their largest
    proportion. Returns the axes.

    >>> plot_topic_space(fit, X).figure.savefig("rows.pdf")  # doctest: +SKIP
    """
    data = as_multimodal(X)
    n_shown = min(len(data), positive_integer("max_rows", max_rows))
    if n_shown < MIN_TSNE_ROWS:
        raise ValueError(f"t-SNE needs at least {MIN_TSNE_ROWS} rows, not {n_shown}.")
    if labels is not None:
        labels = one_per_row("labels", labels, "X", len(data), data.index)
    rows = np.random.default_rng(random_state).choice(len(data), n_shown, replace=False)
    theta = np.asarray(fit.transform(data[rows], concept))
    names = category_names(fit, fit.structure_.node(concept))
    groups = pd.Categorical.from_codes(theta.argmax(1), names) if labels is None else labels[rows]
    # A generator of its own, or with no seed t-SNE would draw from NumPy's global one.
    generator = np.random.RandomState(random_state)
    # A random start, since the default one divides by zero when all rows are alike.
    tsne = TSNE(perplexity=min(30, (n_shown - 1) / 3), init="random", random_state=generator)
    gap = min(0.03, 0.5 / np.sqrt(n_shown))
    points = _spaced(tsne.fit_transform(theta), gap, generator)
    ax = axes_or_new(ax, (6.4, 4.6))
    _scatter(ax, points, groups, (_SIDE * gap) ** 2)
    ax.set_aspect("equal", adjustable="datalim")
    sample = f"{n_shown:,} of " * (n_shown < len(data))
    ax.set(xticks=[], yticks=[], xlabel=f"t-SNE of {sample}{len(data):,} rows")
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
    """Draw one canonical variate in one view against the same in another, and return the axes.

    `variates` is what a CCA estimator's `transform` returns, and `labels` colour its rows. `views`
    names the two views, by default the first two. Rows that are all NaN are left out.

    >>> plot_variates(gcca.transform(X), component=1).figure.savefig("cca.pdf")  # doctest: +SKIP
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
    _scatter(ax, points, labels, 16)
    correlation = pd.DataFrame(points).corr().iloc[0, 1]
    ax.set_title(f"component {component}: correlation {correlation:.2f}")
    ax.set_xlabel(short(views[0]), **literal())
    ax.set_ylabel(short(views[1]), **literal())
    return open_frame(ax)


def _spaced(points: Array, gap: float, generator: np.random.RandomState) -> Array:
    """In a square of about unit size, and pushed apart until none hides another.

    Rows of one class often have almost equal proportions, and would be drawn as a single dot.
    """
    points = points / (np.ptp(points, axis=0).max() or 1.0)
    crowds = KDTree(points).query_ball_point(points, gap, return_length=True)
    points = points + generator.normal(size=points.shape) * gap * np.sqrt(crowds - 1)[:, None] / 4
    for _ in range(_PUSHES):
        first, second = KDTree(points).query_pairs(gap, output_type="ndarray").T
        between = points[first] - points[second]
        pushes = between * (1.1 * gap / np.linalg.norm(between, axis=1, keepdims=True) - 1) / 2
        np.add.at(points, first, pushes)
        np.subtract.at(points, second, pushes)
    return points


def _scatter(ax: Axes, points: Array, groups: Array | pd.Categorical | None, area: float) -> None:
    style: dict[str, Any] = {"s": area, "alpha": 0.85, "linewidths": 0}
    if groups is None:
        ax.scatter(*points.T, **style)
        return
    codes, names = pd.factorize(groups, sort=True, use_na_sentinel=False)
    drawn = []
    for number in range(min(len(names), N_LOOKS)):
        x, y = points[codes % N_LOOKS == number].T
        drawn.append(ax.scatter(x, y, **look_of(number), **style))
    # With more groups than looks, some share one, and a legend would mislead.
    if len(names) <= N_LOOKS:
        names = ["(unknown)" if pd.isna(name) else name for name in names]
        add_legend(ax, dict(zip(names, drawn, strict=True)))
