"""A batch of sparse rows as plain tensors."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

T = TypeVar("T")

NARROW = 96
"""Up to this many features, dense arithmetic is quicker than following the non-zeros."""


@dataclass(frozen=True)
class SparseRows:
    """Compressed rows, with the same non-zeros indexed by column too.

    The second index makes a product with the transpose as cheap as a direct one, and free of
    the atomic additions whose order would vary from run to run.
    """

    values: Tensor
    row_offsets: Tensor
    columns: Tensor
    column_offsets: Tensor
    rows_by_column: Tensor
    order_by_column: Tensor
    """Where each non-zero, counted column by column, lies in `values`."""
    kept: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def from_scipy(cls, matrix: sparse.csr_array, dtype: torch.dtype) -> "SparseRows":
        positions = np.arange(matrix.nnz, dtype=np.int32)
        flipped = sparse.csr_array((positions, matrix.indices, matrix.indptr), matrix.shape).tocsc()
        indexes = matrix.indptr, matrix.indices, flipped.indptr, flipped.indices, flipped.data
        tensors: list[Any] = [
            torch.from_numpy(index.astype(np.int32, copy=False)) for index in indexes
        ]
        return cls(torch.from_numpy(matrix.data).to(dtype), *tensors)

    @classmethod
    def from_dense(cls, matrix: Tensor) -> "SparseRows":
        return cls.from_scipy(sparse.csr_array(matrix.numpy()), matrix.dtype)

    @property
    def shape(self) -> torch.Size:
        return torch.Size((self.row_offsets.shape[0] - 1, self.column_offsets.shape[0] - 1))

    def with_values(self, values: Tensor) -> "SparseRows":
        return replace(self, values=values, kept={})

    def keep(self, name: str, compute: Callable[["SparseRows"], T]) -> T:
        """Compute a function of these rows only once, since a batch returns in every epoch."""
        if name not in self.kept:
            self.kept[name] = compute(self)
        return self.kept[name]

    def quickest(self) -> "SparseRows | Tensor":
        """The form in which products with these rows are quickest."""
        return self.keep("dense", SparseRows.to_dense) if self.shape[1] <= NARROW else self

    def entry_rows(self) -> Tensor:
        """The row of each of `values`."""
        return torch.repeat_interleave(self.row_offsets.diff(), output_size=len(self.values))

    def to_dense(self) -> Tensor:
        dense = self.values.new_zeros(self.shape)
        return dense.index_put_((self.entry_rows(), self.columns), self.values)
