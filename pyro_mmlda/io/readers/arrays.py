"""NumPy's, SciPy's and Matrix Market's files."""

import io
import itertools
import math
import re
import zipfile
from pathlib import Path
from typing import IO, Any

import numpy as np
import scipy.io
from numpy.lib import format as npy
from scipy import sparse

from pyro_mmlda.data.matrices import Matrix
from pyro_mmlda.io.readers.limits import check_shape, check_values
from pyro_mmlda.io.readers.options import SampleAxis
from pyro_mmlda.io.readers.streams import BLOCK, blocks, open_bytes

_MARKET_HEADER_BYTES = 16 * BLOCK
_MARKET_LINE_BYTES = 128
"""Far more than an entry takes."""
_COMMENTS = re.compile(rb"(?:\s*%.*)*+")
_IN_NUMBERS = (
    b"0123456789+-.eE \t\r\n" + b"naifty" + b"NAIFTY"
)  # The letters spell NaN and Infinity.


def read_npy(path: Path) -> Matrix:
    with path.open("rb") as file:
        check_values(_declared_values(file))
    array = np.load(path, allow_pickle=False)
    if not is_matrix(array):
        raise ValueError(
            f"It holds {array.dtype} of shape {array.shape}, not (rows, features) real numbers."
        )
    return array


def read_npz(path: Path, samples: SampleAxis | None) -> dict[str, Matrix]:
    """The matrices of `numpy.savez`, or the one of `scipy.sparse.save_npz` by the file's name."""
    with zipfile.ZipFile(path) as archive:
        check_values(sum(_declared_values(archive.open(name)) for name in archive.namelist()))
    with np.load(path, allow_pickle=False) as arrays:
        if not {"format", "shape", "data"} <= set(arrays):
            return {n: with_samples_in_rows(x, samples) for n, x in arrays.items() if is_matrix(x)}
        check_shape(arrays["shape"], n_stored=0)
    return {path.stem: with_samples_in_rows(sparse.load_npz(path), samples)}


def read_market(path: Path) -> Matrix:
    with open_bytes(path) as file:
        header = io.BytesIO(file.read(_MARKET_HEADER_BYTES))
        n_rows, n_columns, n_stored, _, field, _ = scipy.io.mminfo(header)
        check_shape((n_rows, n_columns), n_stored)
        if field == "complex":
            raise ValueError("It holds complex numbers, not real ones.")
        n_blocks = (_MARKET_HEADER_BYTES + n_stored * _MARKET_LINE_BYTES) // BLOCK
        banner, _, body = b"".join(itertools.islice(blocks(file), n_blocks)).partition(b"\n")
        if file.read(1):
            raise ValueError(f"It is far longer than the {n_stored:,} entries that it declares.")
    # SciPy stops at the first character that it does not expect. It would read 1,5 as 1, and so
    # too 1.5 or 1e+05 in a file that calls its values integers. If no line end follows such a
    # character, it crashes the process.
    _check_characters(body)
    banner = re.sub(rb"(?i)\S*integer", b"real", banner)
    return scipy.io.mmread(io.BytesIO(b"".join([banner, b"\n", body, b"\n"])), spmatrix=False)


def _check_characters(body: bytes) -> None:
    numbers = _COMMENTS.sub(b"", body, count=1)
    if stray := numbers.translate(None, _IN_NUMBERS)[:1]:
        line = body.count(b"\n", 0, len(body) - len(numbers) + numbers.index(stray)) + 2
        raise ValueError(
            f"Line {line} has {stray.decode('latin-1')!r} among its numbers. Use plain digits and "
            "a decimal point."
        )
    if numbers.endswith((b"e", b"E", b"+", b"-")):
        raise ValueError("It is cut short in the middle of a number.")


def is_matrix(value: Any) -> bool:
    is_array = isinstance(value, np.ndarray) or sparse.issparse(value)
    return is_array and value.ndim >= 2 and value.dtype.kind in "biuf"


def with_samples_in_rows(matrix: Any, samples: SampleAxis | None) -> Any:
    """An array, a frame or a checked CSR array, from a matrix as it was stored."""
    if samples == "columns" and matrix.ndim != 2:
        raise ValueError(f"samples='columns' needs two axes, but it holds shape {matrix.shape}.")
    if not sparse.issparse(matrix):
        return matrix.T if samples == "columns" else matrix
    check_shape(matrix.shape, matrix.nnz)
    if hasattr(matrix, "check_format"):
        # SciPy trusts a file's indices, and one out of range would crash the process later.
        matrix.check_format(full_check=True)
        if (np.diff(matrix.indptr) < 0).any():  # SciPy skips this if the last offset is 0.
            raise ValueError("It is damaged: the offsets of a sparse matrix fall.")
    return sparse.csr_array(matrix.T if samples == "columns" else matrix)


def _declared_values(file: IO[bytes]) -> int:
    """The size that a .npy header announces, with a long string counted as several values."""
    is_first_version = npy.read_magic(file) == (1, 0)
    read_header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
    shape, _, dtype = read_header(file)
    if dtype.hasobject:
        raise ValueError(
            "It holds pickled Python objects, which are never loaded. Save arrays of numbers."
        )
    return math.prod(shape) * math.ceil(dtype.itemsize / 8)
