"""Blei's lda-c format: a line per row, as `<number of pairs> <feature>:<count> ...`.

scikit-learn's svmlight reader would refuse its unsorted features, and names no line.
"""

import re
from array import array
from typing import TextIO

import numpy as np
from scipy import sparse

from pyro_mmlda.io.readers.limits import check_shape

_FIRST_PAIR = re.compile(r"\s*[-+]?\d+\s+\d+:\d[\d.]*(\s|$)")
_PAIR = r"[0-9]{1,18}:[0-9]+(?:\.[0-9]*)?(?:[eE][-+]?[0-9]+)?"
_ROW = re.compile(rf"[0-9]+(?:\s+{_PAIR})*+")


def is_ldac(file: TextIO) -> bool:
    """Whether the first row with anything in it has pairs. Rewinds the file."""
    line = next((line for line in file if line.strip() not in ("", "0")), "")
    file.seek(0)
    return bool(_FIRST_PAIR.match(line))


def read_ldac(file: TextIO, n_features: int | None) -> sparse.csr_array:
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
                "first number is a class, use sklearn.datasets.load_svmlight_file."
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
