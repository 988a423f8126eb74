"""The graph of each row's nearest neighbours, which follows classes of any shape."""

import math
from dataclasses import dataclass
from functools import partial, reduce

import torch
from torch import Generator, Tensor

from pyro_mmlda.data.sparse_rows import SparseRows
from pyro_mmlda.kernels.sparse import matmul, transposed_matmul
from pyro_mmlda.start.embedding import directions

_MAX_CANDIDATES = 8192
"""All rows look for their neighbours among this many, so the cost is linear in the rows."""
_BLOCK_ROWS, _GROUP = 512, 16
_NEIGHBOURS_PER_DOUBLING = 2.5
_DECAY = 2.0


@dataclass(frozen=True)
class Neighbours:
    """An undirected graph: the sum of some directed ones and their reverses."""

    edges: list[SparseRows]

    @classmethod
    def of(cls, spaces: list[tuple[Tensor, Tensor, float]], generator: Generator) -> "Neighbours":
        """Each space has its points, the rows that are in it, and the weight of its edges."""
        return cls([_nearest(*space, generator) for space in spaces])

    def gather(self, values: Tensor) -> Tensor:
        """For each row, the weighted sum of its neighbours' values."""
        sums = [product(x, values) for x in self.edges for product in (matmul, transposed_matmul)]
        return reduce(torch.Tensor.add_, sums)

    def smooth(self, points: Tensor, n_steps: int) -> Tensor:
        """Move each point half way to its neighbours' mean, several times."""
        degrees = self.gather(torch.ones_like(points[:, :1])).clamp_min(1e-30)
        for _ in range(n_steps):
            points = points.lerp(self.gather(points) / degrees, 0.5)
        return points

    def links(self, members: Tensor) -> Tensor:
        """(clusters, clusters): the weight of the edges between them."""
        return members.T @ self.gather(members)


def agreement(links: Tensor) -> float:
    """The share of a cluster's edges that stay in it, as a mean over the clusters."""
    return float((links.diagonal() / links.sum(1).clamp_min(1e-30)).mean())


def modularity(links: Tensor) -> float:
    """The share of all edges that stay in a cluster, less what chance would give."""
    links = links / links.sum().clamp_min(1e-30)
    return float(links.trace() - links.sum(1).square().sum())


def _nearest(points: Tensor, present: Tensor, weight: float, generator: Generator) -> SparseRows:
    n_rows, device = len(points), points.device
    rows, points = present.nonzero()[:, 0], directions(points[present])
    # In a random order, so that rows which tie do not all choose the same neighbours.
    chosen = torch.randperm(len(rows), generator=generator)[:_MAX_CANDIDATES].to(device)
    k = min(max(0, len(chosen) - 1), round(_NEIGHBOURS_PER_DOUBLING * math.log2(len(chosen) + 1)))
    candidates = points[chosen].T.contiguous()
    found = [_greatest(block @ candidates, k + 1) for block in points.split(_BLOCK_ROWS)]
    similarities, places = (torch.cat(parts) for parts in zip(*found, strict=True))
    # A row is not its own neighbour.
    is_own = chosen[places] == torch.arange(len(rows), device=device)[:, None]
    similarities, others = similarities.masked_fill(is_own, -2).topk(k)
    places = places.gather(1, others)
    # A row of a small class has a few near neighbours and then far ones, which should count less.
    excess = similarities[:, :1] - similarities
    weights = (-_DECAY * excess / excess.mean(1, keepdim=True).clamp_min(1e-6)).exp()
    weights = weights * (weight / weights.sum(1, keepdim=True))
    offsets = torch.cat([present.new_zeros(1), present]).cumsum(0) * k
    return SparseRows(weights.ravel(), offsets.int(), rows[chosen][places].ravel().int(), n_rows)


def _greatest(values: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """`values.topk(k)`. They lie in the k groups whose maxima are largest, so few are sorted."""
    n_groups, rest = divmod(values.shape[1], _GROUP)
    if n_groups < 4 * k:
        return values.topk(k)
    count = partial(torch.arange, device=values.device)
    maxima = values[:, : _GROUP * n_groups].unflatten(1, (_GROUP, n_groups)).amax(1)
    groups = maxima.topk(k, sorted=False).indices
    places = (groups[:, None] + n_groups * count(_GROUP)[:, None]).flatten(1)
    places = torch.cat([places, (_GROUP * n_groups + count(rest)).expand(len(values), -1)], 1)
    greatest, order = values.gather(1, places).topk(k)
    return greatest, places.gather(1, order)
