"""Memory of a fixed size and place, through which batches take turns in a captured step."""

from collections.abc import Hashable, Iterable
from dataclasses import replace

import torch

from pyro_mmlda.data.batch import Batch
from pyro_mmlda.data.sparse_rows import ColumnIndex, SparseRows

_HEADROOM = 1.1


class Buffers:
    """One batch for each shape that is met. Sparse rows are padded with entries of zero."""

    def __init__(self, known: Iterable[Batch]) -> None:
        self._capacities: dict[str, int] = {}
        self._batches: dict[Hashable, Batch] = {}
        for batch in known:
            self._make_room(batch, headroom=1)

    def shape_for(self, batch: Batch) -> Hashable:
        """Batches with the same one share their buffers."""
        self._make_room(batch, _HEADROOM)
        return len(batch), batch.holes, *self._capacities.values()

    def filled_with(self, batch: Batch) -> Batch:
        """A batch that scores as this one does, and whose tensors a later call overwrites."""
        if (shape := self.shape_for(batch)) not in self._batches:
            roomy = {name: _blank(x, self._capacities[name]) for name, x in _sparse(batch).items()}
            own = batch.mapped(torch.clone)
            self._batches[shape] = replace(own, values=own.values | roomy)
        buffers = self._batches[shape]
        targets = buffers.tensors()
        for target, source in zip(targets, batch.tensors(), strict=True):
            target[: len(source)].copy_(source)
        for name, x in _sparse(batch).items():
            _pad(_sparse(buffers)[name], len(x.values))
        return buffers

    def _make_room(self, batch: Batch, headroom: float) -> None:
        for name, x in _sparse(batch).items():
            if len(x.values) >= self._capacities.get(name, 0):
                self._capacities[name] = int(headroom * len(x.values)) + 1


def _sparse(batch: Batch) -> dict[str, SparseRows]:
    return {name: x for name, x in batch.values.items() if isinstance(x, SparseRows)}


def _blank(like: SparseRows, capacity: int) -> SparseRows:
    offsets, rows, positions = like.by_column()
    index = ColumnIndex(
        torch.zeros_like(offsets), rows.new_zeros(capacity), positions.new_zeros(capacity)
    )
    return SparseRows(
        like.values.new_zeros(capacity),
        torch.zeros_like(like.row_offsets),
        like.columns.new_zeros(capacity),
        like.width,
        {"columns": index},
    )


def _pad(x: SparseRows, n_used: int) -> None:
    """Make the unused entries zeros in the last row and the last column."""
    index, capacity = x.by_column(), len(x.values)
    x.values[n_used:].zero_()
    x.columns[n_used:].fill_(x.width - 1)
    index.positions[n_used:].fill_(capacity - 1)
    x.row_offsets[-1:].fill_(capacity)
    index.offsets[-1:].fill_(capacity)
