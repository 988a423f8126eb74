"""Sparse matrices that stay on disk."""

import os
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse

from pyro_mmlda.data import processes
from pyro_mmlda.data.matrices import as_matrix

_ARRAYS = "data", "indices", "indptr"


def save_mapped(folder: str | os.PathLike[str], matrix: Any) -> None:
    """Write a matrix to a new folder, as the CSR arrays data, indices, indptr and shape."""
    rows = sparse.csr_array(as_matrix(str(folder), matrix))
    Path(folder).mkdir(parents=True)
    for name in (*_ARRAYS, "shape"):
        np.save(Path(folder, f"{name}.npy"), getattr(rows, name))


def open_mapped(folder: str | os.PathLike[str]) -> sparse.csr_array:
    """The matrix in such a folder, mapped into memory. A fit reads it a batch at a time."""
    arrays = tuple(np.load(Path(folder, f"{name}.npy"), mmap_mode="r") for name in _ARRAYS)
    rows = sparse.csr_array(arrays, tuple(np.load(Path(folder, "shape.npy"))))
    if (rows.indptr[1:] < rows.indptr[:-1]).any():
        raise ValueError(f"{folder} is damaged: its row offsets fall. Write it again.")
    # Of several processes, each checks its own rows' columns when it fits.
    rows.check_format(full_check=not processes.were_launched())
    return rows
