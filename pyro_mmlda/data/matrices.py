"""One modality's matrix: converting it, and finding things in it without making it dense."""

import math
from collections.abc import Callable, Sequence
from decimal import Decimal
from functools import partial
from numbers import Real
from typing import Any, TypeAlias, TypeVar

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from scipy import sparse

from pyro_mmlda.data import processes
from pyro_mmlda.data.annotated import is_anndata, values_of
from pyro_mmlda.data.slices import even_slices

T = TypeVar("T")
Array: TypeAlias = NDArray[Any]
Matrix: TypeAlias = Array | sparse.csr_array

MAX_VALUE = 1e12
_BLOCK_ENTRIES = 1 << 22
_NUMPY_TYPES = {torch.float32: np.float32, torch.float64: np.float64, torch.int32: np.int32}
_CELLS = Real, Decimal, np.bool_, type(None), type(pd.NA)
"""What a cell of an object array may be. The last two are missing values."""
_CURES = {
    "MuData": "Pass one of its modalities here, as in mdata['rna'], or pass it as the whole of X.",
    "str": "To read a file, use read_matrix. Text in cells must be converted to numbers.",
}


def as_matrix(name: str, source: Any) -> Matrix:
    """Convert to a numeric array or a canonical CSR array, without copying where possible."""
    if is_anndata(source):
        source = values_of(name, source)
    if isinstance(source, pd.DataFrame):
        source = _from_frame(name, source)
    elif isinstance(source, torch.Tensor):
        source = _from_tensor(source)
    elif isinstance(source, np.ma.MaskedArray):
        source = np.ma.filled(source.astype(float), np.nan)
    matrix: Any = source if sparse.issparse(source) else _from_array_like(name, source)
    if matrix.dtype.kind not in "biuf":
        raise ValueError(f"Modality {name!r} must hold real numbers, not {matrix.dtype}.")
    if matrix.ndim < 2 or 0 in matrix.shape[1:]:
        raise ValueError(
            f"Modality {name!r} has shape {matrix.shape}, but needs (rows, features). "
            "Use reshape(1, -1) for a single row, or reshape(-1, 1) for a single feature."
        )
    if not sparse.issparse(matrix):
        return matrix
    if matrix.ndim > 2:
        raise ValueError(f"Sparse modality {name!r} must be (rows, features). Reshape it.")
    if matrix.format == "csr":
        shared = sparse.csr_array(matrix)  # The same arrays, without the flags that SciPy caches.
        if all(by_block(shared, partial(_check_columns, name, shared))):
            return shared
    # Widen first, since repeated entries are summed and a narrow integer would overflow.
    entries = matrix.tocoo()
    return sparse.csr_array((entries.data.astype(float), (entries.row, entries.col)), matrix.shape)


def is_sequence(source: Any) -> bool:
    return isinstance(source, Sequence) and not isinstance(source, str | bytes | memoryview)


def as_tensor(array: Array, dtype: torch.dtype) -> torch.Tensor:
    """A contiguous copy, so that the caller's array is never shared."""
    return torch.from_numpy(array.astype(_NUMPY_TYPES[dtype], "C"))


def take_rows(matrix: Matrix, rows: Array | slice) -> Matrix:
    """`matrix[rows]`, without SciPy's copy when that is all of them."""
    is_all = isinstance(rows, slice) and rows == slice(0, matrix.shape[0])
    return matrix if is_all else matrix[rows]


def row_blocks(matrix: Matrix, rows: slice, n_entries: int) -> list[slice]:
    """Cut consecutive rows into blocks that store about this many entries at most."""
    return even_slices(rows, max(1, n_entries * matrix.shape[0] // max(matrix.size, 1)))


def row_totals(matrix: Matrix, of: Callable[[Array], Array] = np.asarray) -> Array:
    """Sum `of(value)` over each row in float64. `of` must map 0 to 0."""
    return np.concatenate(by_block(matrix, lambda rows: sum_rows(matrix, rows, of)))


def sum_rows(matrix: Matrix, rows: slice, of: Callable[[Array], Array] = np.asarray) -> Array:
    """`row_totals` for some rows, all at once."""
    values = of(_values(matrix, rows))
    if isinstance(matrix, np.ndarray):
        return values.sum(tuple(range(1, matrix.ndim)), float)
    offsets = matrix.indptr[rows.start : rows.stop + 1]
    # For an empty row reduceat gives the next value, so there must be one after the last.
    totals = np.add.reduceat(
        np.concatenate([values, [0.0]], dtype=float), offsets[:-1] - offsets[0]
    )
    totals[offsets[:-1] == offsets[1:]] = 0
    return totals


def value_range(matrix: Matrix) -> tuple[float, float]:
    """Bounds on the known values, 0 included."""

    def bounds(rows: slice) -> tuple[float, float]:
        values = _values(matrix, rows)
        lowest = np.fmin.reduce(values, axis=None, initial=0)
        return float(lowest), float(np.fmax.reduce(values, axis=None, initial=0))

    found = by_block(matrix, bounds)
    return found[0] if len(found) == 1 else (float(np.min(found)), float(np.max(found)))


def column_range(matrix: Matrix) -> Array:
    """(2, features) in float64: each column's lowest and highest value."""
    return np.stack([dense(x).ravel() for x in (matrix.min(0), matrix.max(0))]).astype(float)


def column_holes(matrix: Matrix) -> Array:
    """The number of NaN in each column of a (rows, features) matrix."""

    def count(rows: slice) -> Array:
        is_hole = np.isnan(_values(matrix, rows))
        if isinstance(matrix, np.ndarray):
            return is_hole.sum(0)
        return np.bincount(matrix.indices[_entries(matrix, rows)][is_hole], None, matrix.shape[1])

    return np.sum(by_block(matrix, count), axis=0)


def is_finite(matrix: Matrix) -> bool:
    is_integer = matrix.dtype.kind != "f"
    return all(
        by_block(matrix, lambda rows: is_integer or np.isfinite(_values(matrix, rows)).all())
    )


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


def flat(matrix: Matrix) -> Matrix:
    """(rows, features), whatever the shape of a row."""
    return matrix if matrix.ndim == 2 else matrix.reshape(len(matrix), math.prod(matrix.shape[1:]))


def dense(matrix: Matrix) -> Array:
    return matrix if isinstance(matrix, np.ndarray) else matrix.toarray()


def by_block(matrix: Matrix, read: Callable[[slice], T]) -> list[T]:
    """`read` of consecutive blocks of rows, each small enough to copy. There is at least one."""
    n_rows = matrix.shape[0]
    if matrix.size <= _BLOCK_ENTRIES and not processes.are_together():
        return [read(slice(0, n_rows))]
    runs = processes.read_rows(
        n_rows, lambda run: [read(rows) for rows in row_blocks(matrix, run, _BLOCK_ENTRIES)]
    )
    return [result for run in runs for result in run]


def _values(matrix: Matrix, rows: slice) -> Array:
    return matrix[rows] if isinstance(matrix, np.ndarray) else matrix.data[_entries(matrix, rows)]


def _entries(matrix: sparse.csr_array, rows: slice) -> slice:
    return slice(matrix.indptr[rows.start], matrix.indptr[rows.stop])


def _check_columns(name: str, matrix: sparse.csr_array, rows: slice) -> bool:
    """Refuse any outside the matrix, and tell whether each row's are sorted and distinct."""
    columns = matrix.indices[_entries(matrix, rows)]
    # As unsigned numbers, negative ones are too large as well.
    if columns.view(f"u{columns.itemsize}").max(initial=0) >= matrix.shape[1]:
        raise ValueError(
            f"Sparse modality {name!r} is damaged: it has entries outside its {matrix.shape[1]} "
            "columns. Write it again."
        )
    block: Any = take_rows(matrix, rows)
    return block.has_canonical_format


def _from_array_like(name: str, source: Any) -> Array:
    _refuse_containers(name, source)
    try:
        array = np.asarray(source)
    except ValueError as error:
        raise ValueError(f"Modality {name!r} needs rows of one length: {error}") from None
    if array.dtype != object:
        return array
    if strays := [kind for kind in set(map(type, array.flat)) if not issubclass(kind, _CELLS)]:
        place = next(place for place, cell in np.ndenumerate(array) if type(cell) in strays)
        raise ValueError(
            f"Modality {name!r} has a {type(array[place]).__name__} at {list(place)}, where it "
            "needs a number. Convert it, or drop it."
        )
    return np.where(pd.isna(array), np.nan, array).astype(float)


def _refuse_containers(name: str, source: Any) -> None:
    """NumPy descends into whatever can be indexed, and in a MuData finds no bottom."""
    while is_sequence(source) and len(source):
        source = source[0]
    if not (hasattr(source, "__array__") or is_sequence(source) or isinstance(source, _CELLS)):
        kind = type(source).__name__
        cure = _CURES.get(kind, "Pass an array, sparse matrix, tensor, DataFrame or AnnData.")
        raise ValueError(f"Modality {name!r} must be a matrix of numbers, not {kind}. {cure}")


def _from_frame(name: str, frame: pd.DataFrame) -> Any:
    dtypes = set(frame.dtypes)
    others = [dtype for dtype in dtypes if not pd.api.types.is_numeric_dtype(dtype)]
    for label, column in frame.loc[:, frame.dtypes.isin(others)].items() if others else ():
        if column.dtype != object or not all(isinstance(cell, _CELLS) for cell in column):
            raise ValueError(
                f"Column {label!r} of modality {name!r} is not numeric. If it holds row names, "
                "make it the index with set_index; otherwise convert or drop it."
            )
    if dtypes and all(isinstance(d, pd.SparseDtype) and d.fill_value == 0 for d in dtypes):
        return frame.sparse.to_coo()
    if any(map(pd.api.types.is_complex_dtype, dtypes)) or others:
        return frame.to_numpy()
    return frame.to_numpy(dtype=float, na_value=np.nan)


def _from_tensor(tensor: torch.Tensor) -> Any:
    tensor = tensor.detach().cpu()
    if tensor.layout == torch.strided:
        return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()
    entries = tensor.to_sparse_coo().double().coalesce()
    return sparse.coo_array((entries.values().numpy(), entries.indices().numpy()), entries.shape)
