"""Reading a file with its format's reader, and holding it to the options."""

import os
from pathlib import Path

import pandas as pd

from pyro_mmlda.data.matrices import Matrix
from pyro_mmlda.io.readers.arrays import read_market, read_npy, read_npz, with_samples_in_rows
from pyro_mmlda.io.readers.delimited import read_delimited
from pyro_mmlda.io.readers.excel import read_workbook
from pyro_mmlda.io.readers.formats import COLLECTIONS, Format, blaming, format_of
from pyro_mmlda.io.readers.matlab import read_mat
from pyro_mmlda.io.readers.options import Options, SampleAxis
from pyro_mmlda.io.readers.single_cell import read_10x, read_h5ad, read_h5mu
from pyro_mmlda.io.readers.sparse_text import read_docword, read_ldac, read_svmlight
from pyro_mmlda.io.readers.streams import open_text


def read_matrix(
    path: str | os.PathLike[str],
    *,
    header: bool | None = None,
    row_names: bool | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    n_features: int | None = None,
    samples: SampleAxis | None = None,
    sheet: str | None = None,
    zero_based: bool | None = None,
) -> Matrix | pd.DataFrame:
    """Read one modality from a file, with a row for each sample.

    Most files need no option. If a file is ambiguous, the error says which option settles it. An
    option that the file's format has no use for is refused.

    Args:
        path: Delimited text, lda-c, svmlight, UCI docword or Matrix Market, any of which may be
            compressed; a .npy or .h5ad file; or anything that `read_modalities` reads, if it holds
            one matrix.
        header: Whether the first row of a table names the columns.
        row_names: Whether the first column of a table names the rows.
        decimal: The decimal mark of a table, "." or ",".
        encoding: The encoding of text. The default is UTF-8.
        n_features: The width of the result. An lda-c or svmlight file is padded to it, and any
            other file must have it.
        samples: "columns" if the file has a column for each sample. It is then transposed.
        sheet: The name of the sheet to read from a workbook.
        zero_based: Whether an svmlight file numbers its features from 0. By default they are
            numbered from 1, unless the file has a feature 0.

    Returns:
        A DataFrame if the rows or the columns have names, and otherwise a NumPy array or a SciPy
        CSR array. A sparse file stays sparse in either case.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     _ = Path(folder, "words.csv").write_text("scene,cup,ball\\ns1,3,0\\n")
    ...     print(read_matrix(Path(folder, "words.csv")))
        cup  ball
    s1  3.0   0.0
    """
    path = Path(path)
    options = Options(header, row_names, decimal, encoding, n_features, samples, sheet, zero_based)
    kind = format_of(path, options)
    with blaming(path):
        _refuse_unused(options, kind)
        if kind in COLLECTIONS:
            matrices = _read_several(path, kind, options)
            if len(matrices) > 1:
                choice = ", or pass sheet= with one of them" if kind.takes("sheet") else ""
                raise ValueError(f"It holds {list(matrices)}. Use read_modalities{choice}.")
            (matrix,) = matrices.values()
        else:
            matrix = with_samples_in_rows(_read_one(path, kind, options), samples)
        if n_features not in (None, matrix.shape[1]):
            raise ValueError(f"It has {matrix.shape[1]} features, not {n_features}.")
        return matrix


def read_modalities(
    path: str | os.PathLike[str],
    *,
    header: bool | None = None,
    row_names: bool | None = None,
    decimal: str | None = None,
    samples: SampleAxis | None = None,
) -> dict[str, Matrix | pd.DataFrame]:
    """Read all the modalities of one file, each with a row for each sample.

    Args:
        path: A .npz, .mat, .xlsx, .h5mu or .h5ad file, or a 10x folder.
        header, row_names, decimal: As in `read_matrix`, for every sheet of a workbook.
        samples: Whether the file keeps its samples in "rows" or in "columns". By default the
            shapes decide in a .mat file, and they are rows in a .npz file or a workbook.

    Returns:
        The matrices by name, ready to be a model's `X`. Vectors in a .npz or .mat file, such as
        labels, are left out. The views in a MATLAB cell array `X` are named "X1", "X2" and so on.

    >>> import tempfile
    >>> import numpy as np
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     np.savez(Path(folder, "robot.npz"), touch=np.eye(3), sound=np.eye(3), y=[0, 1, 1])
    ...     list(read_modalities(Path(folder, "robot.npz")))
    ['touch', 'sound']
    """
    path, options = Path(path), Options(header, row_names, decimal, samples=samples)
    kind = format_of(path, options)
    with blaming(path):
        if kind not in COLLECTIONS:
            raise ValueError(f"The {kind.value} format holds only one matrix. Use read_matrix.")
        _refuse_unused(options, kind)
        return _read_several(path, kind, options)


def _refuse_unused(options: Options, kind: Format) -> None:
    for option, value in options.given.items():
        if not kind.takes(option):
            raise ValueError(
                f"{option}={value!r} has no meaning in the {kind.value} format. Leave it out."
            )


def _read_one(path: Path, kind: Format, options: Options) -> Matrix | pd.DataFrame:
    """The matrix as it is stored."""
    if kind is Format.NPY:
        return read_npy(path)
    if kind is Format.MARKET:
        return read_market(path)
    width = None if options.samples == "columns" else options.n_features
    with open_text(path, options.codec) as file:
        if kind is Format.LDAC:
            return read_ldac(file, width)
        if kind is Format.SVMLIGHT:
            return read_svmlight(file, width, options.zero_based)
        return read_docword(file) if kind is Format.DOCWORD else read_delimited(file, options)


def _read_several(path: Path, kind: Format, options: Options) -> dict[str, Matrix | pd.DataFrame]:
    if kind is Format.XLSX:
        sheets = read_workbook(path, options).items()
        matrices = {name: with_samples_in_rows(table, options.samples) for name, table in sheets}
    elif kind in (Format.MAT, Format.NPZ):
        matrices = (read_mat if kind is Format.MAT else read_npz)(path, options.samples)
    else:
        readers = {Format.H5AD: read_h5ad, Format.H5MU: read_h5mu, Format.TENX: read_10x}
        matrices = readers[kind](path)
    if not matrices:
        raise ValueError("It holds no (rows, features) matrix of real numbers.")
    return matrices
