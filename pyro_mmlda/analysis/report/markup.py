"""The pieces of the page. Text is escaped here, unless it is already `Html`."""

import base64
import io
import warnings
from collections.abc import Callable, Iterable, Sequence
from html import escape
from numbers import Number
from typing import Any

from pyro_mmlda.analysis.plots.canvas import RESIZABLE

_PAGE = """<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
 content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>{title}</title>
<style>{style}</style>
</head>
<body>
<h1>{title}</h1>
{body}
</body>
</html>
"""
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1a1a1a; background: white;
  max-width: 76em; margin: 2em auto; padding: 0 1em; }
h2 { margin: 2em 0 .5em; border-bottom: 2px solid #2a6599; }
h3 { margin: 1.6em 0 .4em; }
h2, h3 { break-after: avoid; }
p { max-width: 52em; margin: .5em 0; }
table { border-collapse: collapse; margin: .8em 0; font-size: 14px; border-block: 2px solid; }
th, td { text-align: left; vertical-align: top; padding: .25em .7em; }
th { border-bottom: 1px solid; }
td { border-top: 1px solid #e3e3e3; }
tr, img { break-inside: avoid; }
small { color: #666; }
img { max-width: 100%; }
.number { text-align: right; font-variant-numeric: tabular-nums; }
.entry { display: inline-block; }
.wide { overflow-x: auto; }
.row h3, .row table { margin-top: .3em; }
.row { display: flex; flex-wrap: wrap; align-items: flex-start; gap: .8em 1.2em; margin: 1em 0; }
"""


class Html(str):
    """Markup, as opposed to text."""


def page(title: str, sections: Iterable[Html]) -> str:
    return _PAGE.format(title=escape(title), style=_STYLE, body="\n".join(sections))


def element(tag: str, *contents: Any, look: str | None = None) -> Html:
    inside = "".join(x if isinstance(x, Html) else escape(str(x)) for x in contents)
    opening = tag if look is None else f'{tag} class="{look}"'
    return Html(f"<{opening}>{inside}</{tag}>")


def entries(pairs: Iterable[tuple[Any, str]]) -> Html:
    """Names with a quiet remark after each, such as its probability."""
    parts = ([name, " ", element("small", remark)] if remark else [name] for name, remark in pairs)
    return Html(", ".join(element("span", *part, look="entry") for part in parts))


def table(columns: Iterable[tuple[str, Sequence[Any]]]) -> Html:
    """From pairs of a heading and its cells, since two headings may be equal."""
    headings, cells = zip(*columns, strict=True)
    looks = ["number" if all(isinstance(x, Number) for x in own) else None for own in cells]

    def line(tag: str, values: Iterable[Any]) -> Html:
        texts = map(_written, values)
        return element("tr", *(element(tag, x, look=y) for x, y in zip(texts, looks, strict=True)))

    head = element("thead", line("th", headings))
    body = element("tbody", *(line("td", values) for values in zip(*cells, strict=True)))
    return element("div", element("table", head, body), look="wide")


def _written(cell: Any) -> Any:
    if isinstance(cell, float):
        return f"{cell:.3g}"
    return f"{cell:,}" if isinstance(cell, Number) else cell


def side_by_side(parts: Iterable[Html]) -> Html:
    return element("div", *parts, look="row")


def picture(description: str, plot: Callable[..., Any], *arguments: Any) -> Html:
    """An SVG whose text is left for the browser to draw, in whatever script it is written."""
    import matplotlib
    from matplotlib.figure import Figure

    svg = io.BytesIO()
    settings: dict[Any, Any] = {
        "svg.fonttype": "none",
        "svg.hashsalt": "",
        "text.usetex": False,
        "font.size": 9.5,
        "axes.titlesize": "medium",
        "axes.titleweight": "bold",
    }
    with matplotlib.rc_context(settings), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        figure = Figure(layout="constrained", label=RESIZABLE)
        plot(*arguments, ax=figure.add_subplot())
        figure.savefig(svg, format="svg", metadata={"Date": None})
    source = f"data:image/svg+xml;base64,{base64.b64encode(svg.getvalue()).decode()}"
    return Html(f'<img alt="{escape(description)}" src="{source}">')
