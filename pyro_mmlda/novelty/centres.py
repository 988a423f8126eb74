"""Where a node's categories lie in one modality, and how far from them its rows usually are."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from numpy.polynomial.polynomial import polyfit, polyval

from pyro_mmlda.data.matrices import Array, dense
from pyro_mmlda.novelty.features import Points

_LEAST_DISTANCE = 0.02
"""As a share of a typical squared length. Known rows may repeat exactly, as a word does."""
_DAMPING = 0.25
"""A row near the mean of all rows is fairly near every category, and yet may be of none."""
_LEAST_SPREAD = 0.002
FAR = 1e20


class Sources(NamedTuple):
    """Rows that are among the sums."""

    points: Points
    members: Array


@dataclass(frozen=True)
class Centres:
    sums: Array
    """(features, categories)."""
    sizes: Array
    unit: float
    """The rows' variance, summed over the features."""

    @classmethod
    def empty(cls, points: Points) -> Self:
        mean = np.asarray(points.x.mean(0))
        variance = float(points.squares.mean() - mean @ mean)
        return cls(
            np.zeros((len(mean), 0), np.float32), np.zeros(0), variance if variance > 1e-6 else 1.0
        )

    def joined(self, points: Points, members: Array) -> Self:
        """With further rows, which may have more features and (rows, categories) memberships."""
        sums, sizes = dense(points.x.T @ members).astype(np.float32), members.sum(0, dtype=float)
        sums[: len(self.sums), : len(self.sizes)] += self.sums
        sizes[: len(self.sizes)] += self.sizes
        return replace(self, sums=sums, sizes=sizes)

    def log_distances(self, points: Points, sources: Sources | None = None) -> Array:
        """(rows, categories), with the rows from which the points come left out of the centres."""
        sizes = np.append(self.sizes, self.sizes.sum())
        centres = np.column_stack([self.sums, self.sums.sum(1)]) / sizes.clip(1).astype(np.float32)
        found = points.distances(centres)
        if sources:
            inside = np.column_stack([sources.members, sources.members.sum(1)])
            sizes = sizes - inside
            # Leaving a row out pushes the centre away from it, and Stewart's theorem does the rest.
            push, whole = inside / sizes.clip(1), sources.points
            gaps, pushed = (
                (0, found)
                if whole is points
                else (points.gaps(whole)[:, None], whole.distances(centres))
            )
            found = (1 + push) * (found + push * pushed) - push * gaps
        # A centre of few rows is itself some way off.
        logs = np.log(found.clip(0) * sizes / (sizes + 1) + _LEAST_DISTANCE * self.unit)
        return np.where(sizes > 0, logs - _DAMPING * logs[:, -1:], np.log(FAR))[:, :-1]


@dataclass(frozen=True)
class Trend:
    """How the log-distance of a known row to its category follows the row's length."""

    means: Array
    spreads: Array
    """Both are polynomials in the logarithm of the length."""
    usual_spread: float

    @classmethod
    def of(cls, log_distances: Array, lengths: Array, usual_length: float) -> Self:
        x = np.log(lengths)
        degree = min(4, len(np.unique(lengths)) - 1, len(x) // 20)
        means = polyfit(x, log_distances, degree)
        # Only the far side matters, and short rows reach much further on the near side.
        gaps = log_distances - polyval(x, means)
        far = gaps >= np.median(gaps)
        spreads = polyfit(x[far], gaps[far], min(degree, len(np.unique(x[far])) - 1))
        usual = max(_LEAST_SPREAD, float(polyval(np.log(usual_length), spreads)))
        return cls(means, spreads, usual)

    def ratios(self, log_distances: Array, lengths: Array) -> Array:
        """Distances as multiples of the usual one, which vary as much at every length."""
        x = np.log(lengths.clip(1))[:, None]
        spreads = polyval(x, self.spreads).clip(max(_LEAST_SPREAD, self.usual_spread / 5))
        scaled = (log_distances - polyval(x, self.means)) * (self.usual_spread / spreads)
        return np.where(is_known(log_distances), np.exp(scaled.clip(-30, np.log(FAR) - 10)), FAR)


def is_known(log_distances: Array) -> Array:
    """False for a category that has no rows to measure from."""
    return log_distances < np.log(FAR) - 1
