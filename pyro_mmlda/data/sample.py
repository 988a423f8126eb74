"""A bounded sample of the rows, from which a fit of any size can start."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from scipy import sparse

from pyro_mmlda.data import processes
from pyro_mmlda.data.matrices import Array, Matrix
from pyro_mmlda.data.multimodal import MultimodalData

_COMPARED_ROWS = 10


@dataclass(frozen=True)
class SampleSize:
    """As many rows as hold `entries` numbers, within limits."""

    least: int
    most: int
    entries: int

    def for_data(self, n_rows: int, n_entries: int) -> int:
        return min(self.most, max(self.least, self.entries * n_rows // max(n_entries, 1)))


def draw_rows(
    masks: Iterable[Array], size: int, per_mask: int, generator: torch.Generator | None = None
) -> Array:
    """Sorted, random positions, with further ones where a mask would have under `per_mask`."""
    stacked = np.stack(list(masks))
    order = torch.randperm(stacked.shape[1], generator=generator).numpy()
    of_each = [order[mask[order]][:per_mask] for mask in stacked]
    return np.unique(np.concatenate([order[:size], *of_each]))


def draw_from_each(codes: Array, size: int, generator: torch.Generator) -> Array:
    """Sorted, random positions of every code but the negative ones, each in turn up to `size`."""
    order = np.flatnonzero(codes >= 0)
    order = order[torch.randperm(len(order), generator=generator).numpy()]
    turns = pd.Series(order).groupby(codes[order]).cumcount().to_numpy()
    return np.sort(order[turns.argsort(kind="stable")[: max(size, (turns == 0).sum())]])


def collect(data: MultimodalData, rows: Array) -> MultimodalData:
    """The rows at sorted, distinct positions. Each process reads those that are its own."""
    if len(rows) == len(data) and not processes.are_together():
        return data
    parts = processes.read_rows(
        len(data), lambda run: data[rows[(run.start <= rows) & (rows < run.stop)]].matrices
    )
    sample = data.select(data.matrices)
    sample.matrices = {name: _stack([part[name] for part in parts]) for name in data.matrices}
    sample.observed = {name: mask[rows] for name, mask in data.observed.items()}
    sample.tables = {name: table.iloc[rows] for name, table in data.tables.items()}
    sample.index = None
    return sample


def fingerprint(data: MultimodalData) -> str:
    """Of the number of rows and a few of them, which is enough to tell data sets apart."""
    rows = np.arange(0, len(data), max(1, len(data) // _COMPARED_ROWS))
    return f"{len(data)} {len(data) and data[rows].digest()}"


def check_same_everywhere(data: MultimodalData) -> None:
    """Given a part of the rows each, the processes would drop most of the data."""
    if processes.are_together():
        processes.require_same(fingerprint(data))


def _stack(parts: list[Matrix]) -> Matrix:
    return sparse.vstack(parts, "csr") if sparse.issparse(parts[0]) else np.concatenate(parts)
