"""What each category looks like in one modality."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from pyro_mmlda.analysis import features
from pyro_mmlda.analysis.fit import Fit, as_fitted
from pyro_mmlda.analysis.plots.canvas import (
    BLUE,
    add_legend,
    axes_or_new,
    heatmap,
    literal,
    look_of,
    open_frame,
    short,
    write_cells,
)
from pyro_mmlda.analysis.summary import category_names
from pyro_mmlda.data.matrices import Array, dense, flat
from pyro_mmlda.runtime.isolation import in_turn

if TYPE_CHECKING:
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes

_PALE = "0.72"
_ELLIPSE_RADIUS = np.sqrt(-2 * np.log(0.05))
"""In standard deviations: a normal in two dimensions has 95% of its mass inside."""


@in_turn()
def plot_top_features(
    fit: Fit, modality: str, concept: str | None = None, *, n_top: int = 5, ax: Axes | None = None
) -> Axes:
    """Name up to `n_top` distinctive features of each category, with their probabilities or means.

    The arguments are those of `distinctive_features`. Returns the axes.

    >>> plot_top_features(fit, "words", n_top=3).figure.savefig("words.pdf")  # doctest: +SKIP
    """
    top = features.distinctive_features(fit, modality, concept, n_top=n_top)
    is_real = features.is_real(fit, modality)
    texts = top["feature"].map(short) + "  " + features.written_values(top, is_real)
    # Means have no common unit, so their shade only tells the ranks apart.
    shades = (1 / top.index.to_frame()["rank"] if is_real else top["value"]).unstack()
    shades.index = category_names(fit, features.owner_of(fit, modality, concept))
    width = max(1.1, 0.075 * texts.str.len().max()) * shades.shape[1]
    ax = axes_or_new(ax, (1.8 + width, 1.0 + 0.22 * max(len(shades), 6)))
    heatmap(ax, shades, None if is_real else "probability")
    write_cells(ax, texts.unstack(fill_value="").to_numpy(), "small")
    ax.set(xlabel="rank", ylabel="category")
    ax.set_title(short(modality), **literal())
    return ax


@in_turn()
def plot_histograms(
    fit: Fit, modality: str, concept: str | None = None, *, ax: Axes | None = None
) -> Axes:
    """Draw each category's probabilities over all the features of `modality`, on one scale.

    Those that stand out are dark. Real features are drawn as the distance of a category's mean
    from that of all categories, in standard deviations. A shared modality needs `concept`.
    Returns the axes.

    >>> plot_histograms(fit, "audio").figure.savefig("audio.pdf")  # doctest: +SKIP
    """
    values = features.components_of(fit, modality, concept)
    if is_real := features.is_real(fit, modality):
        values = features.standardised(values)
    peak = abs(values).max() or 1.0
    heights, baseline = (0.45, 0.0) if is_real else (0.9, 0.45)
    ax = axes_or_new(ax, (3.1 if values.shape[1] > 100 else 2.5, 0.8 + 0.3 * max(len(values), 4)))
    edges = np.arange(values.shape[1] + 1) - 0.5
    dark = values * (abs(values) >= 1 if is_real else features.stand_out(values))
    ax.hlines(np.arange(len(values)) + baseline, edges[0], edges[-1], _PALE, lw=0.4)
    for colour, bars in (_PALE, values), (BLUE, dark):
        for category, row in enumerate(bars):
            base = category + baseline
            tops = base - heights * row / peak  # The categories run downwards.
            ax.stairs(tops, edges, baseline=base, fill=True, fc=colour, lw=0)
    names = category_names(fit, features.owner_of(fit, modality, concept))
    ax.set_yticks(range(len(names)), map(short, names), fontsize="small", **literal())
    ax.locator_params("x", integer=True, nbins=5)
    unit = f"{peak:.1f} s.d." if is_real else features.written(peak)
    ax.set(xlim=edges[[0, -1]], ylim=(len(values) - 0.45, -0.55), ylabel="category")
    ax.set_xlabel(f"feature (longest bar: {unit})")
    ax.set_title(short(modality), **literal())
    ax.tick_params("y", length=0)
    open_frame(ax).spines["left"].set_visible(False)
    return ax


@in_turn()
def plot_positions(
    fit: Fit, X: Any, modality: str, concept: str | None = None, *, ax: Axes | None = None
) -> Axes:
    """Draw the rows of `X` by the first two features of a real `modality` that has 2 or 3.

    A number marks the mean that the model has learned. An ellipse holds 95% of a normal fitted to
    the category's rows in `X`. A shared modality needs `concept`. Returns the axes.

    >>> plot_positions(fit, X, "position").figure.savefig("places.pdf")  # doctest: +SKIP
    """
    concept = features.owner_of(fit, modality, concept)
    if not features.is_position(fit, modality):
        raise ValueError(f"Modality {modality!r} is not 2 or 3 real features. Use plot_histograms.")
    data = as_fitted(fit, X)
    points, found = np.empty((0, 2)), np.empty(0, dtype=int)
    if modality in data.matrices:
        points = dense(flat(data.matrices[modality]))[:, :2].astype(float)
        is_known = data.observed[modality] & np.isfinite(points).all(1)
        points, found = points[is_known], fit.predict(data, concept)[is_known]
    ax = axes_or_new(ax, (6.0, 4.6))
    entries: dict[str, Artist] = {}
    means = features.components_of(fit, modality, concept)[:, :2]
    for category, name in enumerate(category_names(fit, concept)):
        look, own = look_of(category), points[found == category]
        entries[name] = ax.scatter(own[:, 0], own[:, 1], s=10, alpha=0.6, linewidths=0, **look)
        if len(own) > 2:
            ax.plot(*_ellipse(own).T, color=look["color"], lw=1.2)
        ring = {"boxstyle": "circle,pad=0.2", "fc": "white", "ec": look["color"], "lw": 1.2}
        x, y = means[category]
        ax.text(x, y, str(category), ha="center", va="center", size=8, bbox=ring)
    ax.update_datalim(means)
    ax.autoscale_view()
    # Features of like extent probably share a unit, and then a room should keep its shape.
    if 0.1 * ax.dataLim.width < ax.dataLim.height < 10 * ax.dataLim.width:
        ax.set_aspect("equal", adjustable="datalim")
    names = features.feature_names(fit, modality)
    if not features.has_names(fit, modality):
        names = [f"feature {name}" for name in names]
    ax.set_xlabel(short(names[0]), **literal())
    ax.set_ylabel(short(names[1]), **literal())
    ax.set_title(short(modality), **literal())
    if concept in fit.label_counts_:
        add_legend(ax, entries)
    return open_frame(ax)


def _ellipse(points: Array) -> Array:
    variances, axes = np.linalg.eigh(np.cov(points.T))
    angles = np.linspace(0, 2 * np.pi, 100)
    circle = _ELLIPSE_RADIUS * np.column_stack([np.cos(angles), np.sin(angles)])
    return points.mean(0) + circle * np.sqrt(variances.clip(0)) @ axes.T
