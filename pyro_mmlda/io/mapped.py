"""Sparse matrices that stay on disk."""

import hashlib
import os
import shutil
import uuid
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy
from scipy import sparse

from pyro_mmlda.data import processes
from pyro_mmlda.data.matrices import Array, as_matrix
from pyro_mmlda.io.atomic import write_atomically

_ARRAYS = "data", "indices", "indptr", "shape"
_CHECKSUMS = "checksums.txt"


def save_mapped(folder: str | os.PathLike[str], matrix: Any) -> None:
    """Write a matrix to a new folder, as the CSR arrays data, indices, indptr and shape.

    The folder appears only when all of it has been written. `open_mapped` reads it.

    Args:
        folder: The folder to create. It must not exist yet.
        matrix: One modality, as a (rows, features) matrix. The names of its rows and columns are
            not saved.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as scratch:
    ...     save_mapped(Path(scratch, "words"), np.eye(3))
    ...     Path(scratch, "words", "data.npy").exists()
    True
    """
    target = Path(folder)
    if os.path.lexists(target):
        raise FileExistsError(f"{folder} exists. Name a new folder.")
    rows = _as_csr(str(folder), matrix)
    partial = target.with_name(f".{uuid.uuid4().hex}.partial")
    partial.mkdir(parents=True)
    try:
        for name in _ARRAYS:
            _write_array(partial / f"{name}.npy", np.ascontiguousarray(getattr(rows, name)))
        write_atomically(partial / _CHECKSUMS, "\n".join([*_checksums(partial), ""]).encode())
        partial.rename(target)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def open_mapped(folder: str | os.PathLike[str]) -> sparse.csr_array:
    """Open a matrix that stays on disk, so that a fit reads it a batch at a time.

    Args:
        folder: A folder that `save_mapped` wrote, or one with the same four .npy files.

    Returns:
        A read-only SciPy CSR array, which can be any modality of `X`.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as scratch:
    ...     save_mapped(Path(scratch, "words"), np.eye(3))
    ...     open_mapped(Path(scratch, "words")).shape
    (3, 3)
    """
    if not Path(folder).is_dir():
        raise FileNotFoundError(f"There is no folder {folder}. Name one that save_mapped wrote.")
    try:
        rows = _assemble(*(_map_array(Path(folder, f"{name}.npy")) for name in _ARRAYS))
        # Of several processes, each reads only its own rows, and checks their columns when it fits.
        if not processes.were_launched():
            rows.check_format(full_check=True)
            _check_unchanged(Path(folder))
    except ValueError as error:
        raise ValueError(f"{folder} is damaged: {error}. Write it again.") from None
    return rows


def _as_csr(name: str, source: Any) -> sparse.csr_array:
    matrix = as_matrix(name, source)
    if matrix.ndim > 2:
        raise ValueError(f"{name} needs (rows, features), not shape {matrix.shape}. Reshape it.")
    # SciPy has no half precision.
    return sparse.csr_array(matrix.astype(np.float32) if matrix.dtype == np.float16 else matrix)


def _write_array(path: Path, array: Array) -> None:
    """Through Python's own file, which reports a full disk however few bytes are lost."""
    with path.open("wb") as file:
        npy.write_array_header_1_0(file, npy.header_data_from_array_1_0(array))
        file.write(array.data)
        file.flush()
        os.fsync(file.fileno())


def _map_array(path: Path) -> Array:
    if not path.is_file():
        raise ValueError(f"it has no {path.name}")
    try:
        array = npy.open_memmap(path, mode="r")
    except OSError:
        raise
    except Exception as error:  # A garbled header raises whatever Python's parser does.
        raise ValueError(f"{path.name} is cut short or garbled ({error})") from None
    if array.ndim != 1 or array.dtype.kind not in ("biuf" if path.stem == "data" else "iu"):
        raise ValueError(f"{path.name} holds {array.dtype} of shape {array.shape}")
    return array


def _assemble(data: Array, indices: Array, indptr: Array, shape: Array) -> sparse.csr_array:
    if len(shape) != 2:
        raise ValueError(f"its shape is {shape.tolist()}")
    rows = sparse.csr_array((data, indices, indptr), tuple(shape))
    if (indptr[1:] < indptr[:-1]).any():
        raise ValueError("its row offsets fall")
    if indptr[-1] != len(data):
        raise ValueError(f"its rows hold {indptr[-1]} of the {len(data)} values")
    return rows


def _checksums(folder: Path) -> list[str]:
    lines = []
    for name in _ARRAYS:
        with (folder / f"{name}.npy").open("rb") as file:
            lines.append(f"{hashlib.file_digest(file, 'sha256').hexdigest()}  {name}.npy")
    return lines


def _check_unchanged(folder: Path) -> None:
    """A folder that the user wrote array by array has no checksums."""
    if not (folder / _CHECKSUMS).exists():
        return
    recorded = (folder / _CHECKSUMS).read_text("ascii", "replace").splitlines()
    for name, line in zip(_ARRAYS, _checksums(folder), strict=True):
        if line not in recorded:
            raise ValueError(f"{name}.npy does not match {_CHECKSUMS}")
