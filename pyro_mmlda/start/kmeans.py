"""Clusters of points: too many at first, and then merged, which escapes k-means's poor optima."""

import torch
from torch import Generator, Tensor
from torch.nn.functional import one_hot

_LLOYD_STEPS = 20
_TRIALS = 4
_SPARE_CLUSTERS = 10


def cluster(
    points: Tensor, n_clusters: int, generator: Generator, n_restarts: int
) -> tuple[Tensor, list[Tensor]]:
    """The best one-hot memberships of several tries, and the finer clusters that began each."""
    n_fine = min(2 * n_clusters + _SPARE_CLUSTERS, len(points))
    fine = [_scatter(points, n_fine, generator) for _ in range(n_restarts)]
    tries = [_settle(points, merge_nearest(points, members, n_clusters)) for members in fine]
    return max(tries, key=lambda members: _explained(points, members)), fine


def merge_nearest(points: Tensor, members: Tensor, n_clusters: int) -> Tensor:
    sums = members.T @ points
    return merge(members, sums @ sums.T, members.sum(0), n_clusters)


def _scatter(points: Tensor, n_clusters: int, generator: Generator) -> Tensor:
    """One-hot memberships by greedy k-means++, whose far seeds give a rare class its own."""
    lengths = points.square().sum(1)
    seeds, errors = [], torch.full_like(lengths, 4 * float(lengths.max()))
    for _ in range(n_clusters):
        cumulative = (errors.double() + 1e-12).cumsum(0)
        draws = torch.rand(_TRIALS, generator=generator, device=points.device) * cumulative[-1]
        trials = torch.searchsorted(cumulative, draws).clamp_max(len(points) - 1)
        distances = torch.addmm(lengths + lengths[trials, None], points[trials], points.T, alpha=-2)
        outcomes = distances.clamp_min(0).minimum(errors)
        best = outcomes.sum(1).argmin()
        seeds.append(trials[best])
        errors = outcomes[best]
    return _settle(points, _assign(points, points[torch.stack(seeds)]), n_steps=5)


def _settle(points: Tensor, members: Tensor, n_steps: int = _LLOYD_STEPS) -> Tensor:
    """Lloyd's steps. An empty cluster stays empty."""
    for _ in range(n_steps):
        sizes = members.sum(0)[:, None]
        moved = _assign(points, (members.T @ points / sizes).where(sizes > 0, 1e6))
        if moved.equal(members):
            break
        members = moved
    return members


def halve(points: Tensor, members: Tensor) -> Tensor:
    """Split every cluster by a 2-means that begins at its centre and its farthest point."""

    def centres(of: Tensor) -> Tensor:
        return of.T @ points / of.sum(0).clamp_min(1)[:, None]

    inner = centres(members)
    outer = points[(torch.cdist(points, inner) * members).argmax(0)]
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
    links, masses, size = links.double(), masses.double() + 1e-9, len(masses)
    groups, closed = torch.arange(size, device=links.device), torch.eye(size).to(links).bool()
    for _ in range(size - n_clusters):
        within = links.diagonal()
        joined = (within + within[:, None] + 2 * links) / (masses + masses[:, None])
        gains = joined - within / masses - (within / masses)[:, None]
        kept, lost = divmod(int(gains.masked_fill_(closed, -torch.inf).argmax()), size)
        links[kept] += links[lost]
        links[:, kept] += links[:, lost]
        masses[kept] += masses[lost]
        closed[lost] = closed[:, lost] = True
        groups[groups == lost] = kept
    return members @ one_hot(groups.unique(return_inverse=True)[1]).to(members)


def _assign(points: Tensor, centres: Tensor) -> Tensor:
    nearest = torch.addmm(centres.square().sum(1), points, centres.T, alpha=-2).argmin(1)
    return points.new_zeros(len(points), len(centres)).scatter_(1, nearest[:, None], 1)
