"""Clusters of points: too many at first, and then merged, which escapes k-means's poor optima."""

import math

import numpy as np
import torch
from torch import Generator, Tensor

from pyro_mmlda.data.matrices import Array
from pyro_mmlda.start.one_hot import as_members, largest

_LLOYD_STEPS = 20
_TRIALS = 4
_SPARE_CLUSTERS = 10
_SEEDING_ROUNDS = 64
_ROUNDING = 1e-6


def cluster(
    points: Tensor, n_clusters: int, generator: Generator, n_restarts: int
) -> tuple[Tensor, list[Tensor]]:
    """The best one-hot memberships of several tries, and the finer clusters that began each."""
    n_fine = min(2 * n_clusters + _SPARE_CLUSTERS, len(points))
    fine = [_scatter(points, n_fine, generator) for _ in range(n_restarts)]
    merged = (merge_nearest(points, members, n_clusters) for members in fine)
    tries = [_settle(points, largest(members), members.shape[1]) for members in merged]
    # Tries that differ only in their numbering tie, and rounding must not choose between them.
    merits = np.array([_explained(points, members) for members in tries])
    return tries[int(np.argmax(merits >= (1 - _ROUNDING) * merits.max()))], fine


def merge_nearest(points: Tensor, members: Tensor, n_clusters: int) -> Tensor:
    sums = members.T @ points
    return merge(members, sums @ sums.T, members.sum(0), n_clusters)


def _scatter(points: Tensor, n_clusters: int, generator: Generator) -> Tensor:
    """One-hot memberships by greedy k-means++, whose far seeds give a rare class its own."""
    lengths, across = points.square().sum(1), points.T.contiguous()
    seeds, errors = [], torch.full_like(lengths, 4 * float(lengths.max()))
    # Many seeds seldom get in each other's way, so they are drawn several at a time.
    n_at_once = math.ceil(n_clusters / _SEEDING_ROUNDS)
    for done in range(0, n_clusters, n_at_once):
        size, cumulative = min(n_at_once, n_clusters - done), (errors.double() + 1e-12).cumsum(0)
        draws = torch.rand(size * _TRIALS, generator=generator).to(points.device) * cumulative[-1]
        trials = torch.searchsorted(cumulative, draws).clamp_max(len(points) - 1)
        distances = torch.addmm(lengths + lengths[trials, None], points[trials], across, alpha=-2)
        outcomes = distances.clamp_min_(0).minimum(errors)
        best = outcomes.sum(1).view(size, _TRIALS).argmin(1)
        best += _TRIALS * torch.arange(size, device=points.device)
        seeds.append(trials[best])
        errors = outcomes[best].amin(0)
    return _settle(points, _nearest(points, points[torch.cat(seeds)]), n_clusters, n_steps=5)


def _settle(points: Tensor, own: Tensor, n_clusters: int, n_steps: int = _LLOYD_STEPS) -> Tensor:
    """One-hot memberships after Lloyd's steps from each row's `own`. An empty cluster stays so."""
    for _ in range(n_steps):
        sizes = own.bincount(minlength=n_clusters)[:, None]
        sums = points.new_zeros(n_clusters, points.shape[1]).index_add_(0, own, points)
        moved = _nearest(points, (sums / sizes).where(sizes > 0, 1e6))
        if moved.equal(own):
            break
        own = moved
    return as_members(own, n_clusters)


def halve(points: Tensor, members: Tensor) -> Tensor:
    """Split every cluster by a 2-means that begins at its centre and its farthest point."""

    def centres(of: Tensor) -> Tensor:
        return of.T @ points / of.sum(0).clamp_min(1)[:, None]

    inner = centres(members)
    outer = points[largest((torch.cdist(points, inner) * members).T)]
    for _ in range(3):
        far = members * (torch.cdist(points, outer) < torch.cdist(points, inner))
        inner, outer = centres(members - far), centres(far)
    return torch.cat([members - far, far], 1)


def _explained(points: Tensor, members: Tensor) -> float:
    """The sum of squares that the clusters' means account for, which k-means raises."""
    return float(((members.T @ points).square().sum(1) / members.sum(0).clamp_min(1)).sum())


def merge(members: Tensor, links: Tensor, masses: Tensor, n_clusters: int) -> Tensor:
    """Join pairs of clusters, each time keeping the sum of `links[c, c] / masses[c]` highest.

    For the products of the clusters' sums over their sizes, that is Ward's method. For a graph's
    edges over their degrees, it lowers the normalised cut.
    """
    # On the host, since each merger is a few small steps that wait for the last.
    between, mass = (
        links.numpy(force=True).astype(float),
        masses.numpy(force=True) + np.float64(1e-9),
    )
    groups, is_open = np.arange(size := len(mass)), np.ones(size, bool)

    def gains_of(some: Array) -> Array:
        within = between.diagonal()
        joined = (within + within[some, None] + 2 * between[some]) / (mass + mass[some, None])
        gains = joined - within / mass - (within / mass)[some, None]
        return np.where(is_open & (np.arange(size) != some[:, None]), gains, -np.inf)

    # A pair's gain changes only with its own clusters, so each remembers its best partner.
    partners, best, stale = np.zeros(size, int), np.zeros(size), np.arange(size)
    for _ in range(size - n_clusters):
        gains = gains_of(stale)
        partners[stale], best[stale] = gains.argmax(1), gains.max(1)
        kept, lost = sorted((first := best.argmax(), partners[first]))
        between[kept] += between[lost]
        between[:, kept] += between[:, lost]
        mass[kept] += mass[lost]
        is_open[lost], best[lost], groups[groups == lost], partners[kept] = (
            False,
            -np.inf,
            kept,
            lost,
        )
        stale = np.flatnonzero(is_open & ((partners == kept) | (partners == lost)))
    numbers = torch.from_numpy(np.unique(groups, return_inverse=True)[1]).to(members.device)
    joined = as_members(numbers[largest(members)], int(is_open.sum())).to(members)
    return joined * members.sum(1, keepdim=True)


def _nearest(points: Tensor, centres: Tensor) -> Tensor:
    return largest(torch.addmm(centres.square().sum(1), points, centres.T, beta=-1, alpha=2))
