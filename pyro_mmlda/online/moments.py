"""One modality's rows as points, and each category's mean and scatter among them."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

from pyro_mmlda.data.matrices import Array

TINY = 1e-12


@dataclass(frozen=True)
class Points:
    """Rows as a linear encoder sees them: roots of frequencies, or standardised real values."""

    x: Any
    """(rows, features), sparse for counts, with 0 for whatever is missing."""
    seen: Array
    tokens: Array
    """Each row's weighted total. It is 0 for real values."""
    known: Array | None = None
    """For real values, (rows, features): 1 unless the cell is missing."""

    @classmethod
    def of_counts(cls, counts: sparse.csr_array, weights: Array) -> "Points":
        totals = counts.sum(1, dtype=float)
        roots = np.sqrt(counts.data / np.repeat(totals + TINY, np.diff(counts.indptr)))
        x = sparse.csr_array((roots, counts.indices, counts.indptr), counts.shape)
        return cls(x, totals > 0, totals * weights)

    @classmethod
    def of_reals(cls, standard: Array, seen: Array) -> "Points":
        known = ~np.isnan(standard) & seen[:, None]
        x = np.where(known, standard, 0).astype(float)
        return cls(x, seen, np.zeros(len(seen)), known.astype(float))

    @classmethod
    def absent(cls, n_rows: int, width: int, are_counts: bool) -> "Points":
        if are_counts:
            return cls.of_counts(sparse.csr_array((n_rows, width)), np.ones(n_rows))
        return cls.of_reals(np.zeros((n_rows, width)), np.zeros(n_rows, bool))

    @property
    def are_counts(self) -> bool:
        return self.known is None

    def squares(self) -> Any:
        return self.x.power(2) if self.are_counts else self.x**2

    def over_known(self, by_feature: Array) -> Array:
        """(rows, columns): each row's sum of (features, columns) over the features that it has."""
        if self.known is None:
            return self.seen[:, None] * by_feature.sum(0)
        return self.known @ by_feature

    def filled(self, members: Array, means: Array) -> Any:
        """`x`, with each missing cell at the mean of its row's category."""
        return self.x if self.known is None else self.x + (1 - self.known) * (members @ means)

    def __getitem__(self, rows: Array) -> "Points":
        known = None if self.known is None else self.known[rows]
        return Points(self.x[rows], self.seen[rows], self.tokens[rows], known)


@dataclass(frozen=True)
class Moments:
    """What is kept of a modality's points, by category."""

    sizes: Array
    """The rows that had the modality."""
    tokens: Array
    means: Array
    scatters: Array
    """(categories, features): the sums of squares about the means."""
    presence: Array
    """(features,): the rows in which each count was not 0."""

    @classmethod
    def empty(cls, size: int, width: int) -> "Moments":
        return cls(*map(np.zeros, [(size,), (size,), (size, width), (size, width), (width,)]))

    def joined(self, points: Points, members: Array) -> "Moments":
        """With these rows, weighted by (rows, categories) `members`, which may add categories."""
        old = self.padded(members.shape[1], points.x.shape[1])
        members = members * points.seen[:, None]
        added = members.sum(0)
        sums, squares = (points.x.T @ members).T, (points.squares().T @ members).T
        presence = old.presence
        if points.known is None:
            presence = presence + points.x.sign().T @ members.sum(1)
        elif (holes := members.T @ (1 - points.known)).any():
            # A missing cell counts as a typical value of its category.
            known_rows = old.sizes[:, None] + added[:, None] - holes + TINY
            typical = (old.sizes[:, None] * old.means + sums) / known_rows
            spread = old.scatters + old.sizes[:, None] * old.means**2 + squares
            sums, squares = sums + holes * typical, squares + holes * spread / known_rows
        sizes = old.sizes + added
        gaps = sums - added[:, None] * old.means
        moves = gaps / (sizes[:, None] + TINY)
        scatters = old.scatters + squares - old.means * (sums + gaps) - gaps * moves
        tokens = old.tokens + points.tokens @ members
        return Moments(sizes, tokens, old.means + moves, scatters.clip(min=0), presence)

    def padded(self, size: int, width: int) -> "Moments":
        """With further categories that have no rows, and further counts that were always 0."""
        return Moments(
            padded(self.sizes, size),
            padded(self.tokens, size),
            padded(self.means, size, width),
            padded(self.scatters, size, width),
            padded(self.presence, width),
        )


def padded(array: Array, *shape: int) -> Array:
    """`array` in the first corner of zeros of this shape."""
    if array.shape == shape:
        return array
    larger = np.zeros(shape)
    larger[tuple(map(slice, array.shape))] = array
    return larger
