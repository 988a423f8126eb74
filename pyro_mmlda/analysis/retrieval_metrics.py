"""Measures of a shared space, and of what is retrieved from it."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import torch

from pyro_mmlda.analysis.variates import as_variates
from pyro_mmlda.cca.correlation import mean_correlations
from pyro_mmlda.data.checks import positive_integer
from pyro_mmlda.data.labels import index_of, one_per_row, refuse_missing
from pyro_mmlda.data.matrices import Array, dense


def component_correlations(
    variates: Mapping[str, Any], observed: Mapping[str, Any] | None = None
) -> Array:
    """Each component's Pearson correlation, averaged over pairs of (rows, components) views.

    A row is missing if it is all NaN or masked by `observed`. A pair counts on the rows that have
    both views, if there are at least 3. A constant component has correlation 0.

    >>> component_correlations({"a": [[1], [2], [3]], "b": [[2], [6], [4]]}).round(2).tolist()
    [0.5]
    """
    data = as_variates(variates, observed)
    views = [torch.from_numpy(dense(view).astype(float)) for view in data.matrices.values()]
    mask = torch.from_numpy(np.stack(list(data.observed.values()), 1))
    return mean_correlations(views, mask).numpy()


def mean_average_precision(ids: Any, query_labels: Any, gallery_labels: Any) -> float:
    """The mAP of (queries, k) ranked `ids`, where rows of the query's class are relevant.

    Search with `k` as large as the gallery for the usual figure. With a smaller one, precision
    is averaged over the most relevant rows that `k` results could hold. A query whose class is
    not in the gallery scores 0. `gallery_labels` is read by position, as `ids` are positions.

    >>> mean_average_precision([[2, 0, 1]], ["cat"], ["cat", "dog", "dog"])
    0.5
    """
    ranked, gallery = _positions("ids", ids, ["queries", "k"]), np.asarray(gallery_labels)
    wanted = one_per_row("query_labels", query_labels, "ids", len(ranked), index_of(ids))
    if gallery.ndim != 1 or ranked.max() >= len(gallery):
        raise ValueError(f"ids reach row {ranked.max()}, but gallery_labels is {gallery.shape}.")
    refuse_missing("query_labels", wanted)
    refuse_missing("gallery_labels", gallery)
    hits = gallery[ranked] == wanted[:, None]
    precisions = hits.cumsum(1) / np.arange(1, hits.shape[1] + 1)
    sizes = Counter(gallery.tolist())
    n_relevant = np.clip([sizes[label] for label in wanted.tolist()], 1, hits.shape[1])
    return float(((precisions * hits).sum(1) / n_relevant).mean())


def recall_at_k(ids: Any, k: int, partners: Any = None) -> float:
    """The share of queries whose partner is among their first `k` `ids`.

    `partners` holds each query's gallery row. By default that of query i is row i.

    >>> recall_at_k([[0, 1], [0, 1]], 1)
    0.5
    """
    ranked = _positions("ids", ids, ["queries", "k"])
    partners = np.arange(len(ranked)) if partners is None else partners
    partners = one_per_row("partners", partners, "ids", len(ranked), index_of(ids))
    partners = _positions("partners", partners, ["queries"])
    if positive_integer("k", k) > ranked.shape[1]:
        raise ValueError(f"k={k} exceeds the {ranked.shape[1]} results that each query has.")
    return float((ranked[:, :k] == partners[:, None]).any(1).mean())


def _positions(name: str, values: Any, dimensions: list[str]) -> Array:
    array = np.asarray(values)
    is_whole = pd.api.types.infer_dtype(array.ravel(), skipna=False) == "integer"
    if array.ndim != len(dimensions) or not array.size or not is_whole or array.min() < 0:
        raise ValueError(
            f"{name} must be ({', '.join(dimensions)}) positions in the gallery, as integers "
            f"from 0, not {array.dtype} of shape {array.shape}."
        )
    return array.astype(np.int64, copy=False)
