"""A bounded sample of the rows, from which a fit of any size can start."""

import copy

import numpy as np
import torch
from scipy import sparse

from pyro_mmlda.data import processes
from pyro_mmlda.data.matrices import Array, Matrix
from pyro_mmlda.data.multimodal import MultimodalData

MAX_ROWS = 20_000
_MIN_ROWS = 1000
_MAX_ENTRIES = 16_000_000


def sample_rows(data: MultimodalData, n_entries: int) -> Array:
    """Sorted, random positions, among which even a rare modality is well represented."""
    size = min(MAX_ROWS, max(_MIN_ROWS, _MAX_ENTRIES * len(data) // max(n_entries, 1)))
    order = torch.randperm(len(data)).numpy()
    of_each = [order[mask[order]][: size // 10] for mask in data.observed.values()]
    return np.unique(np.concatenate([order[:size], *of_each]))


def collect(data: MultimodalData, rows: Array) -> MultimodalData:
    """The rows at sorted positions, in memory. Each process reads those that are its own."""
    parts = processes.read_rows(len(data), lambda own: data[processes.within(own, rows)])
    whole = copy.copy(parts[0])
    whole.matrices = {name: _stack([p.matrices[name] for p in parts]) for name in data.matrices}
    whole.observed = {name: mask[rows] for name, mask in data.observed.items()}
    whole.index = None
    return whole


def _stack(parts: list[Matrix]) -> Matrix:
    return sparse.vstack(parts, "csr") if sparse.issparse(parts[0]) else np.concatenate(parts)
