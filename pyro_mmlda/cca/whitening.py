"""Centring and whitening one view, at any scale and any rank."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import solve_triangular

_LEAST_JITTER = {torch.float64: 1e-12, torch.float32: 1e-7}
"""As a share of each variance: enough that collinear columns' rounding errors stay unseen."""


class Whitened(NamedTuple):
    """A centred view H as `scores = H A`, where `A'(H'H + penalty I)A = I`.

    A is found in float64. The scores are well conditioned, so they return to `dtype`.
    """

    scores: Tensor
    cholesky: Tensor
    units: Tensor

    def loadings(self, directions: Tensor) -> Tensor:
        """`A @ directions`: the weights on H's columns that give `scores @ directions`."""
        solved = solve_triangular(self.cholesky.T, directions.double(), upper=True)
        return (solved / self.units[:, None]).to(directions.dtype)


def whiten(
    view: Tensor, penalty: float, dtype: torch.dtype, observed: Tensor | None = None
) -> Whitened:
    """Whiten a (rows, columns) view on its observed rows. The others score 0."""
    # Shifting by a row first leaves a constant column exactly 0, which its mean may not.
    origin = view[0] if observed is None else view[observed.byte().argmax()]
    centred = centre(view.double() - origin, observed)
    # In these units no square overflows or underflows.
    units = centred.abs().amax(0).clamp_min(math.sqrt(penalty))
    units.masked_fill_(units == 0, 1)
    centred /= units
    gram = centred.T @ centred
    squares = gram.diagonal()
    squares *= 1 + _LEAST_JITTER[working_dtype([view])]
    squares += (math.sqrt(penalty) / units).square()
    squares.masked_fill_(squares == 0, 1)
    # No error is raised for NaN, so that a diverging fit is reported as such by its loop.
    cholesky = torch.linalg.cholesky_ex(gram).L
    scores = solve_triangular(cholesky.T, centred, upper=True, left=False)
    return Whitened(scores.to(dtype), cholesky, units)


def centre(matrix: Tensor, observed: Tensor | None) -> Tensor:
    """Subtract the mean of the observed rows, and zero the others, whatever they hold."""
    if observed is None:
        return matrix - matrix.mean(0)
    matrix = matrix.where(observed[:, None], 0)
    return (matrix - matrix.sum(0) / observed.sum().clamp_min(1)) * observed[:, None]


def working_dtype(views: Sequence[Tensor]) -> torch.dtype:
    """The views' own precision, but never half, in which nothing can be decomposed."""
    return torch.float64 if any(view.dtype == torch.float64 for view in views) else torch.float32
