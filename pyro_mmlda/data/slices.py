"""Cutting consecutive rows into parts whose sizes differ by at most one, so that none is short."""

import itertools
import math


def even_slices(rows: slice, size: int) -> list[slice]:
    """As few parts as possible of at most `size`."""
    n_rows = rows.stop - rows.start
    return [rows] if n_rows <= size else split_evenly(rows, math.ceil(n_rows / size))


def split_evenly(rows: slice, n_parts: int) -> list[slice]:
    """The longer parts come first."""
    least, n_longer = divmod(rows.stop - rows.start, n_parts)
    edges = [rows.start + part * least + min(part, n_longer) for part in range(n_parts + 1)]
    return [slice(*pair) for pair in itertools.pairwise(edges)]
