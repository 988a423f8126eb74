"""MATLAB files of several views, as multi-view data sets are shared."""

import struct
import zlib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import scipy.io

from pyro_mmlda.data.matrices import Matrix
from pyro_mmlda.io.readers.arrays import is_matrix, with_samples_in_rows
from pyro_mmlda.io.readers.limits import check_shape, check_values
from pyro_mmlda.io.readers.options import AXES, SampleAxis

_HEADER_BYTES = 128
_COMPRESSED_TAG = 15


def read_mat(path: Path, samples: SampleAxis | None) -> dict[str, Matrix]:
    """The views in the file's cell arrays or, if it has none, its plain matrices."""
    _check_declared_sizes(path)
    variables = scipy.io.loadmat(path, appendmat=False)
    plain = {name: value for name, value in variables.items() if _is_table(value)}
    views = _views_in_cells(variables) or plain
    if not views:
        return {}
    vectors = [value for value in variables.values() if is_matrix(value) and 1 in value.shape]
    samples = samples or _sample_axis(views, {max(vector.shape) for vector in vectors})
    return {name: with_samples_in_rows(view, samples) for name, view in views.items()}


def _is_table(value: Any) -> bool:
    return is_matrix(value) and value.ndim == 2 and min(value.shape) > 1


def _views_in_cells(variables: Mapping[str, Any]) -> dict[str, Any]:
    views = {}
    for name, value in variables.items():
        is_cell = isinstance(value, np.ndarray) and value.dtype == object
        # A cell array with no table in it holds labels or names.
        if is_cell and any(map(_is_table, value.flat)):
            for number, view in enumerate(value.ravel(order="F"), 1):
                if not is_matrix(view) or view.ndim != 2:
                    raise ValueError(f"{name}{{{number}}} is not a matrix of real numbers.")
                views[f"{name}{number}"] = view
    return views


def _sample_axis(views: Mapping[str, Any], label_counts: Collection[int]) -> SampleAxis:
    """The axis whose length all views share. If both are shared, the one as long as the labels."""
    shapes = {name: view.shape for name, view in views.items()}
    first = next(iter(shapes.values()))
    shared = [axis for axis in (0, 1) if all(s[axis] == first[axis] for s in shapes.values())]
    labelled = [axis for axis in shared if first[axis] in label_counts]
    if not shared:
        raise ValueError(
            f"Its matrices share no number of samples: {shapes}. "
            "To read them all the same, pass samples='rows' or samples='columns'."
        )
    if len(candidates := labelled or shared) == 1 or len(views) == 1:
        return AXES[candidates[0]]
    raise ValueError(
        f"Every view has the shape {first}, so samples could be rows or columns. "
        "Pass samples='rows' or samples='columns'."
    )


def _check_declared_sizes(path: Path) -> None:
    version, _ = scipy.io.matlab.matfile_version(path, appendmat=False)
    if version == 2:
        raise ValueError("It is a version 7.3 (HDF5) file. Save it again in MATLAB with -v7.")
    if version == 1:
        check_values(_inflated_bytes(path) // 8)
    for _, shape, kind in scipy.io.whosmat(path, appendmat=False):
        check_shape(shape, n_stored=0 if kind == "sparse" else None)


def _inflated_bytes(path: Path) -> int:
    """What the variables declare in all. SciPy cannot see into a cell without loading it."""
    total = 0
    with path.open("rb") as file:
        tag = struct.Struct("<II" if file.read(_HEADER_BYTES).endswith(b"IM") else ">II")
        while len(raw := file.read(tag.size)) == tag.size:
            kind, size = tag.unpack(raw)
            end = file.tell() + size
            if kind == _COMPRESSED_TAG:
                _, size = tag.unpack(zlib.decompressobj().decompress(file.read(4096), tag.size))
            total += size
            file.seek(end)
    return total
