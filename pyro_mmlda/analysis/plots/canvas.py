"""What the plots share: their axes, their legends, and text that shows names as written."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes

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
        return ax
    from matplotlib import pyplot

    return pyplot.figure(figsize=size, layout="constrained").add_subplot()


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
    legend = ax.legend(
        list(entries.values()),
        [" "] * len(entries),  # Named below, since Matplotlib drops a name that starts with "_".
        loc="upper left",
        bbox_to_anchor=(1, 1),
        ncols=math.ceil(len(entries) / _LEGEND_ROWS),
        fontsize="small",
        labelspacing=0.25,
        frameon=False,
    )
    for text, name in zip(legend.get_texts(), entries, strict=True):
        text.set(text=short(name), **literal())
