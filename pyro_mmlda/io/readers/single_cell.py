"""Single-cell data with the names of its cells and genes: AnnData, MuData and 10x folders."""

import csv
import warnings
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from pyro_mmlda.data.matrices import Array, Matrix
from pyro_mmlda.data.multimodal import MultimodalData
from pyro_mmlda.io.readers.arrays import read_market, with_samples_in_rows
from pyro_mmlda.io.readers.extras import needing
from pyro_mmlda.io.readers.hdf5 import check_hdf5
from pyro_mmlda.io.readers.limits import check_values
from pyro_mmlda.io.readers.streams import open_text, unpacked_name

_EXTRA = "single-cell"
_MATRIX = "matrix.mtx"
_GENES = "Gene Expression"
"""The type of every feature before Cell Ranger 3, which began to record one."""


def read_h5ad(path: Path) -> dict[str, pd.DataFrame]:
    with needing(_EXTRA):
        import anndata

    check_hdf5(path, _EXTRA)
    parts = {path.stem: anndata.read_h5ad(path)}
    return _as_frames(parts, parts.values())


def read_h5mu(path: Path) -> dict[str, pd.DataFrame]:
    with needing(_EXTRA):
        import mudata

    check_hdf5(path, _EXTRA)
    # These are about how it gathers obs and var, which are not returned.
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        whole = mudata.read_h5mu(path)
    return _as_frames(whole, whole.mod.values())


def is_10x(folder: Path) -> bool:
    return any(unpacked_name(path).name.endswith(_MATRIX) for path in folder.iterdir())


def read_10x(folder: Path) -> dict[str, pd.DataFrame]:
    """A frame for each type of feature, such as "Gene Expression" and "Antibody Capture"."""
    path = _only_file(folder, _MATRIX)
    try:
        matrix = with_samples_in_rows(read_market(path), "columns")
    except ValueError as error:
        raise ValueError(f"{path.name}: {error}") from None
    cells = _read_list(_only_file(folder, "barcodes.tsv"), matrix.shape[0])[0].tolist()
    features = _read_list(_only_file(folder, "features.tsv", "genes.tsv"), matrix.shape[1])
    # The columns are the identifier, the symbol and the type, as far as there are any.
    symbols = features.get(1, features[0])
    types = features.get(2, pd.Series(_GENES, features.index))
    return {
        kind: _as_frame(matrix[:, names.index.to_numpy()], cells, _made_distinct(names))
        for kind, names in symbols.groupby(types, sort=False)
    }


def _only_file(folder: Path, *endings: str) -> Path:
    """Archives such as GEO put the sample's name before Cell Ranger's."""
    paths = (path for path in folder.iterdir() if not path.name.startswith("."))
    found = [path for path in paths if unpacked_name(path).name.endswith(endings)]
    # A file may lie beside the compressed one that it came from.
    if (n_found := len(set(map(unpacked_name, found)))) != 1:
        raise ValueError(
            f"A 10x folder needs one {' or '.join(endings)}, which may be compressed, but this "
            f"has {n_found}."
        )
    return min(found)


def _read_list(path: Path, length: int) -> pd.DataFrame:
    with open_text(path, "utf-8-sig") as file:
        table = pd.read_table(
            file, header=None, dtype=str, na_filter=False, quoting=csv.QUOTE_NONE, nrows=length + 1
        )
    if len(table) != length:
        raise ValueError(
            f"{path.name} has {'more' if len(table) > length else 'fewer'} lines than the "
            f"{length:,} that the matrix needs. Use the files of one run, without a header."
        )
    return table


def _made_distinct(symbols: Iterable[str]) -> list[str]:
    """A repeated symbol gets "-1", "-2" and so on, as in Scanpy, so that it can be aligned."""
    seen: Counter[str] = Counter()
    names = []
    for symbol in symbols:
        names.append(f"{symbol}-{seen[symbol]}" if seen[symbol] else symbol)
        seen[symbol] += 1
    return names


def _as_frames(X: Any, parts: Iterable[Any]) -> dict[str, pd.DataFrame]:
    for part in parts:
        with_samples_in_rows(part.X, None)  # This checks a sparse matrix's indices.
    data = MultimodalData(X)
    return {
        name: _as_frame(_with_nan(matrix, ~data.observed[name]), data.index, data.columns[name])
        for name, matrix in data.matrices.items()
    }


def _with_nan(matrix: Matrix, rows: Array) -> Matrix:
    """With NaN in these rows of zeros, which is how a frame says that they are missing."""
    if not rows.any():
        return matrix
    check_values(int(matrix.size) + int(rows.sum()) * matrix.shape[1])
    marks = sparse.csr_array(np.where(rows, np.nan, 0)[:, None])
    return matrix + marks @ sparse.csr_array(np.ones((1, matrix.shape[1])))


def _as_frame(matrix: Matrix, index: Any, columns: Any) -> pd.DataFrame:
    if isinstance(matrix, np.ndarray):
        return pd.DataFrame(matrix, index, columns)
    frame = pd.DataFrame.sparse.from_spmatrix(matrix)
    arrays = {number: column.array for number, column in frame.items()}
    for array in arrays.values():
        array.fill_value = 0  # pandas 3 takes the entries that are not stored for NaN.
    return pd.DataFrame(arrays, index, copy=False).set_axis(columns, axis=1)
