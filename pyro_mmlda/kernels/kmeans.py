"""A k-means that escapes poor optima, because a fit ends close to where it starts.

Hartigan's single-point moves settle in better optima than Lloyd's steps when there are few rows
in many dimensions. Moving one centre elsewhere, and keeping the move if it helps, mends merged
and split clusters far sooner than restarting does.
"""

import numpy as np

from pyro_mmlda.data.matrices import Array
from pyro_mmlda.kernels.compiling import kernel

_MAX_SWAPS = 120
_MAX_PASSES = 30
_DISTANCE_BUDGET = 12_000_000
"""Swaps stop after this many point-to-centre distances, so that large inputs stay quick."""


def find_centres(points: Array, n_clusters: int, rng: np.random.Generator) -> Array:
    """Centres for float32 `points`, of which there must be at least `n_clusters`."""
    centres = points[rng.choice(len(points), n_clusters, replace=False)]
    errors = np.empty(len(points))
    passes = _settle(points, centres, errors)
    for _ in range(_MAX_SWAPS):
        if passes * len(points) * n_clusters > _DISTANCE_BUDGET:
            break
        cumulative = errors.cumsum()
        outlier = cumulative.searchsorted(rng.random() * cumulative[-1])
        moved, moved_errors = centres.copy(), np.empty_like(errors)
        moved[rng.integers(n_clusters)] = points[outlier]
        passes += _settle(points, moved, moved_errors)
        if moved_errors.sum() < cumulative[-1]:
            centres, errors = moved, moved_errors
    return centres


@kernel
def _settle(points: Array, centres: Array, errors: Array) -> int:
    """Improve `centres` in place, fill in each point's squared error, and count the passes."""
    n_points, n_clusters = len(points), len(centres)
    labels = np.zeros(n_points, np.int64)
    sizes = np.zeros(n_clusters, np.float32)
    for i in range(n_points):
        errors[i] = _distance(points[i], centres[0])
        for other in range(1, n_clusters):
            distance = _distance(points[i], centres[other])
            if distance < errors[i]:
                errors[i], labels[i] = distance, other
    for i in range(n_points):
        _move(points[i], 1.0, centres, sizes, labels[i])
    passes, moves = 1, n_points
    while moves > n_points // 200 and passes < _MAX_PASSES:
        passes, moves = passes + 1, 0
        for i in range(n_points):
            home = best = labels[i]
            if sizes[home] == 1:
                continue
            least = _distance(points[i], centres[home]) * sizes[home] / (sizes[home] - 1)
            for other in range(n_clusters):
                cost = _distance(points[i], centres[other]) * sizes[other] / (sizes[other] + 1)
                if cost < least and other != home:
                    least, best = cost, other
            if best != home:
                _move(points[i], -1.0, centres, sizes, home)
                _move(points[i], 1.0, centres, sizes, best)
                labels[i] = best
                moves += 1
    for i in range(n_points):
        errors[i] = _distance(points[i], centres[labels[i]])
    return passes


@kernel
def _move(point: Array, sign: float, centres: Array, sizes: Array, cluster: int) -> None:
    """Add a point to a cluster's running mean, or take it out."""
    sizes[cluster] += sign
    share = np.float32(sign / sizes[cluster])
    for dim in range(len(point)):
        centres[cluster, dim] += share * (point[dim] - centres[cluster, dim])


@kernel
def _distance(a: Array, b: Array) -> np.float32:
    total = np.float32(0)
    for dim in range(len(a)):
        gap = a[dim] - b[dim]
        total += gap * gap
    return total
