"""The report's sections, in order."""

import os
from collections.abc import Iterator, Mapping
from typing import Any

import pandas as pd

from pyro_mmlda.analysis import features, plots
from pyro_mmlda.analysis.agreement import agreements, known_classes
from pyro_mmlda.analysis.fit import TOPIC, Fit
from pyro_mmlda.analysis.plots.canvas import counted
from pyro_mmlda.analysis.plots.history import growth_decisions
from pyro_mmlda.analysis.plots.spaces import MIN_TSNE_ROWS
from pyro_mmlda.analysis.report.categories import captions, categories
from pyro_mmlda.analysis.report.markup import Html, element, page, picture, side_by_side, table
from pyro_mmlda.data.matrices import Array
from pyro_mmlda.data.multimodal import MultimodalData, as_multimodal
from pyro_mmlda.io.atomic import write_atomically
from pyro_mmlda.runtime.isolation import in_turn
from pyro_mmlda.version import __version__


@in_turn()
def write_report(
    fit: Fit,
    X: Any,
    path: str | os.PathLike[str],
    *,
    labels: Mapping[str, Any] | pd.DataFrame | None = None,
) -> None:
    """Describe a fitted topic model in one HTML file at `path`, which is replaced if it exists.

    `X` supplies the typical rows and the map. `labels` holds known classes of those rows, under a
    concept's name or "topic", with None or NaN where unknown. They add accuracies and confusion
    matrices, and those of the top level colour the map.

    >>> write_report(fit, X, "report.html", labels={"object": names})  # doctest: +SKIP
    """
    data = as_multimodal(X)
    known = {} if labels is None else known_classes(fit, data, labels)
    sections = (
        *_model(fit),
        *_agreement(fit, data, known),
        *categories(fit, data, known),
        *_rows(fit, data, known.get(TOPIC, known.get(fit.structure_.top))),
        *_links(fit),
        *_prevalence(fit),
        *_start(fit),
        *_training(fit),
    )
    write_atomically(path, page(f"{type(fit).__name__} report", sections).encode())


def _model(fit: Fit) -> Iterator[Html]:
    structure, seed = fit.structure_, fit.fitted_parameters_["random_state"]
    n_rows = counted(next(iter(fit.category_sizes_.values())).sum(), "row", "rows")
    seeding = f"with seed {seed}" if pd.api.types.is_integer(seed) else "without an integer seed"
    yield element("p", f"Fitted on {n_rows}, {seeding}. Written by pyro_mmlda {__version__}.")
    yield element("h2", "The model")
    families = [
        f"{concept}, with {size} categories, is above {', '.join(children)}."
        for concept, size in structure.n_categories.items()
        if (children := structure.children[concept])
    ]
    names = list(structure.widths)
    columns: dict[str, list[Any]] = {
        "modality": names,
        "concepts": [", ".join(structure.owners(name)) for name in names],
        "values": ["real" if features.is_real(fit, name) else "counts" for name in names],
        "features": list(structure.widths.values()),
        "weight": [fit.weights_[name] for name in names],
    }
    graph = picture(" ".join(["The model's graph.", *families]), plots.plot_graph, fit)
    yield side_by_side([graph, table(columns.items())])


def _agreement(fit: Fit, data: MultimodalData, known: Mapping[str, Array]) -> Iterator[Html]:
    if not known:
        return
    yield element("h2", "Agreement with the known classes")
    yield element("p", "Accuracy is after the best one-to-one match of categories to classes.")
    panels = []
    for name, own in agreements(fit, data, known).items():
        remark = f"Of {counted(len(own.truth), 'row', 'rows')} with a known class."
        if own.label_accuracy is not None:
            remark += f" The predicted label is right for {own.label_accuracy:.0%}."
        heading = element("h3", f"{name}: accuracy {own.accuracy:.2f}, NMI {own.nmi:.2f}")
        matrix = picture(f"Confusion matrix of {name}", plots.plot_confusion, own.truth, own.found)
        panels.append(element("div", heading, element("p", remark), matrix))
    yield side_by_side(panels)


def _rows(fit: Fit, data: MultimodalData, classes: Array | None) -> Iterator[Html]:
    if len(data) >= MIN_TSNE_ROWS:
        level = "topic" if fit.structure_.n_topics else "category"
        colour = f"largest {level}" if classes is None else "known class"
        yield element("h2", "Map of the rows")
        yield element(
            "p",
            f"Each point is a row, coloured by its {colour}. Rows with like {level} proportions "
            "lie together, and those that would hide each other have been moved apart.",
        )
        yield picture("t-SNE of the rows", plots.plot_topic_space, fit, data, classes)


def _links(fit: Fit) -> Iterator[Html]:
    if concepts := list(fit.links_):
        yield element("h2", "Links")
        yield element("p", "How likely each category is under each one of the level above.")
        yield side_by_side(picture(f"Links to {c}", plots.plot_links, fit, c) for c in concepts)


def _prevalence(fit: Any) -> Iterator[Html]:
    if not (covariates := fit.schema_.covariates.prevalence):
        return
    top, effects = fit.structure_.top, fit.effects_
    level = "topic" if fit.structure_.n_topics else "category"
    yield element("h2", "Prevalence")
    yield element(
        "p",
        f"How a covariate's level, or one unit more of it, shifts the logit of each {level}. "
        f"Above 0, the {level} is more common in such rows.",
    )
    columns: list[tuple[str, Any]] = [(level, captions(fit, top, 3))]
    for name in covariates:
        shifts = (features.rounded(x, abs(x).max()) for x in effects[name])
        columns += zip(fit.covariate_columns_[name], shifts, strict=True)
    yield table(columns)


def _start(fit: Fit) -> Iterator[Html]:
    def show(value: Any) -> str:
        if isinstance(value, list):
            return ", ".join("(none)" if label is None else str(label) for label in value)
        is_shares = isinstance(value, Mapping)
        return ", ".join(f"{k} {x:.0%}" for k, x in value.items()) if is_shares else str(value)

    if len(choices := fit.start_.reset_index()):
        yield element("h2", "The start")
        yield element("p", element("code", "start_"), " says what the data decided, and why.")
        yield table(choices.assign(value=choices["value"].map(show)).to_dict("list").items())


def _training(fit: Fit) -> Iterator[Html]:
    yield element("h2", "Training")
    names = fit.structure_.widths
    yield side_by_side(picture(f"Training of {x}", plots.plot_training, fit, x) for x in names)
    if not growth_decisions(fit).empty:
        yield element("h2", "Growth")
        yield picture("Growth", plots.plot_growth, fit)
