"""Nearest neighbours by cosine similarity, in bounded memory."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from pyro_mmlda.data.checks import positive_integer
from pyro_mmlda.data.matrices import Array
from pyro_mmlda.runtime.isolation import without_autocast

_QUERY_BLOCK = 256
_GALLERY_BLOCK = 16_384


class Matches(NamedTuple):
    """Two (queries, k) arrays, best first."""

    ids: Array
    """Row positions in the gallery."""
    scores: Array
    """Cosine similarities."""


class Index:
    """A gallery to search. `embed` gives some rows' vectors, and a mask of those that have one."""

    def __init__(self, embed: Callable[[Any], tuple[Array, Array]], gallery: Any) -> None:
        vectors, present = embed(gallery)
        if not present.any():
            raise ValueError(f"None of the gallery's {len(present)} rows has an observed view.")
        self._embed, self._ids = embed, np.flatnonzero(present)
        self._vectors = _directions(vectors[present])

    def __len__(self) -> int:
        """The number of gallery rows that can be returned."""
        return len(self._ids)

    def search(self, query: Any, k: int = 10) -> Matches:
        """The `k` gallery rows nearest to each query row, or all if there are fewer."""
        k = min(positive_integer("k", k), len(self))
        vectors, present = self._embed(query)
        if not present.all():
            raise ValueError(
                f"Row {present.argmin()} of the query has no observed view. Give it one or drop it."
            )
        blocks = _directions(vectors).split(_QUERY_BLOCK)
        with without_autocast():  # Half precision would change the ranking.
            found = [self._nearest(block, k) for block in blocks]
        scores, positions = (torch.cat(parts).numpy() for parts in zip(*found, strict=True))
        return Matches(self._ids[positions], scores.clip(-1, 1))

    def _nearest(self, queries: Tensor, k: int) -> tuple[Tensor, Tensor]:
        scores = queries.new_empty(len(queries), 0)
        positions = scores.long()
        for first in range(0, len(self), _GALLERY_BLOCK):
            block = self._vectors[first : first + _GALLERY_BLOCK]
            best = (queries @ block.T).topk(min(k, len(block)), sorted=False)
            scores, kept = torch.cat([scores, best.values], 1).topk(min(k, first + len(block)))
            positions = torch.cat([positions, best.indices + first], 1).gather(1, kept)
        return scores, positions


def _directions(vectors: Array) -> Tensor:
    return normalize(torch.from_numpy(vectors)).float()
