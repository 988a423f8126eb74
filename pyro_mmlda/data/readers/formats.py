"""Choosing a file's reader, and putting the file's name to its complaints."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pandas as pd

from pyro_mmlda.data.matrices import Matrix
from pyro_mmlda.data.readers.arrays import read_market, read_npy, read_npz
from pyro_mmlda.data.readers.delimited import read_delimited
from pyro_mmlda.data.readers.layout import Hints
from pyro_mmlda.data.readers.ldac import is_ldac, read_ldac
from pyro_mmlda.data.readers.matlab import SampleAxis, read_mat

COLLECTIONS = (".mat", ".npz")
"""The extensions of the files that can hold several matrices."""


def read_matrix(
    path: str | os.PathLike[str],
    *,
    header: bool | None = None,
    row_names: bool | None = None,
    decimal: str | None = None,
    encoding: str = "utf-8-sig",
    n_features: int | None = None,
) -> Matrix | pd.DataFrame:
    """Read delimited text, lda-c, Matrix Market, .npy, or a .npz or .mat file of one matrix.

    Text with column or row names gives a DataFrame, a sparse format a CSR array, and anything else
    a NumPy array. `header`, `row_names` and `decimal` settle what a text file leaves ambiguous,
    and the error says which one is needed. `n_features` is the width of an lda-c file, which does
    not state its own.
    """
    path = Path(path)
    name = path.name.lower()
    if name.endswith(COLLECTIONS):
        matrices = read_modalities(path)
        if len(matrices) > 1:
            raise ValueError(f"{path}: It holds {list(matrices)}. Use read_modalities.")
        return next(iter(matrices.values()))
    with _blaming(path):
        if name.endswith(".npy"):
            return read_npy(path)
        if name.endswith((".mtx", ".mtx.gz", ".mm")):
            return read_market(path)
        with path.open(encoding=encoding) as file:
            if name.endswith((".ldac", ".lda-c")) or is_ldac(file):
                return read_ldac(file, n_features)
            return read_delimited(file, Hints(header, row_names, decimal))


def read_modalities(
    path: str | os.PathLike[str], *, samples: SampleAxis | None = None
) -> dict[str, Matrix]:
    """Read every matrix of a .npz or .mat file, by name. Vectors, such as labels, are left out.

    The views in a MATLAB cell array `X` are named "X1", "X2" and so on, and are turned to have one
    row per sample. `samples` says whether they are stored in "rows" or "columns", where the shapes
    do not show it.
    """
    path = Path(path)
    with _blaming(path):
        if path.suffix.lower() not in COLLECTIONS:
            raise ValueError("Only .mat and .npz files hold several matrices. Use read_matrix.")
        matrices = read_mat(path, samples) if path.suffix.lower() == ".mat" else read_npz(path)
        if not matrices:
            raise ValueError("It holds no (rows, features) matrix of real numbers.")
        return matrices


@contextmanager
def _blaming(path: Path) -> Iterator[None]:
    path.open("rb").close()  # A missing or forbidden file keeps its usual exception.
    try:
        yield
    except UnicodeError as error:
        raise ValueError(
            f"{path}: It is not {getattr(error, 'encoding', 'readable')} text. Save it as UTF-8 "
            "CSV, or give its encoding, such as encoding='cp932' or encoding='utf-16'."
        ) from None
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    except MemoryError:
        raise
    except Exception as error:
        # NumPy's and SciPy's readers meet a damaged file with a dozen kinds of exception.
        raise ValueError(f"{path}: It cannot be read ({error}).") from error
