"""Measures of a shared space, and of what is retrieved from it."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from pyro_mmlda.cca.correlation import mean_correlations
from pyro_mmlda.data.matrices import Array
from pyro_mmlda.data.structure import positive_integer


def component_correlations(
    variates: Mapping[str, Any], observed: Mapping[str, Any] | None = None
) -> Array:
    """Each component's Pearson correlation, averaged over pairs of (rows, components) views.

    With `observed` masks, a pair counts on the rows that have both, if there are at least 3.
    A constant component has correlation 0.

    >>> component_correlations({"a": [[1], [2], [3]], "b": [[2], [6], [4]]}).round(2).tolist()
    [0.5]
    """
    views = {name: np.asarray(view).astype(float) for name, view in variates.items()}
    shapes = {name: view.shape for name, view in views.items()}
    if len(set(shapes.values())) != 1 or any(len(shape) != 2 for shape in shapes.values()):
        raise ValueError(f"The views must all be (rows, components) of one shape, not {shapes}.")
    masks = [(observed or {}).get(name, np.ones(len(view))) for name, view in views.items()]
    mask = torch.from_numpy(np.stack(masks, 1).astype(bool))
    return mean_correlations([torch.from_numpy(view) for view in views.values()], mask).numpy()


def mean_average_precision(ids: Any, query_labels: Any, gallery_labels: Any) -> float:
    """The mAP of (queries, k) ranked `ids`, where rows of the query's class are relevant.

    Search with `k` as large as the gallery for the usual figure. With a smaller one, precision
    is averaged over the most relevant rows that `k` results could hold. A query whose class is
    not in the gallery scores 0.

    >>> mean_average_precision([[2, 0, 1]], ["cat"], ["cat", "dog", "dog"])
    0.5
    """
    wanted, gallery = np.asarray(query_labels), np.asarray(gallery_labels)
    ranked = _check_ids(ids, wanted)
    if gallery.ndim != 1 or ranked.max() >= len(gallery):
        raise ValueError(f"ids reach row {ranked.max()}, but gallery_labels is {gallery.shape}.")
    hits = gallery[ranked] == wanted[:, None]
    precisions = hits.cumsum(1) / np.arange(1, hits.shape[1] + 1)
    sizes = dict(zip(*np.unique(gallery, return_counts=True), strict=True))
    n_relevant = np.clip([sizes.get(label, 0) for label in wanted], 1, hits.shape[1])
    return float(((precisions * hits).sum(1) / n_relevant).mean())


def recall_at_k(ids: Any, k: int, partners: Any = None) -> float:
    """The share of queries whose partner is among their first `k` `ids`.

    `partners` holds each query's gallery row. By default that of query i is row i.

    >>> recall_at_k([[0, 1], [0, 1]], 1)
    0.5
    """
    partners = np.arange(len(ids)) if partners is None else np.asarray(partners)
    ranked = _check_ids(ids, partners)
    if positive_integer("k", k) > ranked.shape[1]:
        raise ValueError(f"k={k} exceeds the {ranked.shape[1]} results that each query has.")
    return float((ranked[:, :k] == partners[:, None]).any(1).mean())


def _check_ids(ids: Any, per_query: Array) -> Array:
    ranked = np.asarray(ids)
    if ranked.ndim != 2 or not ranked.size or ranked.dtype.kind not in "iu" or ranked.min() < 0:
        raise ValueError(
            f"ids must be (queries, k) row positions, not {ranked.dtype} of shape {ranked.shape}."
        )
    if per_query.shape != ranked.shape[:1]:
        raise ValueError(
            f"There are {len(ranked)} queries, but answers of shape {per_query.shape}."
        )
    return ranked
