"""Matrix products within each sparse row.

Rows are cut into pieces of one length, so that a single batched product serves them all.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from pyro_mmlda.data.batch import Values
from pyro_mmlda.data.sparse_rows import SparseRows
from pyro_mmlda.kernels.sparse import SMALLEST_PROBABILITY

_LEAST_LENGTH = 16
_CACHED_NUMBERS = 1 << 18
_TABLE_ENTRIES = 1 << 20


class _Pieces(NamedTuple):
    rows: Tensor
    columns: Tensor
    values: Tensor
    """(pieces, length), with zeros after a row's end."""

    @classmethod
    def of(cls, x: SparseRows, length: int) -> "_Pieces":
        rows = x.entry_rows()
        n_pieces = (x.row_offsets.diff() + length - 1) // length
        shifts = (n_pieces.cumsum(0) - n_pieces) * length - x.row_offsets[:-1]
        places = torch.arange(len(rows), device=rows.device) + shifts[rows]
        owners = torch.repeat_interleave(n_pieces)
        columns, values = (y.new_zeros(len(owners) * length) for y in (x.columns, x.values))
        columns[places], values[places] = x.columns, x.values
        return cls(owners, columns.view(-1, length), values.view(-1, length))

    def blocks(self, numbers_each: int) -> list["_Pieces"]:
        """Few enough pieces at a time to stay in a CPU's cache."""
        size = max(1, _CACHED_NUMBERS // numbers_each if self.rows.is_cpu else len(self.rows))
        return list(map(_Pieces, *(part.split(size) for part in self)))

    def vectors(self, by_feature: Tensor) -> Tensor:
        """(pieces, length, size)."""
        return by_feature.index_select(0, self.columns.flatten()).unflatten(0, self.columns.shape)


def grams(x: Values, by_feature: Tensor) -> Tensor:
    """(rows, size, size): `by_feature.T @ diag(row) @ by_feature`."""
    n_rows, size = x.shape[0], by_feature.shape[1]
    found = by_feature.new_zeros(n_rows, size, size)
    if isinstance(x, Tensor):
        width = max(1, _TABLE_ENTRIES // size**2)
        for part, vectors in zip(x.split(width, 1), by_feature.split(width), strict=True):
            found.flatten(1).addmm_(part, (vectors[:, :, None] * vectors[:, None]).flatten(1))
        return found
    length = max(2 * _LEAST_LENGTH, size)
    for block in _Pieces.of(x, length).blocks(length * size):
        vectors = block.vectors(by_feature)
        found.index_add_(0, block.rows, vectors.mT @ (vectors * block.values[..., None]))
    return found


def mixture_log_kernels(x: SparseRows, proportions: Tensor, by_feature: Tensor) -> Tensor:
    """`mixture_log_kernel` for (draws, rows, size) proportions, and as differentiable."""
    by_row = proportions.permute(1, 2, 0).contiguous()
    pieces = x.keep("pieces", lambda x: _Pieces.of(x, _LEAST_LENGTH))
    # Each block's gradient would be as large as the whole's.
    is_traced = torch.is_grad_enabled() and (by_row.requires_grad or by_feature.requires_grad)
    sums = []
    for block in [pieces] if is_traced else pieces.blocks(_LEAST_LENGTH * len(proportions)):
        probabilities = block.vectors(by_feature) @ by_row.index_select(0, block.rows)
        logs = probabilities.add_(SMALLEST_PROBABILITY).log()
        sums.append((block.values[:, None] @ logs)[:, 0])
    return (
        by_row.new_zeros(len(by_row), len(proportions)).index_add(0, pieces.rows, torch.cat(sums)).T
    )
