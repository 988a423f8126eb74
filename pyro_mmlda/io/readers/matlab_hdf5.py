"""The variables of a MATLAB 7.3 file, in the form that SciPy gives to those of older ones."""

from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse

from pyro_mmlda.io.readers.extras import needing
from pyro_mmlda.io.readers.hdf5 import check_hdf5

_INTEGERS = {f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)}
_NUMBERS = {"double", "single", "logical", *_INTEGERS}


def load_variables(path: Path) -> dict[str, Any]:
    """Numbers, text and cell arrays. Anything else, such as a struct, is None."""
    with needing("matlab"):
        import h5py

    @cache  # Many cells may refer to one array.
    def load(item: Any) -> Any:
        kind = np.asarray(item.attrs.get("MATLAB_class", "")).astype(str).item()
        if item.attrs.get("MATLAB_empty"):
            return np.empty((0, 0))
        if "MATLAB_sparse" in item.attrs:
            return _sparse(item)
        if kind not in (*_NUMBERS, "char", "cell"):
            return None
        array = item[()].T  # MATLAB stores an array column by column.
        if kind == "cell":
            return np.frompyfunc(lambda reference: load(file[reference]), 1, 1)(array)
        return array.astype(np.uint32).view("U1") if kind == "char" else array

    check_hdf5(path, "matlab")
    with h5py.File(path, "r") as file:
        return {name: load(item) for name, item in file.items() if not name.startswith("#")}


def _sparse(group: Any) -> sparse.csc_array | None:
    """One that is all zeros has no `data` or `ir`, and a complex one has records for values."""
    values, rows = (group[name][()] if name in group else np.empty(0) for name in ("data", "ir"))
    if values.dtype.names:
        return None
    starts = group["jc"][()].astype(np.int64)
    shape = int(group.attrs["MATLAB_sparse"]), len(starts) - 1
    return sparse.csc_array((values, rows.astype(np.int64), starts), shape)
