"""How rows count in GCCA when some of their views are missing."""

from collections.abc import Iterable

import torch
from torch import Tensor


def paired(observed: Tensor) -> Tensor:
    """A (rows, views) mask without the rows that have under two views, and so relate nothing."""
    return observed & (observed.sum(1, keepdim=True) > 1)


class RowMetric:
    """A matrix F with `F'F = sum(w) J^+` on centred views, applied without being formed.

    `J = sum_m w_m J_m`, where `J_m` centres view m's observed rows and zeroes the others. That is
    `R^(1/2) (I - UU') R^(1/2)`, with R each row's total weight and U only (rows, views).
    """

    def __init__(self, observed: Tensor, weights: Tensor) -> None:
        present = observed.double()
        totals = present @ weights
        scales = totals.rsqrt().where(totals > 0, 0)[:, None]
        thin = scales * present * (weights / present.sum(0).clamp_min(1)).sqrt()
        overlaps, rotation = torch.linalg.eigh(thin.T @ thin)
        roots = (1 - overlaps).clamp_min(0).sqrt()
        # A root of 0 belongs to J's null space, in which centred views have no part.
        self._gains = (1 / (roots * (1 + roots))).where(roots > 1e-6, 0)
        self._basis = thin @ rotation
        self._scales = scales * weights.sum().sqrt()

    def apply(self, matrix: Tensor) -> Tensor:
        return self._inverse_root(self._scales * matrix).to(matrix.dtype)

    def apply_transposed(self, matrix: Tensor) -> Tensor:
        return (self._scales * self._inverse_root(matrix.double())).to(matrix.dtype)

    def gram(self, blocks: Iterable[Tensor]) -> Tensor:
        """`Y'Y` for `Y = F H`, from consecutive blocks of H's rows."""
        first, gram, thin = 0, self._scales.new_zeros(()), self._scales.new_zeros(())
        for block in blocks:
            rows = slice(first, first := first + len(block))
            scaled = self._scales[rows] * block
            gram, thin = gram + scaled.T @ scaled, thin + self._basis[rows].T @ scaled
        squared_gains = self._gains * (2 + self._gains * self._basis.square().sum(0))
        return gram + thin.T * squared_gains @ thin

    def _inverse_root(self, matrix: Tensor) -> Tensor:
        return matrix.addmm(self._basis * self._gains, self._basis.T @ matrix)
