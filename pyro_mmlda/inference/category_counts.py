"""Partitions of the rows into one concept's categories."""

from collections.abc import Iterator

import torch
from torch import Tensor

from pyro_mmlda.inference.clustering import cluster, dissolve, refine, row_evidence
from pyro_mmlda.inference.growth import Partition
from pyro_mmlda.inference.views import View, left_out_scores

LEAST_SHARE = 0.12
"""Real rows vary more than multinomials do, so that any split of them gains something. A category
must gain this share of what the earlier ones did, a ratio that row length and count leave alone."""
_SMOOTHINGS = 0.1, 0.5, 2.0
"""Too little smoothing would count against small clusters, so each size takes its best."""


class Clusterings:
    """The start's clusters at each size, judged by how well they predict rows left out."""

    def __init__(self, views: list[View]) -> None:
        self.views = views
        self.present = torch.stack([view.observed for view in views]).any(0)

    def whole(self) -> Partition:
        return self._partition(self.present[:, None].float())

    def larger(self, current: Partition, attempt: int) -> Partition:
        return self._partition(cluster(self.views, current.size + 1 + attempt))

    def smaller(self, current: Partition) -> Iterator[Partition]:
        """Without the smallest cluster."""
        smallest = int(current.members.sum(0).argmin())
        members = dissolve(left_out_scores(self.views, current.members), current.members, smallest)
        yield self._partition(
            refine(self.views, members[:, torch.arange(current.size) != smallest])
        )

    def _partition(self, members: Tensor) -> Partition:
        evidence = max(
            float(row_evidence(left_out_scores(self.views, members, smoothing), members).sum())
            for smoothing in _SMOOTHINGS
        )
        # Each row chose its cluster, which flatters the others' predictions of it a little.
        flattery = 0.02 * int(self.present.sum()) * (members.shape[1] > 1)
        return Partition(members, evidence - flattery)
