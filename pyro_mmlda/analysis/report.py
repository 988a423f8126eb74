"""One HTML page about a fit, with nothing in it to fetch or to run."""

import base64
import io
import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from html import escape
from typing import Any

import pandas as pd

from pyro_mmlda.analysis import plots
from pyro_mmlda.analysis.fit import Fit
from pyro_mmlda.analysis.metrics import matched_accuracy, nmi
from pyro_mmlda.analysis.plots.history import growth_decisions
from pyro_mmlda.analysis.plots.spaces import MIN_TSNE_ROWS
from pyro_mmlda.analysis.summary import category_labels, child_heading, summarize
from pyro_mmlda.data.checks import check_name
from pyro_mmlda.data.labels import index_of, one_per_row, refuse_missing, shared_index
from pyro_mmlda.data.matrices import Array
from pyro_mmlda.data.multimodal import MultimodalData, as_multimodal
from pyro_mmlda.io.atomic import write_atomically
from pyro_mmlda.runtime.isolation import in_turn

TOPIC = "topic"
"""The key of the upper layer's labels, beside the concepts' names."""

_N_TOP = 8
_PAGE = """<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
 content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>{title}</title>
<style>
body {{ font: 15px/1.5 system-ui, sans-serif; max-width: 72em; margin: 2em auto; padding: 0 1em; }}
h2 {{ margin-top: 2em; border-bottom: 2px solid #1f77b4; }}
table {{ border-collapse: collapse; border: 0; margin: 1em 0; }}
th, td {{ text-align: left; padding: .2em 1.5em .2em 0; border: 0; border-bottom: 1px solid #ddd; }}
img {{ max-width: 100%; }}
</style>
</head>
<body>
<h1>{title}</h1>
{body}
</body>
</html>
"""


@in_turn()
def write_report(
    fit: Fit,
    X: Any,
    path: str | os.PathLike[str],
    *,
    labels: Mapping[str, Any] | pd.DataFrame | None = None,
) -> None:
    """Write the categories, the links, a t-SNE of a sample of `X` and the training curves.

    `labels` holds known classes of the rows of `X`, under a concept's name or "topic". They add
    accuracies and confusion matrices, and those of the topics colour the t-SNE.
    """
    data = as_multimodal(X)
    known = {} if labels is None else _checked_labels(fit, data, labels)
    sections = (
        *_overview(fit),
        *_agreement(fit, data, known),
        *_categories(fit),
        *_topics(fit, data, known.get(TOPIC)),
        *_prevalence(fit),
        *_start(fit),
        *_training(fit),
    )
    page = _PAGE.format(title=escape(f"{type(fit).__name__} report"), body="\n".join(sections))
    write_atomically(path, page.encode())


def _checked_labels(fit: Fit, data: MultimodalData, labels: Any) -> dict[str, Array]:
    keys = [*fit.structure_.members, TOPIC]
    if not isinstance(labels, Mapping | pd.DataFrame):
        raise ValueError(f"labels must be a dict or a DataFrame, with keys from {keys}.")
    if TOPIC in labels and TOPIC in fit.structure_.members and fit.structure_.n_topics:
        raise ValueError(
            f"labels[{TOPIC!r}] could mean the topics or the concept of that name. Rename the "
            "concept, or leave those labels out."
        )
    checked = {}
    for key, values in labels.items():
        check_name("key of labels", key, keys)
        checked[key] = one_per_row(f"labels[{key!r}]", values, "X", len(data), data.index)
        refuse_missing(f"labels[{key!r}]", checked[key])
    # Even if X has no row labels, those of two Series must agree.
    shared_index({f"labels[{key!r}]": index_of(values) for key, values in labels.items()})
    return checked


def _overview(fit: Fit) -> Iterator[str]:
    structure = fit.structure_
    n_rows = next(iter(fit.category_sizes_.values())).sum()
    upper = f"{structure.n_topics} topics" if structure.n_topics else "no topics"
    yield f"<p>Fitted on {n_rows:,} rows, with {upper}.</p>"
    rows = [
        (concept, structure.n_categories[concept], name, structure.widths[name], fit.weights_[name])
        for concept, modalities in structure.members.items()
        for name in modalities
    ]
    columns = ["concept", "categories", "modality", "features", "weight"]
    yield _table(pd.DataFrame(rows, columns=columns))
    for concept, size in structure.n_categories.items():
        if children := ", ".join(structure.children[concept]):
            yield f"<p>{escape(f'{concept}, with {size} categories, is above {children}.')}</p>"


def _agreement(fit: Fit, data: MultimodalData, labels: Mapping[str, Any]) -> Iterator[str]:
    if labels:
        yield "<h2>Agreement with the labels</h2>"
    for name, truth in labels.items():
        found = fit.predict(data, name if name in fit.structure_.members else None)
        accuracy, information = matched_accuracy(truth, found), nmi(truth, found)
        yield f"<h3>{escape(name)}: accuracy {accuracy:.2f}, NMI {information:.2f}</h3>"
        if name in fit.label_counts_:
            share = (fit.predict_label(data, name).astype(object) == truth).mean()
            yield f"<p>The predicted label is right for {share:.0%} of these rows.</p>"
        yield _picture(partial(plots.plot_confusion, truth, found), f"Confusion matrix of {name}")


def _categories(fit: Fit) -> Iterator[str]:
    yield "<h2>Categories</h2><p>Each category's training rows and top features.</p>"
    summary = summarize(fit, _N_TOP)
    for concept, modalities in fit.structure_.members.items():
        children = map(child_heading, fit.structure_.children[concept])
        table = summary.xs(concept)["top_features"].unstack()[[*modalities, *children]]
        table.insert(0, "rows", fit.category_sizes_[concept], allow_duplicates=True)
        if concept in fit.label_counts_:
            labels = ["" if x is None else str(x) for x in category_labels(fit, concept)]
            table.insert(0, "label", labels, allow_duplicates=True)
        yield f"<h3>{escape(concept)}</h3>"
        yield _table(table.rename_axis(columns=None).reset_index(allow_duplicates=True))


def _topics(fit: Fit, data: MultimodalData, labels: Any) -> Iterator[str]:
    if len(data) >= MIN_TSNE_ROWS:
        level = "topic" if fit.structure_.n_topics else "category"
        colour = f"largest {level}" if labels is None else "label"
        yield f"<h2>Rows</h2><p>Near points have like {level} proportions. Colour: {colour}.</p>"
        yield _picture(partial(plots.plot_topic_space, fit, data, labels), "t-SNE of the rows")
    if fit.links_:
        yield "<h2>Links</h2><p>The categories that each one above them brings together.</p>"
    for concept in fit.links_:
        yield _picture(partial(plots.plot_links, fit, concept), f"Links to {concept}", (5.4, 3.8))


def _prevalence(fit: Any) -> Iterator[str]:
    if names := fit.schema_.covariates.prevalence:
        yield "<h2>Prevalence</h2><p>How a level, or one unit more, shifts the top logits.</p>"
    for name in names:
        effects = pd.DataFrame(fit.effects_[name].T.round(3), columns=fit.covariate_columns_[name])
        yield f"<h3>{escape(name)}</h3>"
        yield _table(effects.reset_index(names="number", allow_duplicates=True))


def _start(fit: Fit) -> Iterator[str]:
    def show(value: Any) -> str:
        if isinstance(value, list):
            return ", ".join("(none)" if label is None else str(label) for label in value)
        is_shares = isinstance(value, Mapping)
        return ", ".join(f"{k} {x:.0%}" for k, x in value.items()) if is_shares else str(value)

    if len(choices := fit.start_.reset_index()):
        yield "<h2>The start</h2><p>What the data decided before training, and why.</p>"
        yield _table(choices.assign(value=choices["value"].map(show)))


def _training(fit: Fit) -> Iterator[str]:
    yield "<h2>Training</h2>"
    for name in fit.structure_.widths:
        yield _picture(partial(plots.plot_training, fit, name), f"Training of {name}", (3.6, 2.4))
    if not growth_decisions(fit).empty:
        yield "<h2>Growth</h2>"
        yield _picture(partial(plots.plot_growth, fit), "Growth")


def _table(frame: pd.DataFrame) -> str:
    return frame.to_html(index=False, escape=True, border=0, float_format="{:.3g}".format)


def _picture(
    draw: Callable[..., Any], description: str, size: tuple[float, float] = (7.2, 4.8)
) -> str:
    """An SVG whose text is left for the browser to draw, in whatever script it is written."""
    import matplotlib
    from matplotlib.figure import Figure

    svg = io.BytesIO()
    settings: dict[Any, Any] = {"svg.fonttype": "none", "svg.hashsalt": "", "text.usetex": False}
    with matplotlib.rc_context(settings), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        figure = Figure(figsize=size, layout="constrained")
        draw(ax=figure.add_subplot())
        figure.savefig(svg, format="svg", metadata={"Date": None})
    source = f"data:image/svg+xml;base64,{base64.b64encode(svg.getvalue()).decode()}"
    return f'<img alt="{escape(description)}" src="{source}">'
