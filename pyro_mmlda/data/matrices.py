"""One modality's matrix: converting it, and finding things in it without making it dense."""

from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from scipy import sparse

Array: TypeAlias = NDArray[Any]
Matrix: TypeAlias = Array | sparse.csr_array

_BLOCK_ENTRIES = 1 << 22


def as_matrix(name: str, source: Any) -> Matrix:
    """Convert to a numeric array or a canonical CSR array, without copying where possible."""
    if isinstance(source, pd.DataFrame):
        source = _from_frame(name, source)
    elif isinstance(source, torch.Tensor):
        source = _from_tensor(source)
    elif isinstance(source, np.ma.MaskedArray):
        source = np.ma.filled(source.astype(float), np.nan)
    try:
        matrix: Any = source if sparse.issparse(source) else np.asarray(source)
    except ValueError as error:
        raise ValueError(f"Modality {name!r} needs rows of one length: {error}") from None
    if matrix.dtype.kind not in "biuf":
        raise TypeError(f"Modality {name!r} must hold real numbers, not {matrix.dtype}.")
    if matrix.ndim < 2 or 0 in matrix.shape[1:]:
        raise ValueError(
            f"Modality {name!r} has shape {matrix.shape}, but needs (rows, features). "
            "Use reshape(1, -1) for a single row, or reshape(-1, 1) for a single feature."
        )
    if not sparse.issparse(matrix):
        return matrix
    if matrix.ndim > 2:
        raise ValueError(f"Sparse modality {name!r} must be (rows, features). Reshape it.")
    if matrix.format == "csr" and (shared := sparse.csr_array(matrix)).has_canonical_format:
        return shared
    # Widen first, since repeated entries are summed and a narrow integer would overflow.
    entries = matrix.tocoo()
    return sparse.csr_array((entries.data.astype(float), (entries.row, entries.col)), matrix.shape)


def row_totals(matrix: Matrix, of: Callable[[Array], Array] = np.asarray) -> Array:
    """Sum `of(value)` over each row in float64. `of` must map 0 to 0."""
    totals = np.zeros(matrix.shape[0])
    for rows in _row_blocks(matrix):
        block = matrix[rows]
        if isinstance(block, np.ndarray):
            totals[rows] = of(block).reshape(len(block), -1).sum(axis=1, dtype=float)
        else:
            block.data = of(block.data).astype(float)
            totals[rows] = block.sum(axis=1)
    return totals


def value_range(matrix: Matrix) -> tuple[float, float]:
    """Bounds on the values, 0 included. They are NaN if any value is."""
    values = matrix if isinstance(matrix, np.ndarray) else matrix.data
    return float(values.min(initial=0)), float(values.max(initial=0))


def refuse_values(name: str, matrix: Matrix, is_bad: Callable[[Array], Array], cure: str) -> None:
    """Raise at the first bad value, if there is one."""
    for row in np.flatnonzero(row_totals(matrix, is_bad))[:1]:
        values = dense(matrix[[row]]).ravel()
        column = np.argmax(is_bad(values))
        raise ValueError(
            f"Modality {name!r} has {values[column]:g} at row {row}, column {column}. {cure}"
        )


def zero_rows(matrix: Matrix, rows: Array) -> Matrix:
    """A copy with the masked rows set to 0."""
    matrix = matrix.copy()
    if isinstance(matrix, np.ndarray):
        matrix[rows] = 0
    else:
        matrix.data[np.repeat(rows, np.diff(matrix.indptr))] = 0
        matrix.eliminate_zeros()
    return matrix


def dense(matrix: Matrix) -> Array:
    return matrix if isinstance(matrix, np.ndarray) else matrix.toarray()


def _row_blocks(matrix: Matrix) -> Iterator[slice]:
    n_rows = matrix.shape[0]
    step = max(1, _BLOCK_ENTRIES * n_rows // max(matrix.size, 1))
    return (slice(first, first + step) for first in range(0, n_rows, step))


def _from_frame(name: str, frame: pd.DataFrame) -> Any:
    dtypes = set(frame.dtypes)
    if text := [dtype for dtype in dtypes if not pd.api.types.is_numeric_dtype(dtype)]:
        column = frame.columns[frame.dtypes.isin(text)][0]
        raise TypeError(
            f"Column {column!r} of modality {name!r} is not numeric. "
            "If it holds row names, make it the index with set_index; otherwise convert or drop it."
        )
    if dtypes and all(isinstance(d, pd.SparseDtype) and d.fill_value == 0 for d in dtypes):
        return frame.sparse.to_coo()
    return frame.to_numpy(dtype=float, na_value=np.nan)


def _from_tensor(tensor: torch.Tensor) -> Any:
    tensor = tensor.detach().cpu()
    if tensor.layout == torch.strided:
        return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()
    entries = tensor.to_sparse_coo().double().coalesce()
    return sparse.coo_array((entries.values().numpy(), entries.indices().numpy()), entries.shape)
