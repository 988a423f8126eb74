"""Which rows a fit learns from, and which it holds out."""

import numpy as np
import torch

from pyro_mmlda.data.matrices import Array
from pyro_mmlda.data.multimodal import MultimodalData

_HELD_OUT_ROWS = 100, 4096
"""Fewer are too noisy to judge by, and more tell nothing new."""


def observed_mask(data: MultimodalData) -> Array:
    """(rows, views) booleans."""
    return np.stack(list(data.observed.values()), 1)


def paired_rows(data: MultimodalData, n_components: int, role: str = "X") -> Array:
    """A mask of the rows that have two views or more, of which each view must have enough."""
    observed = observed_mask(data)
    rows = observed.sum(1) > 1
    for name, count in zip(data.observed, observed[rows].sum(0), strict=True):
        if count < _least_rows(n_components):
            raise ValueError(
                f"{n_components} components need at least {_least_rows(n_components)} rows in "
                f"which a view is observed with another, but {role} has {count} for {name!r}."
            )
    return rows


def hold_out(
    rows: MultimodalData, given: MultimodalData | None, share: float, n_components: int
) -> tuple[MultimodalData, MultimodalData]:
    """Training and held-out rows: `rows` and `given` or, without that, a random split."""
    if given is not None:
        if list(given.matrices) != list(rows.matrices):
            raise ValueError(f"validation needs {list(rows.matrices)}, not {list(given.matrices)}.")
        return rows, given[paired_rows(given, n_components, "validation")]
    least, (enough, most) = _least_rows(n_components), _HELD_OUT_ROWS
    if len(rows) < 2 * least:
        raise ValueError(
            f"{n_components} components need at least {2 * least} rows, of which {least} are "
            f"held out, but X has {len(rows)} with two views or more."
        )
    n_held = max(least, min(enough, len(rows) // 4), min(most, round(share * len(rows))))
    # Every k-th row in order of which views it has, so that both parts get each pattern.
    shuffled = torch.randperm(len(rows)).numpy()
    order = shuffled[np.lexsort(observed_mask(rows)[shuffled].T)]
    held = np.zeros(len(rows), bool)
    held[order[(2 * np.arange(n_held) + 1) * len(rows) // (2 * n_held)]] = True
    training = rows[~held]
    paired_rows(training, n_components, "the part of X that is not held out")
    return training, rows[held]


def _least_rows(n_components: int) -> int:
    """Centring uses up one row, and a deep fit trains up to two spare components."""
    return n_components + 3
