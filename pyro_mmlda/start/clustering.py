"""Label-free clusters of rows, from which every fit starts.

The likelihood has many optima and SVI stays near the first it meets, so this decides the result.
Real classes are seldom the likelihood's best clusters, so k-means along the neighbour graph
stands unless a rival is clearly likelier and the graph does not object.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Generator, Tensor
from torch.nn.functional import normalize, pad

from pyro_mmlda.kernels.normals import WIDEST_FULL
from pyro_mmlda.models.categories import SMOOTHING
from pyro_mmlda.start import kmeans, mixtures
from pyro_mmlda.start.embedding import MAX_RANK, directions, principal_components
from pyro_mmlda.start.neighbours import Neighbours, agreement, modularity
from pyro_mmlda.start.one_hot import hardened
from pyro_mmlda.start.says import weigh_views
from pyro_mmlda.start.views import Counts, View, joint_scorer

_WHITENING = 0.25
"""The power of its own deviation by which a component is divided, so that small classes show."""
_STEPS_PER_DOUBLING = 1.2
"""Of smoothing, for each doubling of the rows in a cluster."""
_RESTARTS = 4
_CLEARLY_BETTER, _WORTH_GOING_ON, _NO_WORSE = 1.05, 1.01, 0.99
_MAX_EXCHANGES = 6
_MAX_PRUNED = 20


class Clusters(NamedTuple):
    members: Tensor
    """One-hot (rows, clusters), with zeros in the rows that have nothing observed."""
    method: str
    gain: float
    """How much better than one cluster they predict a row that is left out, in nats."""
    agreement: float
    modularity: float
    """Two measures of how well the neighbour graph bears them out."""

    def describe(self) -> str:
        return (
            f"They gain {self.gain:.3g} nats on a row that is left out, and {self.agreement:.0%} "
            "of a cluster's neighbours are its own."
        )


class Clustering:
    """Some views of the same rows, ready to be divided into any number of clusters."""

    def __init__(self, views: list[View], generator: Generator) -> None:
        self.views, self.generator = views, generator
        self.present = torch.stack([view.observed for view in views]).any(0)
        self.embedded = torch.stack([view.embedded for view in views]).any(0)
        self.baseline = mixtures.evidence(views, self.present[:, None].float())
        own, says = weigh_views(views, generator)
        self.own_points, self.says, self.points, spaces = own, says, own[0], []
        if len(views) > 1:
            spaces = [(x, v.embedded, s) for x, v, s in zip(own, views, self.says, strict=True)]
            joined = torch.cat([_scaled(*space) for space in spaces], 1)
            self.points = principal_components(joined, self.embedded, MAX_RANK, generator)
        self.graph = Neighbours.of([(self.points, self.embedded, 1.0), *spaces], generator)

    def divide(self, n_clusters: int) -> Clusters:
        size = min(n_clusters, int(self.embedded.sum()))
        usual, fine = self.along_graph(size)
        if size > 1:
            merit = partial(_merit, usual=usual)
            rival = self._climb(max(usual, *self._rivals(fine, size), key=merit), merit)
            is_better = merit(rival) > _CLEARLY_BETTER * merit(usual)
            usual = self._polished(rival if is_better else usual)
        return usual._replace(members=pad(usual.members, (0, n_clusters - size)))

    def rough(self, size: int) -> Clusters:
        """From one try, for when they are only a beginning."""
        return self.along_graph(size, n_restarts=1)[0]

    def along_graph(self, size: int, n_restarts: int = _RESTARTS) -> tuple[Clusters, list[Tensor]]:
        """k-means of points that the graph has smoothed, and the finer clusters of each try."""
        points = self.smoothed(size)[self.embedded]
        best, fine = kmeans.cluster(points, size, self.generator, n_restarts)
        return self.judge(self._completed(best), "k-means along the neighbour graph"), fine

    def smoothed(self, size: int) -> Tensor:
        """The points, averaged along the graph as far as suits so many clusters."""
        n_steps = round(_STEPS_PER_DOUBLING * math.log2(int(self.embedded.sum()) / size))
        return normalize(self.graph.smooth(self._directions(size), n_steps))

    def judge(self, members: Tensor, method: str) -> Clusters:
        gain = (mixtures.evidence(self.views, members) - self.baseline) / int(self.present.sum())
        links = self.graph.links(members)
        return Clusters(members, method, gain, agreement(links), modularity(links))

    def respent(self, found: Clusters) -> Clusters:
        """Take clusters that only divide a class, and give each to the row that fits worst."""
        fewer, size = found, found.members.shape[1]
        if not found.members.any(0).all():
            return found
        while fewer.members.shape[1] > size / 2 + 1:
            trial = self.judge(mixtures.drop_one(self.views, fewer.members), found.method)
            if not trial.gain >= fewer.gain > 0:
                break
            fewer = trial
        if fewer is found:
            return found
        members = fewer.members
        while members.shape[1] < size:
            members = mixtures.seed_one(self.views, members)
        trial = self.judge(members, f"{found.method}, with spare clusters for the oddest rows")
        return trial if trial.gain > found.gain else found

    def by_em(self, found: Clusters) -> Clusters:
        method = f"{found.method.removesuffix(', then EM')}, then EM"
        return self.judge(mixtures.refine(self.views, found.members), method)

    def _rivals(self, fine: list[Tensor], size: int) -> Iterator[Clusters]:
        """k-means would rather halve a large class than notice a small or a long one."""
        cuts = []
        for members in map(self._completed, fine):
            links = self.graph.links(members)
            cuts.append(kmeans.merge(members, links, links.sum(1), size))
        best = max(cuts, key=lambda cut: agreement(self.graph.links(cut)))
        yield self.judge(best, "a cut of the neighbour graph")
        if all(view.x.shape[1] <= WIDEST_FULL for view in self.views):
            most = kmeans.merge_nearest(self._directions(size), members, size + _MAX_PRUNED)
            yield self.judge(mixtures.prune(self.views, most, size), "pruning a larger mixture")

    def _climb(self, best: Clusters, merit: Callable[[Clusters], float]) -> Clusters:
        """Spend the most redundant cluster on splitting another, for as long as that helps."""
        views, points = self.views, self._directions(best.members.shape[1])
        judge = partial(self.judge, method=f"{best.method}, improved by the likelihood")
        for _ in range(_MAX_EXCHANGES):
            split = mixtures.split_one(views, best.members, kmeans.halve(points, best.members))
            moved = mixtures.drop_one(views, split)
            needed = _WORTH_GOING_ON * merit(best)
            best = max(best, judge(moved), judge(mixtures.refine(views, moved)), key=merit)
            if merit(best) <= needed:
                break
        return best

    def _polished(self, found: Clusters) -> Clusters:
        """By EM, if the graph does not object. Sparse rows' neighbours are too noisy to object."""
        polished = self.by_em(found)
        is_sparse = all(isinstance(view, Counts) and view.is_sparse() for view in self.views)
        is_agreed = is_sparse or polished.agreement >= _NO_WORSE * found.agreement
        return polished if is_agreed and polished.gain > found.gain else found

    def _directions(self, n_clusters: int) -> Tensor:
        leading = self.points[:, : 3 * n_clusters + 1]
        return directions(leading / leading.square().mean(0).clamp_min(1e-30) ** (_WHITENING / 2))

    def _completed(self, of_embedded: Tensor) -> Tensor:
        """For all rows. Those that have no place among the points go by their likelihood."""
        members = of_embedded.new_zeros(len(self.present), of_embedded.shape[1])
        members[self.embedded] = of_embedded
        if (rest := self.present & ~self.embedded).any():
            members[rest] = hardened(joint_scorer(self.views, members)(SMOOTHING)[rest])
        return members


def _merit(clusters: Clusters, usual: Clusters) -> float:
    return max(clusters.gain, 0) * min(1, clusters.agreement / max(usual.agreement, 1e-9)) ** 2


def _scaled(points: Tensor, seen: Tensor, say: float) -> Tensor:
    """A view that few rows have counts for little, so that rows do not gather by what they have."""
    return points * seen.sum() * math.sqrt(say) / points.norm().clamp_min(1e-30)
