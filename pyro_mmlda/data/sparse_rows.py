"""A batch of sparse rows as plain tensors."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from scipy import sparse
from torch import Tensor
from torch.nn.functional import pad

from pyro_mmlda.data.matrices import Matrix, as_tensor

T = TypeVar("T")

NARROW = 96
"""Up to this many features, dense arithmetic is quicker than following the non-zeros."""
_FULL_SHARE, _FULL_SHARE_OF_DRAWS = 0.2, 0.6
"""So it is above these shares of non-zeros, where the dense form is no larger either."""


class ColumnIndex(NamedTuple):
    """The non-zeros, counted column by column.

    It makes a product with the transpose as cheap as a direct one, and free of the atomic
    additions whose order would vary from run to run.
    """

    offsets: Tensor
    rows: Tensor
    positions: Tensor
    """Where each lies in the values."""


@dataclass(frozen=True)
class SparseRows:
    """Compressed rows."""

    values: Tensor
    row_offsets: Tensor
    columns: Tensor
    width: int
    indexes: dict[str, ColumnIndex] = field(default_factory=dict)
    """Filled when first needed, and shared by all rows that have the same non-zeros."""
    kept: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, matrix: Matrix, dtype: torch.dtype = torch.float32) -> "SparseRows":
        n_rows, width = matrix.shape
        if isinstance(matrix, np.ndarray):
            # SciPy's own conversion takes several times as long.
            places = np.flatnonzero(matrix != 0)
            values, columns = matrix.take(places), places % width
            offsets = places.searchsorted(np.arange(n_rows + 1) * width)
        else:
            values, columns, offsets = matrix.data, matrix.indices, matrix.indptr
        index = as_tensor(offsets, torch.int32), as_tensor(columns, torch.int32)
        return cls(as_tensor(values, dtype), *index, width)

    @property
    def shape(self) -> torch.Size:
        return torch.Size((self.row_offsets.shape[0] - 1, self.width))

    def with_values(self, values: Tensor) -> "SparseRows":
        return SparseRows(values, self.row_offsets, self.columns, self.width, self.indexes)

    def __getitem__(self, rows: Tensor) -> "SparseRows":
        lengths = self.row_offsets.diff()[rows]
        offsets = pad(lengths.cumsum(0, dtype=lengths.dtype), (1, 0))
        shifts = (self.row_offsets[rows] - offsets[:-1]).repeat_interleave(lengths)
        places = shifts + torch.arange(len(shifts), device=rows.device)
        chosen = SparseRows(self.values[places], offsets, self.columns[places], self.width)
        chosen.kept.update(
            {name: x[rows] for name, x in self.kept.items() if isinstance(x, Tensor)}
        )
        return chosen

    def moved(self, move: Callable[[Tensor], Tensor]) -> "SparseRows":
        """These rows on another device, with the column index that only the CPU can make."""
        values, offsets, columns = map(move, (self.values, self.row_offsets, self.columns))
        index = ColumnIndex(*map(move, self.by_column()))
        return SparseRows(values, offsets, columns, self.width, {"columns": index})

    def keep(self, name: str, compute: Callable[["SparseRows"], T]) -> T:
        """Compute a function of these rows only once, since a batch returns in every epoch."""
        if name not in self.kept:
            self.kept[name] = compute(self)
        return self.kept[name]

    def by_column(self) -> ColumnIndex:
        """The first call must be on the CPU."""
        if not self.indexes:
            positions = torch.arange(len(self.values), dtype=torch.int32, device="cpu")
            flipped = self.with_values(positions).to_scipy().tocsc()
            arrays = flipped.indptr, flipped.indices, flipped.data
            self.indexes["columns"] = ColumnIndex(*(torch.from_numpy(a).int() for a in arrays))
        return self.indexes["columns"]

    def quickest(self, many_draws: bool = False) -> "SparseRows | Tensor":
        """The form in which products with these rows are quickest."""
        is_full = (
            len(self.values)
            > (_FULL_SHARE_OF_DRAWS if many_draws else _FULL_SHARE) * self.shape.numel()
        )
        return self.keep("dense", SparseRows.to_dense) if self.width <= NARROW or is_full else self

    def entry_rows(self) -> Tensor:
        """The row of each of `values`."""
        return torch.repeat_interleave(self.row_offsets.diff(), output_size=len(self.values))

    def to_dense(self) -> Tensor:
        dense = self.values.new_zeros(self.shape)
        return dense.index_put_((self.entry_rows(), self.columns), self.values)

    def to_scipy(self) -> sparse.csr_array:
        arrays = self.values.numpy(), self.columns.numpy(), self.row_offsets.numpy()
        return sparse.csr_array(arrays, tuple(self.shape))
