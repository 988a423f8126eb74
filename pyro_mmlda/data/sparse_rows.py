"""A batch of sparse rows as plain tensors."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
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
_BY_ROW = frozenset({"dense", "log_coefficient"})
"""Of all that is kept, these also hold for a choice of the rows."""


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
    indexes: dict[str, Any] = field(default_factory=dict)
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
        chosen.kept.update({name: self.kept[name][rows] for name in _BY_ROW & self.kept.keys()})
        return chosen

    def tensors(self) -> list[Tensor]:
        return [self.values, self.row_offsets, self.columns, *self.by_column()]

    def mapped(self, change: Callable[[Tensor], Tensor]) -> "SparseRows":
        """With copies of its tensors, as on another device."""
        values, offsets, columns = map(change, (self.values, self.row_offsets, self.columns))
        return SparseRows(values, offsets, columns, self.width)

    def to(self, device: torch.device) -> "SparseRows":
        return self if device == self.values.device else self.mapped(lambda x: x.to(device))

    def afresh(self) -> "SparseRows":
        """The same `tensors`, without anything that has been computed from them."""
        return replace(self, indexes={"columns": self.by_column()}, kept={})

    def keep(self, name: str, compute: Callable[["SparseRows"], T]) -> T:
        """Compute a function of these rows only once, since a batch returns in every epoch."""
        if name not in self.kept:
            self.kept[name] = compute(self)
        return self.kept[name]

    def by_column(self) -> ColumnIndex:
        if "columns" not in self.indexes:
            self.indexes["columns"] = self._counted() if self.values.is_cpu else self._sorted()
        return self.indexes["columns"]

    def _counted(self) -> ColumnIndex:
        positions = torch.arange(len(self.values), dtype=torch.int32, device="cpu")
        flipped = self.with_values(positions).to_scipy().tocsc()
        arrays = flipped.indptr, flipped.indices, flipped.data
        return ColumnIndex(*(torch.from_numpy(array).int() for array in arrays))

    def _sorted(self) -> ColumnIndex:
        """The same index by a sort, which is slow on a CPU but keeps a GPU from waiting for one."""
        columns, positions = self.columns.sort(stable=True)
        every = torch.arange(self.width + 1, dtype=columns.dtype, device=columns.device)
        offsets = torch.searchsorted(columns, every, out_int32=True)
        return ColumnIndex(offsets, self.entry_rows()[positions], positions.int())

    def quickest(self, many_draws: bool = False) -> "SparseRows | Tensor":
        """The form in which products with these rows are quickest."""
        is_full = (
            len(self.values)
            > (_FULL_SHARE_OF_DRAWS if many_draws else _FULL_SHARE) * self.shape.numel()
        )
        return self.keep("dense", SparseRows.to_dense) if self.width <= NARROW or is_full else self

    def entry_rows(self) -> Tensor:
        """The row of each of `values`."""
        if "rows" not in self.indexes:
            lengths = self.row_offsets.diff()
            self.indexes["rows"] = torch.repeat_interleave(lengths, output_size=len(self.values))
        return self.indexes["rows"]

    def to_dense(self) -> Tensor:
        places = self.entry_rows().long() * self.width + self.columns
        # Added and not set, since padding may repeat a place.
        dense = self.values.new_zeros(self.shape.numel()).index_add_(0, places, self.values)
        return dense.view(self.shape)

    def to_scipy(self) -> sparse.csr_array:
        arrays = self.values.numpy(), self.columns.numpy(), self.row_offsets.numpy()
        return sparse.csr_array(arrays, tuple(self.shape))
