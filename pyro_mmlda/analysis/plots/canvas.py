"""What the plots share: axes, looks, legends, grids, and text that shows names as written."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from pyro_mmlda.data.matrices import Array

if TYPE_CHECKING:
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes

RESIZABLE = "pyro_mmlda resizable"
"""The label of a figure that is to take the size which a plot would give a new one."""

BLUE, GREY = "#2a6599", "0.35"
_MARKERS, _N_COLOURS = "o^sDvP", 10
N_LOOKS = len(_MARKERS) * _N_COLOURS

_MAX_TICKS = 40
_MAX_NAME_LENGTH = 24
_LEGEND_ROWS = 20
_JAPANESE_FONTS = (
    "Hiragino Sans",
    "Yu Gothic",
    "Meiryo",
    "MS Gothic",
    "Noto Sans CJK JP",
    "Noto Sans JP",
    "IPAexGothic",
    "IPAGothic",
    "TakaoGothic",
)


def axes_or_new(ax: Axes | None, size: tuple[float, float] = (6.4, 4.2)) -> Axes:
    if ax is not None:
        if ax.figure.get_label() == RESIZABLE:
            ax.figure.figure.set_size_inches(size)
        return ax
    from matplotlib import pyplot

    return pyplot.figure(figsize=size, layout="constrained").add_subplot()


def open_frame(ax: Axes) -> Axes:
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def look_of(group: int) -> dict[str, Any]:
    """A colour and a marker, which repeat after `N_LOOKS` groups."""
    marker, colour = divmod(group % N_LOOKS, _N_COLOURS)
    return {"color": f"C{colour}", "marker": _MARKERS[marker]}


def counted(number: int, one: str, several: str) -> str:
    return f"{number:,} {one if number == 1 else several}"


def short(name: Any) -> str:
    """A user's name on one line, cut to a length that leaves room for the plot."""
    text = "".join(letter if letter.isprintable() else " " for letter in str(name))
    return text if len(text) <= _MAX_NAME_LENGTH else text[: _MAX_NAME_LENGTH - 1] + "…"


def literal() -> dict[str, Any]:
    """Text properties under which "$" is not mathematics, and Japanese has a font if one exists."""
    from matplotlib import font_manager, rcParams

    installed = set(font_manager.get_font_names())
    fallbacks = [font for font in _JAPANESE_FONTS if font in installed]
    return {"parse_math": False, "fontfamily": [*rcParams["font.family"], *fallbacks[:1]]}


def add_legend(ax: Axes, entries: Mapping[Any, Artist]) -> None:
    """Beside the axes, where it hides no data."""
    from matplotlib.collections import PathCollection

    legend = ax.legend(
        list(entries.values()),
        [" "] * len(entries),  # Named below, since Matplotlib drops a name that starts with "_".
        loc="upper left",
        bbox_to_anchor=(1, 1),
        ncols=math.ceil(len(entries) / _LEGEND_ROWS),
        fontsize="small",
        handletextpad=0.3,
        columnspacing=0.8,
        labelspacing=0.25,
        frameon=False,
    )
    for handle in legend.legend_handles:
        if isinstance(handle, PathCollection):
            handle.set_sizes([30])  # Those of a crowded map are too small to tell apart.
    for text, name in zip(legend.get_texts(), entries, strict=True):
        text.set(text=short(name), **literal())


def heatmap(ax: Axes, table: pd.DataFrame, meaning: str | None) -> None:
    """Shaded cells under the table's labels, with a scale if its `meaning` is given."""
    image = ax.imshow(table.to_numpy(), cmap="Blues", vmin=0, aspect="auto", interpolation="none")
    if meaning is not None:
        ax.figure.colorbar(image, ax=ax, label=meaning, aspect=30, pad=0.03)
    for axis, labels in ((ax.xaxis, table.columns), (ax.yaxis, table.index)):
        ticks = range(0, len(labels), math.ceil(len(labels) / _MAX_TICKS))
        names = [short(labels[tick]) for tick in ticks]
        size = "x-small" if len(ticks) > 15 else "small"
        is_upright = axis is ax.xaxis and max(map(len, names)) > 3
        axis.set_ticks(ticks, names, fontsize=size, rotation=90 * is_upright, **literal())


def write_cells(ax: Axes, texts: Array, size: str) -> None:
    """On the heatmap that `ax` holds, in white where a cell is dark."""
    values = np.nan_to_num(np.asarray(ax.images[-1].get_array()))
    is_dark = values > 0.6 * values.max()
    style: dict[str, Any] = literal() | {"ha": "center", "va": "center", "in_layout": False}
    for row, column in np.argwhere(texts != ""):
        colour = "white" if is_dark[row, column] else "black"
        ax.text(column, row, texts[row, column], color=colour, fontsize=size, **style)
