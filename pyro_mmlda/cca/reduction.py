"""Cutting a wide view down to its leading principal components."""

from collections.abc import Iterator, Mapping

import numpy as np
import torch
from torch import Tensor, nn

from pyro_mmlda.data.batch import Values
from pyro_mmlda.data.matrices import (
    Array,
    Matrix,
    as_tensor,
    column_range,
    flat,
    row_blocks,
    take_rows,
)
from pyro_mmlda.data.multimodal import MultimodalData
from pyro_mmlda.data.sparse_rows import SparseRows
from pyro_mmlda.kernels.sparse import matmul, transposed_matmul
from pyro_mmlda.kernels.subspaces import leading_subspace, orthonormal

_ROWS_PER_COMPONENT = 4
"""With fewer, unrelated views would correlate almost perfectly on the training rows."""
_MAX_ENTRIES = 1 << 24
_POWER_STEPS = 3


def reduced_width(width: int, n_rows: int, n_components: int, max_width: int) -> int | None:
    """How many principal components a view keeps, or None if it is used as it is."""
    if width <= max(n_components, min(max_width, n_rows - 2)):
        return None
    return max(n_components, min(max_width, n_rows // _ROWS_PER_COMPONENT, _MAX_ENTRIES // width))


class Reduction(nn.Module):
    """Randomised PCA by products with the rows alone, so sparse rows stay sparse.

    Columns are divided by their ranges. That removes their units as a standard deviation would,
    but does not inflate the rare words of a vocabulary.
    """

    mean: Tensor
    gain: Tensor
    basis: Tensor

    def __init__(self, width: int, rank: int) -> None:
        super().__init__()
        for name, shape in {"mean": (width,), "gain": (width,), "basis": (width, rank)}.items():
            self.register_buffer(name, torch.zeros(shape, dtype=torch.float64))

    def fit(self, matrix: Matrix) -> None:
        span = np.ptp(column_range(matrix), axis=0)
        self.gain = torch.from_numpy(span).reciprocal().nan_to_num(0, 0)
        totals = np.sum([block.sum(axis=0) for _, block in _blocks(matrix)], axis=0)
        self.mean = torch.from_numpy(totals / matrix.shape[0])

        def times_gram(basis: Tensor) -> Tensor:
            return self._times(matrix, self._transposed_times(matrix, basis))

        # Any basis near the leading components will do, so single precision is enough to find it.
        noise = torch.randn(matrix.shape[0], self.basis.shape[1])
        sketch = leading_subspace(times_gram, noise, _POWER_STEPS)
        self.basis = orthonormal(self._transposed_times(matrix, sketch).double())

    def forward(self, matrix: Matrix) -> Array:
        return self._times(matrix, self.basis.cpu()).numpy()

    def in_single_precision(self) -> "Reduction":
        """A copy on the CPU, whose products with sparse rows are many times quicker."""
        rough = Reduction(0, 0)
        rough.mean, rough.gain, rough.basis = (
            self.mean.cpu(),
            self.gain.cpu(),
            self.basis.cpu().float(),
        )
        return rough

    def _times(self, matrix: Matrix, right: Tensor) -> Tensor:
        blocks = self._scaled(matrix, right.dtype)
        return torch.cat([matmul(block, right).sub_(offset @ right) for _, block, offset in blocks])

    def _transposed_times(self, matrix: Matrix, right: Tensor) -> Tensor:
        product = right.new_zeros(self.basis.shape)
        for rows, block, offset in self._scaled(matrix, right.dtype):
            product += transposed_matmul(block, right[rows])
            product.addr_(offset, right[rows].sum(0), alpha=-1)
        return product

    def _scaled(self, matrix: Matrix, dtype: torch.dtype) -> Iterator[tuple[slice, Values, Tensor]]:
        """Blocks of scaled rows, each with the row that is still to be subtracted from them."""
        mean, gain = self.mean.cpu(), self.gain.cpu()
        for rows, block in _blocks(matrix):
            if isinstance(block, np.ndarray):
                scaled = (as_tensor(block, torch.float64) - mean) * gain
                yield rows, scaled.to(dtype), torch.zeros_like(mean, dtype=dtype)
            else:
                x = SparseRows.of(block, torch.float64)
                # A full column may lie far from 0, so it is centred before precision is lost.
                shift = mean * (x.columns.bincount(minlength=x.width) == x.shape[0])
                values = (x.values - shift[x.columns]) * gain[x.columns]
                yield rows, x.with_values(values.to(dtype)), ((mean - shift) * gain).to(dtype)


def reduce_views(data: MultimodalData, reductions: Mapping[str, Reduction]) -> MultimodalData:
    reduced = data.select(data.matrices)
    for name in reductions.keys() & data.matrices.keys():
        reduced.matrices[name] = reductions[name](data.matrices[name])
    return reduced


def _blocks(matrix: Matrix) -> Iterator[tuple[slice, Matrix]]:
    for rows in row_blocks(matrix, slice(0, matrix.shape[0]), _MAX_ENTRIES):
        yield rows, flat(take_rows(matrix, rows).astype(float, copy=False))
