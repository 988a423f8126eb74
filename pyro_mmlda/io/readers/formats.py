"""The formats, the options that each takes, and which of them a file is in."""

import codecs
import itertools
import re
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum
from pathlib import Path

from pyro_mmlda.io.readers.layout import SAMPLE_LINES
from pyro_mmlda.io.readers.options import Options
from pyro_mmlda.io.readers.single_cell import is_10x
from pyro_mmlda.io.readers.sparse_text import is_docword, is_ldac, is_svmlight
from pyro_mmlda.io.readers.streams import (
    COMPRESSIONS,
    is_compressed,
    open_bytes,
    open_text,
    unpacked_name,
)


class Format(Enum):
    DELIMITED = "delimited text"
    LDAC = "lda-c"
    SVMLIGHT = "svmlight"
    DOCWORD = "UCI docword"
    MARKET = "Matrix Market"
    NPY = ".npy"
    NPZ = ".npz"
    MAT = ".mat"
    XLSX = ".xlsx"
    H5AD = ".h5ad"
    H5MU = ".h5mu"
    TENX = "10x"

    def takes(self, option: str) -> bool:
        return self in _TAKERS[option]


COLLECTIONS = (Format.NPZ, Format.MAT, Format.XLSX, Format.H5AD, Format.H5MU, Format.TENX)
"""The formats that `read_modalities` reads."""

_TABLES = (Format.DELIMITED, Format.XLSX)
_TEXT = (Format.DELIMITED, Format.LDAC, Format.SVMLIGHT, Format.DOCWORD)
_TAKERS = {
    "header": _TABLES,
    "row_names": _TABLES,
    "decimal": _TABLES,
    "encoding": _TEXT,
    "n_features": tuple(Format),
    "samples": (*_TEXT, Format.MARKET, Format.NPY, Format.NPZ, Format.MAT, Format.XLSX),
    "sheet": (Format.XLSX,),
    "zero_based": (Format.SVMLIGHT,),
}
_EXTENSIONS = {
    Format.LDAC: (".ldac", ".lda-c"),
    Format.SVMLIGHT: (".svm", ".svmlight", ".libsvm"),
    Format.MARKET: (".mtx", ".mm"),
    Format.NPY: (".npy",),
    Format.NPZ: (".npz",),
    Format.MAT: (".mat",),
    Format.XLSX: (".xlsx", ".xlsm"),
    Format.H5AD: (".h5ad",),
    Format.H5MU: (".h5mu",),
}
_JUDGED_BYTES = 4096
_JUDGED_LINES = 10_000
_NEVER_IN_TEXT = re.compile(r"[\x00-\x08\x0e-\x19]")


def format_of(path: Path, options: Options) -> Format:
    """By its extension or, failing that, by its first lines."""
    status = path.stat()  # A missing or forbidden file keeps its usual exception.
    if path.is_dir():
        if is_10x(path):
            return Format.TENX
        raise ValueError(f"{path}: It is a folder, with no 10x matrix.mtx in it. Name a file.")
    if not stat.S_ISREG(status.st_mode):
        raise ValueError(f"{path}: It is a pipe or a device. Name a file.")
    path.open("rb").close()
    if not status.st_size:
        raise ValueError(f"{path}: It is empty.")
    with blaming(path):
        for kind, extensions in _EXTENSIONS.items():
            if unpacked_name(path).name.lower().endswith(extensions):
                if is_compressed(path) and kind not in (*_TEXT, Format.MARKET):
                    raise ValueError(f"It is a compressed {kind.value} file. Unpack it first.")
                return kind
        _refuse_binary(path, options)
        return _text_format(path, options)


@contextmanager
def blaming(path: Path) -> Iterator[None]:
    """Name the file in whatever error its contents cause."""
    try:
        yield
    except UnicodeError as error:
        raise ValueError(
            f"{path}: It is not {getattr(error, 'encoding', 'readable')} text. Save it as UTF-8 "
            "CSV, or give its encoding, such as encoding='cp932' or encoding='utf-16'."
        ) from None
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    except ImportError as error:
        raise ImportError(f"{path}: {error}") from None
    except MemoryError:
        raise
    except Exception as error:
        # The libraries meet a damaged file with a dozen kinds of exception.
        raise ValueError(f"{path}: It cannot be read, and may be damaged ({error}).") from error


def _refuse_binary(path: Path, options: Options) -> None:
    with open_bytes(path) as file:
        start = file.read(_JUDGED_BYTES)
    is_utf_16 = start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    if not is_utf_16 and _NEVER_IN_TEXT.search(start.decode(options.codec, "replace")):
        known = [kind.value for kind in _EXTENSIONS if kind.value.startswith(".")]
        raise ValueError(
            "It is a binary file of an unknown format. Save it as CSV or, if it is one of "
            f"{', '.join([*known, *COMPRESSIONS])}, end its name in that."
        )


def _text_format(path: Path, options: Options) -> Format:
    with open_text(path, options.codec) as file:
        filled = filter(None, map(str.strip, itertools.islice(file, _JUDGED_LINES)))
        # Rows of lda-c with nothing in them say nothing of the format.
        lines = list(itertools.islice(itertools.dropwhile("0".__eq__, filled), SAMPLE_LINES))
    if is_svmlight(lines):
        return Format.SVMLIGHT
    if is_ldac(lines):
        return Format.LDAC
    return Format.DOCWORD if is_docword(lines) else Format.DELIMITED
