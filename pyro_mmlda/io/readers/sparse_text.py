"""Text formats that list only the non-zeros: lda-c, svmlight and UCI's docword."""

import io
import itertools
import re
from array import array
from collections.abc import Sequence
from typing import TextIO

import numpy as np
from scipy import sparse

from pyro_mmlda.io.readers.limits import check_shape, check_values
from pyro_mmlda.io.readers.streams import running_count

_FIRST_PAIR = re.compile(r"\s*[-+]?\d+\s+\d+:\d[\d.]*(\s|$)")
_PAIR = r"[0-9]{1,18}:[0-9]+(?:\.[0-9]*)?(?:[eE][-+]?[0-9]+)?"
_ROW = re.compile(rf"[0-9]+(?:\s+{_PAIR})*+")
_NUMBER = r"[-+]?(?:\d++\.?\d*+|\.\d+)(?:[eE][-+]?\d+)?"
_SVMLIGHT_ROW = re.compile(rf"{_NUMBER}(?:,{_NUMBER})*+(?:\s+(?:qid|\d+):{_NUMBER})*+")
_DOCWORD_START = re.compile(r"(?:\d+\n){3}\d+[ \t]+\d+[ \t]+[\d.]+")
_DOCWORD_ENTRY = np.dtype([("row", int), ("column", int), ("count", float)])


def is_ldac(lines: Sequence[str]) -> bool:
    return bool(lines and _FIRST_PAIR.match(lines[0]))


def is_svmlight(lines: Sequence[str]) -> bool:
    """Whether these first lines have pairs, and most do not announce how many, as lda-c does."""
    rows = [row for line in lines if (row := line.partition("#")[0].strip())]
    filled = [row for row in rows if ":" in row]
    n_counted = sum(row.split(maxsplit=1)[0] == str(row.count(":")) for row in filled)
    return 2 * n_counted < len(filled) and all(map(_SVMLIGHT_ROW.fullmatch, rows))


def is_docword(lines: Sequence[str]) -> bool:
    return bool(_DOCWORD_START.fullmatch("\n".join(lines[:4])))


def read_ldac(file: TextIO, n_features: int | None) -> sparse.csr_array:
    """A line per row, as `<number of pairs> <feature>:<count> ...`.

    scikit-learn's svmlight reader would refuse its unsorted features, and names no line.
    """
    _check_pairs(file)
    features, counts, ends = array("q"), array("d"), array("q", [0])
    for number, line in enumerate(map(str.strip, file), 1):
        if not line:
            continue
        if not _ROW.fullmatch(line):
            raise ValueError(
                f"Line {number} is not in the lda-c form '<number of pairs> <feature>:<count> ...'."
            )
        declared, *pairs = line.replace(":", " ").split()
        if 2 * int(declared) != len(pairs):
            raise ValueError(
                f"Line {number} announces {declared} pairs, but has {len(pairs) // 2}. If the "
                "first number is a class, it is an svmlight file: end its name in .svm."
            )
        row = [int(feature) for feature in pairs[::2]]
        if n_features is not None and max(row, default=0) >= n_features:
            raise ValueError(
                f"Line {number} has feature {max(row)}, but there are only {n_features}, "
                "numbered from 0."
            )
        features.extend(row)
        counts.extend(map(float, pairs[1::2]))
        ends.append(len(features))
    shape = len(ends) - 1, n_features or int(np.max(features, initial=-1)) + 1
    if 0 in shape:
        raise ValueError("It holds no counts.")
    check_shape(shape, len(counts))
    matrix = sparse.csr_array((np.array(counts), np.array(features), np.array(ends)), shape)
    matrix.sum_duplicates()
    return matrix


def read_svmlight(
    file: TextIO, n_features: int | None, zero_based: bool | None
) -> sparse.csr_array:
    """A line per row, as `<label> <feature>:<value> ...`. The labels are left out."""
    from sklearn.datasets import load_svmlight_file  # Slow to import, and seldom needed.

    _check_pairs(file)
    base = "auto" if zero_based is None else bool(zero_based)
    content = io.BytesIO(file.read().encode())
    try:
        matrix, _ = load_svmlight_file(content, multilabel=True, zero_based=base)
    except ValueError as error:
        # The parser takes a line at a time, so it stopped just after the faulty one.
        number = content.getvalue().count(b"\n", 0, content.tell() - 1) + 1
        raise ValueError(
            f"Line {number} is not in the svmlight form '<label> <feature>:<value> ...' ({error})."
        ) from None
    if n_features is not None and matrix.shape[1] < n_features:
        matrix.resize(matrix.shape[0], n_features)
    return sparse.csr_array(matrix)


def read_docword(file: TextIO) -> sparse.coo_array:
    """The numbers of documents, words and entries, then lines of `<document> <word> <count>`."""
    lines = filter(str.strip, file)
    n_rows, n_columns, n_entries = map(int, itertools.islice(lines, 3))
    check_shape((n_rows, n_columns), n_entries)
    try:
        entries = np.loadtxt(itertools.islice(lines, n_entries + 1), _DOCWORD_ENTRY, ndmin=1)
    except ValueError as error:
        raise ValueError(f"An entry is not '<document> <word> <count>' ({error}).") from None
    if len(entries) != n_entries:
        found = "more" if len(entries) > n_entries else f"{len(entries):,}"
        raise ValueError(f"It announces {n_entries:,} entries, but has {found}.")
    rows, columns = entries["row"] - 1, entries["column"] - 1
    is_outside = (rows < 0) | (rows >= n_rows) | (columns < 0) | (columns >= n_columns)
    for row, column, _ in entries[is_outside][:1]:
        raise ValueError(
            f"It has an entry for document {row} and word {column}, but announces {n_rows} "
            f"documents and {n_columns} words, which are numbered from 1."
        )
    return sparse.coo_array((entries["count"], (rows, columns)), (n_rows, n_columns))


def _check_pairs(file: TextIO) -> None:
    for n_pairs in running_count(file, ":"):
        check_values(n_pairs)
    for n_lines in running_count(file, "\n"):
        check_shape([n_lines])
    file.seek(0)
