"""A modality's rows as points, between which distances mean something."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.random import Generator
from scipy import sparse

from pyro_mmlda.data.matrices import Array, Matrix, dense
from pyro_mmlda.data.rarity import rarity_stress
from pyro_mmlda.start.views import standard_units

_BEND = 2.0


class Points(NamedTuple):
    x: Matrix
    """(rows, features), with 0 in a missing cell."""
    squares: Array
    """Each row's squared length."""
    lengths: Array
    """The tokens behind each, or 1 if the values are not tokens."""
    known: Array | None = None
    """1 in the cells that are not missing, if any is."""

    def distances(self, centres: Array) -> Array:
        """(rows, centres) squared distances to (features, centres)."""
        products = self.x @ centres
        if self.known is None:
            return self.squares[:, None] - 2 * products + np.einsum("fc,fc->c", centres, centres)
        partial = self.squares[:, None] - 2 * products + self.known @ centres**2
        return partial / self.known.mean(1, keepdims=True)

    def gaps(self, others: "Points") -> Array:
        """The squared distance of each row to its counterpart."""
        return self.squares - 2 * (self.x * others.x).sum(1) + others.squares


@dataclass(frozen=True)
class CountFeatures:
    """Square roots in rows of unit length, as in the start."""

    stress: Array
    longest: float
    """The most tokens that rows are known to have, or 0 if the values are not counts."""

    @classmethod
    def of(cls, x: Matrix) -> Self:
        x = sparse.csr_array(x)
        stress = rarity_stress(np.bincount(x.indices, minlength=x.shape[1]), x.shape[0])
        are_counts = (x.data % 1 > 0).sum() < (x.data > 0).sum() / 2
        return cls(stress, are_counts * float(np.quantile(x.sum(1), 0.99)))

    def widened(self, width: int) -> Self:
        """A new feature is as rare as any."""
        n_new = width - len(self.stress)
        return replace(self, stress=np.append(self.stress, [self.stress.max()] * n_new))

    def points(self, matrix: Matrix) -> Points:
        x = sparse.csr_array(matrix, dtype=float, copy=True)
        x.eliminate_zeros()
        rows = np.repeat(np.arange(x.shape[0]), np.diff(x.indptr))
        if self.longest:
            x.data /= self._multiples(x, rows)[rows]
        totals, stress = np.bincount(rows, x.data, x.shape[0]).clip(1e-300), self.stress[x.indices]
        kept = np.minimum(1, self.longest / totals)[rows] if self.longest else 1.0
        # A longer row gets the roots that it would have on average, if it were cut to that length.
        counts = kept * x.data
        roots = counts / np.sqrt(counts + (1 - kept) / (1 + counts / 2))
        norms = np.bincount(rows, counts * stress**2, x.shape[0])
        x.data = (roots * stress / np.sqrt(norms[rows])).astype(np.float32)
        return Points(
            x, (norms > 0) * 1.0, np.where(norms > 0, totals.clip(1, max(1, self.longest)), 0)
        )

    def _multiples(self, x: sparse.csr_array, rows: Array) -> Array:
        """A long row whose counts share a factor has been scaled up, and has no more tokens."""
        factors = np.zeros(x.shape[0], int)
        is_long = (np.bincount(rows, x.data, x.shape[0]) > self.longest)[rows]
        np.gcd.at(factors, rows[is_long], x.data[is_long].round().astype(int))
        return factors.clip(1)

    def shortened(self, matrix: Matrix, cuts: Array, rng: Generator) -> Matrix:
        """Rows with some of their tokens: all at a cut of 0, and about one at a cut of 1."""
        if not self.longest:
            return matrix
        x = sparse.csr_array(matrix, dtype=float, copy=True)
        shares = np.repeat(x.sum(1).clip(1) ** -cuts, np.diff(x.indptr))
        tokens = np.ceil(x.data).astype(int)
        x.data *= rng.binomial(tokens, shares) / tokens.clip(1)
        return x


@dataclass(frozen=True)
class RealFeatures:
    """Standardised values."""

    centre: Array
    unit: Array

    @classmethod
    def of(cls, matrix: Matrix) -> Self:
        centre, unit = standard_units(torch.from_numpy(dense(matrix).astype(float)))
        return cls(centre.numpy(), unit.numpy())

    def widened(self, width: int) -> Self:
        return self  # Only counts can gain features.

    def points(self, matrix: Matrix) -> Points:
        # One wild cell, or a feature that is rarely other than 0, should not outweigh all the rest.
        x = _BEND * np.arcsinh((dense(matrix) - self.centre) / (_BEND * self.unit))
        known, x = ~np.isnan(x), np.nan_to_num(x)
        return Points(x, (x**2).sum(1), np.ones(len(x)), None if known.all() else 1.0 * known)

    def shortened(self, matrix: Matrix, cuts: Array, rng: Generator) -> Matrix:
        return matrix


Features = CountFeatures | RealFeatures
