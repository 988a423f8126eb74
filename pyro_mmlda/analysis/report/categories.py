"""The part of the report that describes each level's categories."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from pyro_mmlda.analysis import features, plots
from pyro_mmlda.analysis.fit import Fit, as_fitted, levels
from pyro_mmlda.analysis.metrics import top_columns
from pyro_mmlda.analysis.report.markup import Html, element, entries, picture, side_by_side, table
from pyro_mmlda.analysis.summary import category_labels, category_names, child_heading
from pyro_mmlda.data.matrices import Array
from pyro_mmlda.data.multimodal import MultimodalData

_N_FEATURES, _N_TYPICAL, _N_CHILDREN = 8, 3, 3
_LEAST_LINK = 0.05
_WIDEST_HISTOGRAM = 1000
"""Beyond this many features a page cannot show a bar for each."""
_MAX_ROWS = 5000
"""Typical rows and positions come from a sample of this size, so that any data is quick."""


def categories(fit: Fit, data: MultimodalData, known: Mapping[str, Array]) -> Iterator[Html]:
    yield element("h2", "Categories")
    yield element(
        "p",
        "A category is shown by the features that set it apart from the others, each with its "
        "probability or its mean. Features without names are drawn as bars, which are dark where "
        "they stand out. A typical row is followed by its known class, if it has one.",
    )
    rows = np.sort(np.random.default_rng(0).permutation(len(data))[:_MAX_ROWS])
    sample = data[rows]
    names = np.asarray(rows if sample.index is None else sample.index)
    for level, concept in sorted(levels(fit), key=lambda pair: pair[1] is None):
        node = fit.structure_.node(concept)
        classes = known[level][rows] if level in known else np.full(len(rows), None)
        typical = [
            entries((names[n], "" if pd.isna(classes[n]) else f"({classes[n]})") for n in best)
            for best in _typical_rows(fit, sample, concept)
        ]
        yield element("h3", "Topics" if concept is None else concept)
        described = table([*_columns(fit, node), ("typical rows", typical)])
        yield side_by_side([described, *_pictures(fit, sample, node)])


def captions(fit: Fit, node: str, n_words: int) -> list[str]:
    """Each category's number, with its label or else with its most distinctive named features."""
    named = [m for m in fit.structure_.members.get(node, ()) if features.has_names(fit, m)]
    named = [modality for modality in named if not features.is_real(fit, modality)]
    if node in fit.label_counts_ or not named:
        return category_names(fit, node)
    words = features.distinctive_features(fit, named[0], node, n_top=n_words)["feature"]
    return [f"{number}: {', '.join(own)}" for number, own in words.groupby("category")]


def _columns(fit: Fit, node: str) -> Iterator[tuple[str, Sequence[Any]]]:
    structure = fit.structure_
    yield "category" if node in structure.members else "topic", range(structure.sizes[node])
    if node in fit.label_counts_:
        yield "label", ["" if x is None else str(x) for x in category_labels(fit, node)]
    if node in fit.category_sizes_:
        yield "rows", fit.category_sizes_[node].tolist()
    for modality in structure.members.get(node, ()):
        if features.is_position(fit, modality) or not _is_histogram(fit, modality):
            yield modality, _described(fit, modality, node)
    for child in structure.children[node]:
        links, names = fit.links_[child], captions(fit, child, 1)
        cells = []
        for row, (first, *others) in zip(links, top_columns(links, _N_CHILDREN), strict=True):
            strong = [first, *(n for n in others if row[n] >= _LEAST_LINK)]
            cells.append(entries((names[n], f"({row[n]:.0%})") for n in strong))
        yield child_heading(child), cells


def _described(fit: Fit, modality: str, concept: str) -> Sequence[str]:
    if features.is_position(fit, modality):
        return features.as_positions(features.components_of(fit, modality, concept))
    top = features.distinctive_features(fit, modality, concept, n_top=_N_FEATURES)
    top["value"] = features.written_values(top, features.is_real(fit, modality))
    return [entries(own[["feature", "value"]].to_numpy()) for _, own in top.groupby("category")]


def _pictures(fit: Fit, data: MultimodalData, node: str) -> Iterator[Html]:
    for name in fit.structure_.members.get(node, ()):
        if features.is_position(fit, name):
            yield picture(f"Positions in {name}", plots.plot_positions, fit, data, name, node)
        elif _is_histogram(fit, name):
            yield picture(f"Histograms of {name}", plots.plot_histograms, fit, name, node)


def _is_histogram(fit: Fit, modality: str) -> bool:
    width = fit.schema_.width(modality)
    return 1 < width <= _WIDEST_HISTOGRAM and not features.has_names(fit, modality)


def _typical_rows(fit: Fit, data: MultimodalData, concept: str | None) -> Iterator[Array]:
    """The most complete and least novel among the purer half of each category's rows.

    The very purest are often odd: short texts, or cells that lie beyond the rest of their type.
    """
    theta, structure = np.asarray(fit.transform(data, concept)), fit.structure_
    novelty = np.zeros(len(data)) if fit.familiar_ is None else fit.novelty(data, concept)
    node, n_seen = structure.node(concept), np.zeros(len(data), dtype=int)
    for modality, observed in as_fitted(fit, data).observed.items():
        if any(node in structure.lineage(owner) for owner in structure.owners(modality)):
            n_seen += observed
    largest = np.where(n_seen > 0, theta.argmax(1), -1)
    for category, shares in enumerate(theta.T):
        own = np.flatnonzero(largest == category)
        purer = own[np.argsort(-shares[own], kind="stable")[: max(_N_TYPICAL, len(own) // 2)]]
        yield purer[np.lexsort([novelty[purer], -n_seen[purer]])[:_N_TYPICAL]]
