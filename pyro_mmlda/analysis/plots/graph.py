"""The model's graph."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from pyro_mmlda.analysis.fit import Fit
from pyro_mmlda.analysis.plots.canvas import BLUE, GREY, axes_or_new, counted, literal, short
from pyro_mmlda.data.structure import TOPICS, Structure
from pyro_mmlda.runtime.isolation import in_turn

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_Box = tuple[str, str]
"""A role and a name, since a concept and a modality may share the latter."""

_LOOKS = {
    "level": {"boxstyle": "round,pad=0.45,rounding_size=1", "fc": "white", "ec": BLUE, "lw": 1.4},
    "modality": {"boxstyle": "square,pad=0.4", "fc": "0.92", "ec": GREY},
    "covariate": {"boxstyle": "square,pad=0.4", "fc": "white", "ec": GREY, "ls": "--"},
}


@in_turn()
def plot_graph(fit: Fit, *, ax: Axes | None = None) -> Axes:
    """Draw a fitted topic model's levels, with an arrow from each to what it explains.

    Levels are rounded, modalities are shaded and covariates are dashed. Returns the axes.

    >>> plot_graph(fit).figure.savefig("graph.pdf")  # doctest: +SKIP
    """
    places, arrows = _layout(fit)
    xs, ys = np.transpose(list(places.values()))
    longest = max(len(short(name)) for _, name in places)
    width = max(1.25, 0.085 * longest + 0.3) * (np.ptp(xs) + 1)
    ax = axes_or_new(ax, (width, 0.95 * np.ptp(ys) + 0.8))
    style: dict[str, Any] = literal() | {"ha": "center", "va": "center", "fontsize": "small"}
    texts = {
        box: ax.text(*place, _caption(fit, box), bbox=_LOOKS[box[0]], **style)
        for box, place in places.items()
    }
    look = {"arrowstyle": "-|>", "color": GREY, "shrinkA": 0, "shrinkB": 0}
    for source, target in arrows:
        # From edge to facing edge, so that no arrow cuts through a box beside its own.
        is_down = places[source][1] > places[target][1]
        slant = np.clip(0.12 * (places[target][0] - places[source][0]), -0.3, 0.3)
        start, end = (0.5 + slant, 1 - is_down), (0.5 - slant, int(is_down))
        frames: tuple[Any, Any] = texts[target].get_bbox_patch(), texts[source].get_bbox_patch()
        ax.annotate("", end, start, *frames, arrowprops=look, zorder=4, in_layout=False)
    ax.set(xlim=(xs.min() - 0.5, xs.max() + 0.5), ylim=(ys.min() - 0.35, ys.max() + 0.35))
    ax.set_axis_off()
    return ax


def _layout(fit: Fit) -> tuple[dict[_Box, tuple[float, float]], list[tuple[_Box, _Box]]]:
    structure, covariates = fit.structure_, fit.schema_.covariates
    places: dict[_Box, tuple[float, float]] = {}
    _place(structure, structure.top, places, 0)
    arrows = [(("level", above), ("level", node)) for node, above in structure.parents.items()]
    for concept, modalities in structure.members.items():
        arrows += [(("level", concept), ("modality", name)) for name in modalities]
    shifted = [(name, ("level", structure.top)) for name in covariates.prevalence]
    shifted += [(x, ("modality", m)) for m, names in covariates.content.items() for x in names]
    arrows += [(("covariate", name), target) for name, target in shifted]

    xs, ys = np.transpose(list(places.values()))
    below = [name for name in covariates.with_effects() if name not in covariates.prevalence]
    for names, middle, y in (
        (covariates.prevalence, places["level", structure.top][0], ys.max() + 1),
        (below, (xs.min() + xs.max()) / 2, ys.min() - 1),
    ):
        for number, name in enumerate(names):
            places["covariate", name] = middle + number - (len(names) - 1) / 2, y
    return places, arrows


def _place(
    structure: Structure, node: str, places: dict[_Box, tuple[float, float]], left: float
) -> float:
    """Put a node above its children and its own modalities, and return the next free column."""
    y, right, xs = -len(structure.lineage(node)), left, []
    for child in structure.children[node]:
        right = _place(structure, child, places, right)
        xs.append(places["level", child][0])
    for name in structure.members.get(node, ()):
        if _host(structure, name) == node:
            places["modality", name] = right, y - 1
            xs.append(right)
            right += 1
    places["level", node] = ((xs[0] + xs[-1]) / 2 if xs else left), y
    return max(right, left + 1)


def _host(structure: Structure, modality: str) -> str:
    """The owner under which a modality is drawn: the middle one of the deepest."""
    depths = {owner: len(structure.lineage(owner)) for owner in structure.owners(modality)}
    deepest = [owner for owner, depth in depths.items() if depth == max(depths.values())]
    return deepest[(len(deepest) - 1) // 2]


def _caption(fit: Fit, box: _Box) -> str:
    role, name = box
    if role == "covariate":
        return short(name)
    if role == "modality":
        return f"{short(name)}\n{counted(fit.structure_.widths[name], 'feature', 'features')}"
    size = fit.structure_.sizes[name]
    if name == TOPICS:
        return counted(size, "topic", "topics")
    return f"{short(name)}\n{counted(size, 'category', 'categories')}"
