"""Which rows a fit learns from, and which it holds out."""

from collections.abc import Mapping

import numpy as np
import torch

from pyro_mmlda.data.matrices import Array
from pyro_mmlda.data.multimodal import MultimodalData

_HELD_OUT_ROWS = 100, 4096
"""Fewer are too noisy to judge by, and more tell nothing new."""


def observed_mask(data: MultimodalData) -> Array:
    """(rows, views) booleans."""
    return np.stack(list(data.observed.values()), 1)


def paired_rows(masks: Mapping[str, Array], n_components: int, role: str = "X") -> Array:
    """A mask of the rows that have two views or more, of which each view must have enough."""
    observed = np.stack(list(masks.values()), 1)
    rows = observed.sum(1) > 1
    n_paired, least = observed[rows].sum(0), _least_rows(n_components)
    if (n_paired < least).any():
        # A rare view leaves its partners short of pairs too, and is the one to mend.
        rarest = min(np.flatnonzero(n_paired < least), key=lambda view: observed[:, view].sum())
        raise ValueError(
            f"{n_components} components need at least {least} rows in which a view is observed "
            f"with another, but {role} has {n_paired[rarest]} for {list(masks)[rarest]!r}."
        )
    return rows


def paired_part(
    data: MultimodalData, names: list[str], n_components: int, role: str
) -> MultimodalData:
    """The rows that pair views, of data that must have all the named views."""
    if list(data.matrices) != names:
        raise ValueError(f"{role} needs {names}, not {list(data.matrices)}.")
    return data[paired_rows(data.observed, n_components, role)]


def hold_out(rows: MultimodalData, share: float, n_components: int) -> Array:
    """A random mask of the rows to hold out."""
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
    remaining = {name: mask[~held] for name, mask in rows.observed.items()}
    paired_rows(remaining, n_components, "the part of X that is not held out")
    return held


def _least_rows(n_components: int) -> int:
    """Centring uses up one row, and a deep fit trains up to two spare components."""
    return n_components + 3
