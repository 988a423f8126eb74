"""Partitions of the rows into one concept's categories."""

from collections.abc import Iterator

import torch
from torch import Tensor

from pyro_mmlda.growth.controller import Partition
from pyro_mmlda.start.clustering import cluster, dissolve, evidence, refine
from pyro_mmlda.start.views import View, left_out_scores

LEAST_SHARE = 0.12
"""Real rows vary more than multinomials do, so that any split of them gains something. A category
must gain this share of what the earlier ones did, a ratio that row length and count leave alone."""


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
        return Partition(members, evidence(self.views, members))
