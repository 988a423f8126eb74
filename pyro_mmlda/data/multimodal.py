"""The checked form of a user's data."""

import copy
import hashlib
import math
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd
from pandas.util import hash_pandas_object
from scipy import sparse

from pyro_mmlda.data.annotated import is_mudata, rows_in_modality
from pyro_mmlda.data.checks import check_name
from pyro_mmlda.data.covariates import Table, as_table
from pyro_mmlda.data.labels import column_index_of, index_of, shared_index
from pyro_mmlda.data.matrices import (
    Array,
    Matrix,
    as_matrix,
    dense,
    flat,
    is_finite,
    is_sequence,
    refuse_values,
    row_totals,
    zero_rows,
)

BARE_MODALITY = "x"
"""The name of the only modality when `X` is a matrix and not a mapping."""

_CURE = "Replace it, or mark the modality as missing there by making the whole row NaN."


class MultimodalData:
    """Matrices that share their rows, indexable by row as scikit-learn's splitters need.

    It is accepted wherever an `X` is. A modality is missing for a row that is all NaN. Any other
    NaN is a hole: a single missing cell, which a model integrates out or refuses.

    Args:
        X: A dict from modality names to NumPy arrays, SciPy sparse matrices, PyTorch tensors,
            DataFrames or AnnData objects, with any covariates beside them. It may also be one such
            matrix, which is named "x", or a MuData, whose `obs_names` give the rows.
        observed: For any of the modalities, one boolean for each row, which is False where that
            modality is missing.

    >>> data = MultimodalData({"touch": [[1, 0], [np.nan, np.nan], [2, 5]]})
    >>> data[1:].observed["touch"].tolist()
    [False, True]
    """

    matrices: dict[str, Matrix]
    """Finite values and holes, with zeros in the missing rows."""
    observed: dict[str, Array]
    """For each modality, whether each row has it."""
    holes: frozenset[str]
    """The modalities that may have holes. Indexing keeps it as it is."""
    tables: dict[str, Table]
    """The covariates. Until a model names them, those that are matrices count as modalities."""
    index: pd.Index | None
    """The names of the rows, if they have any."""
    columns: dict[str, pd.Index]
    """The names of the features, for the modalities that have them."""

    def __init__(self, X: Any, observed: Mapping[str, Any] | None = None) -> None:
        sources = _by_name(X)
        masks = dict(observed or {})
        for name in masks:
            check_name("modality in observed", name, sources)
        tables = {name: as_table(source) for name, source in sources.items() if name not in masks}
        self.tables = {name: table for name, table in tables.items() if table is not None}
        if len(self.tables) == len(sources):
            self.tables = {}  # Then they were meant as modalities, and are refused as such.
        self.matrices = {n: as_matrix(n, x) for n, x in sources.items() if n not in self.tables}
        present = self._match_cells(X) if is_mudata(X) else {}
        _check_row_counts(self.matrices, self.tables)
        columns = {name: column_index_of(sources[name]) for name in self.matrices}
        self.columns = {name: labels for name, labels in columns.items() if labels is not None}
        self.index = shared_index(
            {
                f"modality {name!r}": X.obs_names if name in present else index_of(sources[name])
                for name in self.matrices
            }
            | {f"covariate {name!r}": index_of(sources[name]) for name in self.tables}
            | {f"observed[{name!r}]": index_of(mask) for name, mask in masks.items()}
        )
        self.observed, self.holes = {}, frozenset()
        for name, matrix in self.matrices.items():
            mask = _checked_mask(name, masks.get(name), matrix.shape[0])
            self._find_missing(name, mask & present.get(name, True))
        if isinstance(X, MultimodalData):
            self.index, self.columns, self.tables = X.index, dict(X.columns), dict(X.tables)
            self.observed = {name: self.observed[name] & X.observed[name] for name in sources}

    def __len__(self) -> int:
        return len(next(iter(self.observed.values())))

    @property
    def shape(self) -> tuple[int, int]:
        """Rows and modalities."""
        return len(self), len(self.matrices)

    def __getitem__(self, rows: Any) -> "MultimodalData":
        """The rows at some positions, in a slice, or under a boolean mask."""
        rows = self.positions(rows)
        part = copy.copy(self)
        part.matrices = {name: matrix[rows] for name, matrix in self.matrices.items()}
        part.observed = {name: mask[rows] for name, mask in self.observed.items()}
        part.tables = {name: table.iloc[rows] for name, table in self.tables.items()}
        part.index = None if self.index is None else self.index[rows]
        return part

    def positions(self, rows: Any) -> Array:
        """The positions of the rows that `data[rows]` has, as an array of integers.

        >>> MultimodalData(np.eye(3)).positions([True, False, True]).tolist()
        [0, 2]
        """
        if isinstance(rows, str):
            raise TypeError(f"Indexing selects rows. For a modality use data.matrices[{rows!r}].")
        if isinstance(rows, pd.Series) and rows.dtype == bool and self.index is not None:
            shared_index({"the data": self.index, "the mask": rows.index})
        if isinstance(rows, np.ndarray) and rows.dtype.kind == "i" and rows.ndim == 1:
            return rows.astype(np.int64) + len(self) * (rows < 0)
        return np.atleast_1d(np.arange(len(self))[rows])

    def select(self, modalities: Iterable[str]) -> "MultimodalData":
        """The same rows with only some modalities.

        Args:
            modalities: The names to keep.

        Returns:
            A `MultimodalData` that shares its matrices and its covariates with this one.

        >>> MultimodalData({"touch": np.eye(3), "sound": np.eye(3)}).select(["sound"])
        MultimodalData(3 rows; sound: (3,))
        """
        names = [name for name in modalities if name not in self.tables]
        for name in names:
            check_name("modality", name, self.matrices)
        part = copy.copy(self)
        part.matrices = {name: self.matrices[name] for name in names}
        part.observed = {name: self.observed[name] for name in names}
        part.holes = self.holes.intersection(names)
        part.columns = {name: self.columns[name] for name in names if name in self.columns}
        return part

    def with_covariates(self, names: Collection[str]) -> "MultimodalData":
        """The same data, in which the entries with these `names` and no others are covariates.

        >>> list(MultimodalData({"a": np.eye(2), "b": np.eye(2)}).with_covariates(["b"]).tables)
        ['b']
        """
        for name in self.tables.keys() - names:
            refuse_as_modality(name, self.tables[name])
        moved = [name for name in names if name in self.matrices]
        part = self.select(name for name in self.matrices if name not in moved)
        part.tables = dict(self.tables)
        for name in moved:
            values = np.where(
                self.observed[name][:, None], dense(flat(self.matrices[name])), np.nan
            )
            part.tables[name] = pd.DataFrame(values, columns=self.columns.get(name))
        if not part.matrices:
            raise ValueError(f"X has only covariates, {list(part.tables)}. Add a modality.")
        return part

    def has_any(self) -> Array:
        """A boolean array that tells, for each row, whether any modality is observed.

        >>> MultimodalData([[1.0], [np.nan]]).has_any().tolist()
        [True, False]
        """
        return np.any(list(self.observed.values()), axis=0)

    def totals(self, name: str) -> Array:
        """An array with the sum of each row's known values in the modality called `name`.

        >>> MultimodalData({"touch": [[1, 2], [4, np.nan]]}).totals("touch").tolist()
        [3.0, 4.0]
        """
        return row_totals(self.matrices[name], np.nan_to_num if name in self.holes else np.asarray)

    def refuse_holes(self, allowed: Collection[str] = ()) -> None:
        """Raise a `ValueError` at the first hole of any modality that is not named in `allowed`.

        >>> MultimodalData({"touch": [[4, np.nan]]}).refuse_holes(allowed=["touch"])
        """
        for name in sorted(self.holes.difference(allowed)):
            cure = (
                f"{_CURE} Single cells may be missing only in a topic model, under a likelihood "
                "with takes_holes, such as 'gaussian'."
            )
            refuse_values(name, self.matrices[name], np.isnan, cure)

    def digest(self) -> str:
        """A fingerprint of the values as text, whether they are stored densely or sparsely.

        >>> MultimodalData(np.eye(2)).digest() == MultimodalData(sparse.eye_array(2)).digest()
        True
        """
        fingerprint = hashlib.sha256()
        for name, matrix in sorted(self.matrices.items()):
            rows = sparse.csr_array(matrix.reshape(len(self), -1).astype(float))
            rows.sum_duplicates()
            rows.eliminate_zeros()
            entries = rows.tocoo()
            entries.data[np.isnan(entries.data)] = np.nan  # NaN has many patterns of bits.
            fingerprint.update(name.encode() + np.stack([*entries.coords, entries.data]).tobytes())
        for name, table in sorted(self.tables.items()):
            fingerprint.update(
                name.encode() + hash_pandas_object(table, False).to_numpy().tobytes()
            )
        return fingerprint.hexdigest()

    def __repr__(self) -> str:
        shapes = ", ".join(f"{name}: {x.shape[1:]}" for name, x in self.matrices.items())
        return f"MultimodalData({len(self)} rows; {shapes})"

    def _match_cells(self, mdata: Any) -> dict[str, Array]:
        """Give every modality a row for each cell, and tell which of those rows it really has."""
        present = {}
        for name, matrix in self.matrices.items():
            if (rows := rows_in_modality(name, mdata)) is not None:
                self.matrices[name], present[name] = matrix[rows], rows >= 0
        return present

    def _find_missing(self, name: str, observed: Array) -> None:
        """Note a modality's missing rows and its holes, and set the missing rows to 0."""
        matrix = self.matrices[name]
        if not (finite := is_finite(matrix)):
            n_holes = row_totals(matrix, np.isnan)
            observed &= n_holes < math.prod(matrix.shape[1:])
            if n_holes[observed].any():
                self.holes |= {name}
        if not observed.all():
            matrix = zero_rows(matrix, ~observed)
        if not finite:
            refuse_values(name, matrix, np.isinf, _CURE)
        self.matrices[name], self.observed[name] = matrix, observed


def as_multimodal(X: Any) -> MultimodalData:
    return X if isinstance(X, MultimodalData) else MultimodalData(X)


def _by_name(X: Any) -> dict[str, Any]:
    if isinstance(X, MultimodalData):
        return X.matrices
    if is_mudata(X):
        X = dict(X.mod)
    if isinstance(X, list | tuple) and X and _is_matrix(X[0]):
        raise ValueError("X is a list of matrices. Name them: {'image': X[0], 'words': X[1]}.")
    # SciPy's dictionary-of-keys matrix is a Mapping too.
    if not isinstance(X, Mapping) or hasattr(X, "shape"):
        return {BARE_MODALITY: X}
    if not X or not all(isinstance(name, str) for name in X):
        raise ValueError(f"X needs at least one modality, each named by a string, not {list(X)}.")
    return dict(X)


def _is_matrix(first: Any) -> bool:
    if hasattr(first, "shape"):
        return len(first.shape) > 1
    return (
        is_sequence(first) and len(first) > 0 and (is_sequence(first[0]) or np.ndim(first[0]) > 0)
    )


def refuse_as_modality(name: str, table: Table) -> None:
    try:
        as_matrix(name, table)
    except ValueError as error:
        raise ValueError(
            f"{error} If it is a covariate, name it in the covariates of a model that takes them."
        ) from None


def _check_row_counts(matrices: Mapping[str, Matrix], tables: Mapping[str, Table]) -> None:
    counts = {name: matrix.shape[0] for name, matrix in matrices.items()}
    if len(set(counts.values())) > 1:
        raise ValueError(
            f"The modalities have unequal row counts: {counts}. Each needs one row per sample; "
            "fill a row with NaN where a modality is missing."
        )
    for name, table in tables.items():
        if len(table) not in counts.values():
            raise ValueError(
                f"{name!r} has shape {table.shape}, but the modalities have {max(counts.values())} "
                "rows. A covariate needs a value for each, and a single row needs reshape(1, -1)."
            )


def _checked_mask(name: str, mask: Any, n_rows: int) -> Array:
    observed = np.ones(n_rows, dtype=bool) if mask is None else np.array(mask)
    if observed.shape != (n_rows,) or observed.dtype != bool:
        raise ValueError(
            f"observed[{name!r}] must be {n_rows} booleans, one per row, "
            f"not {observed.dtype} of shape {observed.shape}."
        )
    return observed
