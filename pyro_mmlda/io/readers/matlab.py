"""MATLAB files of several views, as multi-view data sets are shared."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import scipy.io

from pyro_mmlda.data.matrices import Matrix
from pyro_mmlda.io.readers import matlab_hdf5
from pyro_mmlda.io.readers.arrays import is_matrix, with_samples_in_rows
from pyro_mmlda.io.readers.limits import check_shape
from pyro_mmlda.io.readers.matlab_tags import check_tags
from pyro_mmlda.io.readers.options import AXES, SampleAxis

_VERSION_4, _VERSION_7_3 = 0, 2
"""As SciPy numbers them."""
_MOST_DISTINCT = 0.75
"""The share of a list of labels that may differ from each other."""


def read_mat(path: Path, samples: SampleAxis | None) -> dict[str, Matrix]:
    """The views in the file's cell arrays or, if it has none, its plain matrices."""
    variables = _load_variables(path)
    views = _views_in_cells(variables) or _tables(variables)
    if views and samples is None:
        if not _shared_axes(views):  # A vector that lies across the views beside it is labels.
            views = _tables(views)
        samples = _sample_axis(views, list(variables.values()))
    return {name: with_samples_in_rows(view, samples) for name, view in views.items()}


def _load_variables(path: Path) -> dict[str, Any]:
    version, _ = scipy.io.matlab.matfile_version(path, appendmat=False)
    if version == _VERSION_7_3:
        return matlab_hdf5.load_variables(path)
    if version == _VERSION_4:
        for _, shape, kind in scipy.io.whosmat(path, appendmat=False):
            check_shape(shape, n_stored=0 if kind == "sparse" else None)
    else:
        check_tags(path)
    variables = scipy.io.loadmat(path, appendmat=False, spmatrix=False)
    return {name: value for name, value in variables.items() if not name.startswith("__")}


def _is_table(value: Any) -> bool:
    return is_matrix(value) and value.ndim == 2 and min(value.shape) > 1


def _is_vector(value: Any) -> bool:
    return is_matrix(value) and 1 in value.shape


def _is_cell(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype == object


def _tables(variables: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in variables.items() if _is_table(value)}


def _views_in_cells(variables: Mapping[str, Any]) -> dict[str, Any]:
    views = {}
    for name, value in variables.items():
        # A cell array with no table in it holds labels or names.
        if _is_cell(value) and any(map(_is_table, value.flat)):
            for number, view in enumerate(value.ravel(order="F"), 1):
                if not is_matrix(view) or view.ndim != 2:
                    raise ValueError(f"{name}{{{number}}} is not a matrix of real numbers.")
                views[f"{name}{number}"] = view
    return views


def _shared_axes(views: Mapping[str, Any]) -> list[int]:
    return [axis for axis in (0, 1) if len({view.shape[axis] for view in views.values()}) == 1]


def _sample_axis(views: Mapping[str, Any], variables: list[Any]) -> SampleAxis:
    """The axis whose length all views share. If both are shared, the one as long as the labels."""
    shapes = {name: view.shape for name, view in views.items()}
    first = next(iter(shapes.values()))
    if not (axes := _shared_axes(views)):
        raise ValueError(
            f"Its matrices share no number of samples: {shapes}. "
            "To read them all the same, pass samples='rows' or samples='columns'."
        )
    for labels in filter(_is_vector, variables), _labels_in_cells(variables):
        lengths = {max(vector.shape) for vector in labels}
        axes = [axis for axis in axes if first[axis] in lengths] or axes
    if len(axes) == 1 or len(views) == 1:
        return AXES[axes[0]]
    raise ValueError(
        f"Every view has the shape {first}, so samples could be rows or columns. "
        "Pass samples='rows' or samples='columns'."
    )


def _labels_in_cells(values: Iterable[Any]) -> Iterator[Any]:
    for cell in filter(_is_cell, values):
        yield from filter(_is_vector, cell.flat)
        yield from _labels_in_cells(cell.flat)
        # Labels repeat. Words that seldom do may be the names of the features.
        if 1 in cell.shape and all(map(_is_label, cell.flat)):
            distinct = {label.tobytes() for label in cell.flat}
            if len(distinct) <= cell.size * _MOST_DISTINCT:
                yield cell


def _is_label(value: Any) -> bool:
    """Whether it is text or a single number."""
    if not isinstance(value, np.ndarray):
        return False
    return value.dtype.kind == "U" or (is_matrix(value) and value.size == 1)
