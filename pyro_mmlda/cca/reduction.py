"""Cutting a wide view down to its leading principal components."""

from collections.abc import Iterator

import numpy as np
import torch
from scipy import sparse
from torch import Tensor, nn

from pyro_mmlda.data.batch import even_slices
from pyro_mmlda.data.matrices import Array, Matrix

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
        span = _per_column(matrix.max(axis=0)) - _per_column(matrix.min(axis=0))
        self.gain = torch.from_numpy(span).reciprocal().nan_to_num(0, 0)
        totals = np.sum([block.sum(axis=0) for _, block in _blocks(matrix)], axis=0)
        self.mean = torch.from_numpy(totals / matrix.shape[0])
        sketch = torch.randn(matrix.shape[0], self.basis.shape[1], dtype=torch.float64).numpy()
        for _ in range(_POWER_STEPS):
            sketch = np.linalg.qr(self._times(matrix, self._transposed_times(matrix, sketch))).Q
        loadings = self._transposed_times(matrix, sketch)
        squares, rotation = np.linalg.eigh(loadings.T @ loadings)
        squares[squares <= 1e-12 * squares[-1]] = np.inf  # Beyond the view's rank.
        self.basis = torch.from_numpy(loadings @ (rotation / np.sqrt(squares)))

    def forward(self, matrix: Matrix) -> Array:
        return self._times(matrix, self.basis.cpu().numpy())

    def _times(self, matrix: Matrix, right: Array) -> Array:
        return np.concatenate(
            [block @ right - offset @ right for _, block, offset in self._scaled(matrix)]
        )

    def _transposed_times(self, matrix: Matrix, right: Array) -> Array:
        product = np.zeros(self.basis.shape)
        for rows, block, offset in self._scaled(matrix):
            product += block.T @ right[rows]
            product -= np.outer(offset, right[rows].sum(0))
        return product

    def _scaled(self, matrix: Matrix) -> Iterator[tuple[slice, Matrix, Array]]:
        """Blocks of scaled rows, each with the row that is still to be subtracted from them."""
        mean, gain = self.mean.cpu().numpy(), self.gain.cpu().numpy()
        for rows, block in _blocks(matrix):
            if sparse.issparse(block):
                yield rows, block @ sparse.diags_array(gain), mean * gain
            else:
                yield rows, (block - mean) * gain, np.zeros_like(mean)


def _blocks(matrix: Matrix) -> Iterator[tuple[slice, Matrix]]:
    n_rows = matrix.shape[0]
    for rows in even_slices(slice(0, n_rows), max(1, _MAX_ENTRIES * n_rows // max(matrix.size, 1))):
        block = matrix[rows].astype(float, copy=False)
        yield (
            rows,
            block if block.ndim == 2 else block.reshape(block.shape[0], np.prod(block.shape[1:])),
        )


def _per_column(values: Matrix) -> Array:
    return (values if isinstance(values, np.ndarray) else values.toarray()).astype(float).ravel()
