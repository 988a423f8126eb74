"""The sizes beyond which a file is refused, before memory is taken for it."""

import math
from collections.abc import Sequence

MAX_VALUES = 250_000_000
"""Stored values in one file: 2 GB as float64."""
MAX_SIDE = 20_000_000
"""Rows or columns. A sparse matrix costs memory for these even when it is empty."""
MAX_UNPACKED = 4_000_000_000
"""Bytes of text from a compressed file or a workbook."""
MAX_LINE = 50_000_000
"""Bytes in one line of compressed text. A line is held in memory whole."""


def check_values(n_values: int) -> None:
    if n_values > MAX_VALUES:
        raise ValueError(f"It declares {n_values:,} values, beyond the limit of {MAX_VALUES:,}.")


def check_shape(shape: Sequence[int], n_stored: int | None = None) -> None:
    """`n_stored` is the number of entries of a sparse matrix."""
    sides = [int(side) for side in shape]
    check_values(math.prod(sides) if n_stored is None else n_stored)
    if max(sides, default=0) > MAX_SIDE:
        raise ValueError(
            f"It declares a shape of {tuple(sides)}, beyond the limit of {MAX_SIDE:,} a side."
        )


def check_unpacked(n_bytes: int, line_length: int = 0) -> None:
    if n_bytes > MAX_UNPACKED:
        raise ValueError(f"It unpacks to a size beyond the limit of {MAX_UNPACKED:,} bytes.")
    if line_length > MAX_LINE:
        raise ValueError(f"It unpacks to a line beyond the limit of {MAX_LINE:,} bytes.")
