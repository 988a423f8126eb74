"""A NumPy matrix that remembers the labels of its columns."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from pyro_mmlda.data.labels import column_index_of
from pyro_mmlda.data.matrices import Array


class LabelledArray(np.ndarray):
    """The labels survive choosing rows, copying and pickling, and are dropped by all else.

    >>> matrix = with_labels(np.eye(2), ["cup", "pen"])
    >>> columns_of(matrix[1:]), columns_of(matrix[:, ::-1])
    (('cup', 'pen'), None)
    """

    # Not called `columns`, by which other libraries recognise a DataFrame.
    _labels: tuple[str, ...] | None = None

    def __getitem__(self, key: Any) -> Any:
        part = super().__getitem__(key)
        if not isinstance(part, np.ndarray):
            return part
        across = key[1:] if isinstance(key, tuple) else ()
        has_every_column = part.ndim == 2 and all(map(_takes_all, across))
        return with_labels(part, self._labels if has_every_column else None)

    def copy(self, order: Any = "C") -> Any:
        return with_labels(super().copy(order), self._labels)

    def astype(self, *args: Any, **kwargs: Any) -> Any:
        return with_labels(super().astype(*args, **kwargs), self._labels)

    def __copy__(self) -> Any:
        return self.copy()

    def __deepcopy__(self, memo: Any) -> Any:
        return self.copy()

    def __reduce__(self) -> tuple[Any, ...]:
        return with_labels, (np.asarray(self), self._labels)

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return array[()] if return_scalar else array

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        # Some, such as np.sort, move the values about within a copy.
        result = super().__array_function__(function, types, args, kwargs)
        return np.asarray(result) if isinstance(result, LabelledArray) else result

    def __repr__(self) -> str:
        return repr(np.asarray(self))


def with_labels(matrix: Array, columns: Sequence[str] | None) -> Array:
    """A view of the matrix, which is a plain array if there are no labels."""
    if columns is None:
        return np.asarray(matrix)
    labelled = matrix.view(LabelledArray)
    labelled._labels = tuple(columns)
    return labelled


def columns_of(matrix: Any) -> Sequence[Any] | None:
    if (columns := column_index_of(matrix)) is not None:
        return list(columns)
    return matrix._labels if isinstance(matrix, LabelledArray) else None


def _takes_all(key: Any) -> bool:
    return key is Ellipsis or (isinstance(key, slice) and key == slice(None))
