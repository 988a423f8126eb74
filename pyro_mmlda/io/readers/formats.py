"""Choosing a file's reader, holding it to the options, and naming the file in its complaints."""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum
from pathlib import Path

import pandas as pd

from pyro_mmlda.data.matrices import Matrix
from pyro_mmlda.io.readers.arrays import read_market, read_npy, read_npz, with_samples_in_rows
from pyro_mmlda.io.readers.delimited import read_delimited
from pyro_mmlda.io.readers.ldac import is_ldac, read_ldac
from pyro_mmlda.io.readers.matlab import read_mat
from pyro_mmlda.io.readers.options import Options, SampleAxis


class Format(Enum):
    DELIMITED = "delimited text"
    LDAC = "lda-c"
    MARKET = "Matrix Market"
    NPY = ".npy"
    NPZ = ".npz"
    MAT = ".mat"

    def takes(self, option: str) -> bool:
        return self in _TEXT_OPTIONS.get(option, Format)


COLLECTIONS = (Format.NPZ, Format.MAT)
"""The formats that can hold several matrices."""

_EXTENSIONS = {
    Format.LDAC: (".ldac", ".lda-c"),
    Format.MARKET: (".mtx", ".mtx.gz", ".mm"),
    Format.NPY: (".npy",),
    Format.NPZ: (".npz",),
    Format.MAT: (".mat",),
}
_TEXT_OPTIONS = {
    "header": [Format.DELIMITED],
    "row_names": [Format.DELIMITED],
    "decimal": [Format.DELIMITED],
    "encoding": [Format.DELIMITED, Format.LDAC],
}


def read_matrix(
    path: str | os.PathLike[str],
    *,
    header: bool | None = None,
    row_names: bool | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    n_features: int | None = None,
    samples: SampleAxis | None = None,
) -> Matrix | pd.DataFrame:
    """Read delimited text, lda-c, Matrix Market, .npy, or a .npz or .mat file of one matrix.

    Text with column or row names gives a DataFrame, a sparse format a CSR array, and anything else
    a NumPy array. `header`, `row_names` and `decimal` settle what delimited text leaves ambiguous,
    and the error says which one is needed. `encoding` is that of text, UTF-8 by default. An option
    that the file's format has no use for is refused.

    `samples="columns"` turns a file that has a column per sample, with its names. `n_features` is
    the width of the result: an lda-c file is padded to it, and any other file must have it.
    """
    path, options = Path(path), Options(header, row_names, decimal, encoding, n_features, samples)
    kind = format_of(path, options)
    with _blaming(path):
        for option, value in options.given.items():
            if not kind.takes(option):
                raise ValueError(
                    f"{option}={value!r} has no meaning in the {kind.value} format. Leave it out."
                )
        if kind in COLLECTIONS:
            matrices = _read_several(path, kind, samples)
            if len(matrices) > 1:
                raise ValueError(f"It holds {list(matrices)}. Use read_modalities.")
            (matrix,) = matrices.values()
        else:
            matrix = with_samples_in_rows(_read_one(path, kind, options), samples)
        if n_features not in (None, matrix.shape[1]):
            raise ValueError(f"It has {matrix.shape[1]} features, not {n_features}.")
        return matrix


def read_modalities(
    path: str | os.PathLike[str], *, samples: SampleAxis | None = None
) -> dict[str, Matrix]:
    """Read every matrix of a .npz or .mat file, by name. Vectors, such as labels, are left out.

    The views in a MATLAB cell array `X` are named "X1", "X2" and so on. `samples` says whether the
    samples are stored in "rows" or "columns"; they are always returned as rows. Without it, those
    of a .npz file are taken to be rows, and the shapes decide for a .mat file.
    """
    path = Path(path)
    kind = format_of(path, Options(samples=samples))
    with _blaming(path):
        if kind not in COLLECTIONS:
            raise ValueError("Only .mat and .npz files hold several matrices. Use read_matrix.")
        return _read_several(path, kind, samples)


def format_of(path: Path, options: Options) -> Format:
    """By its extension or, failing that, by its first line."""
    status = path.stat()  # A missing or forbidden file keeps its usual exception.
    if not stat.S_ISREG(status.st_mode):
        what = "a folder" if path.is_dir() else "a pipe or a device"
        raise ValueError(f"{path}: It is {what}. Name a file.")
    path.open("rb").close()
    if not status.st_size:
        raise ValueError(f"{path}: It is empty.")
    for kind, extensions in _EXTENSIONS.items():
        if path.name.lower().endswith(extensions):
            return kind
    with _blaming(path), path.open(encoding=options.codec) as file:
        return Format.LDAC if is_ldac(file) else Format.DELIMITED


def _read_one(path: Path, kind: Format, options: Options) -> Matrix | pd.DataFrame:
    """The matrix as it is stored."""
    if kind is Format.NPY:
        return read_npy(path)
    if kind is Format.MARKET:
        return read_market(path)
    with path.open(encoding=options.codec) as file:
        if kind is Format.LDAC:
            return read_ldac(file, None if options.samples == "columns" else options.n_features)
        return read_delimited(file, options)


def _read_several(path: Path, kind: Format, samples: SampleAxis | None) -> dict[str, Matrix]:
    matrices = read_mat(path, samples) if kind is Format.MAT else read_npz(path, samples)
    if not matrices:
        raise ValueError("It holds no (rows, features) matrix of real numbers.")
    return matrices


@contextmanager
def _blaming(path: Path) -> Iterator[None]:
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
