"""The correlation that views' variates reach."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import normalize

LEAST_SHARED_ROWS = 3
"""Two rows always correlate perfectly."""


def mean_correlations(variates: Sequence[Tensor], observed: Tensor) -> Tensor:
    """Each component's Pearson correlation, averaged over the pairs of views that share rows."""
    pairs = [
        (_unit_columns(variates[a][both]) * _unit_columns(variates[b][both])).sum(0)
        for a, b in itertools.combinations(range(len(variates)), 2)
        if (both := observed[:, a] & observed[:, b]).sum() >= LEAST_SHARED_ROWS
    ]
    if not pairs:
        raise ValueError(
            f"A correlation needs 2 views that share {LEAST_SHARED_ROWS} rows, but the "
            f"{len(variates)} here have {observed.sum(0).tolist()} rows and share fewer."
        )
    return torch.stack(pairs).mean(0).clamp(-1, 1)


def _unit_columns(matrix: Tensor) -> Tensor:
    shifted = matrix - matrix[0]  # Leaves a constant column exactly 0.
    return normalize(shifted - shifted.mean(0), dim=0, eps=torch.finfo(matrix.dtype).tiny)
