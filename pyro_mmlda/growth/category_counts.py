"""How many categories a concept has.

Where the model is true, the evidence peaks at the true number. Real rows vary more, so that any
split gains something. There the neighbour graph, which objects to cuts through a class, has a say.
"""

import math
from collections.abc import Callable

from pyro_mmlda.growth.controller import LEAST_TOTAL_GAIN
from pyro_mmlda.start import mixtures
from pyro_mmlda.start.clustering import Clustering, Clusters

_GROWTH = 1.2
_RESTARTS, _FEW = 2, 3
_PRICE, _PRICE_OF_PEAK = 0.3, 0.03
"""The relative gain that a relative rise of the number must bring."""
_FARTHEST_PEAK = 2.4


def count_categories(
    clustering: Clustering, cap: int, patience: int, record: Callable[[str, int, float], None]
) -> int:
    """Try ever larger numbers, and then those around the best."""
    tried, n_rows = _Tries(clustering), int(clustering.embedded.sum())
    size, failures, most = 1, 0, min(cap, max(1, n_rows // 2))
    tried.add(size)
    while size < most and failures < patience:
        tried.add(size := min(most, math.ceil(size * _GROWTH)))
        best = max(tried, key=tried.score())
        failures = 0 if size in (best, max(tried, key=tried.balanced)) else failures + 1
        record("accept" if size == best else "refuse", best, tried[size].gain * n_rows)
    score = tried.score()
    best = tried.narrow_down(score)
    if score == tried.peaked:
        best = tried.drop_spare(best)
    best = best if tried[best].gain * n_rows >= LEAST_TOTAL_GAIN else 1
    record("accept", best, tried[best].gain * n_rows)
    return best


class _Tries(dict[int, Clusters]):
    """Clusters by their number."""

    def __init__(self, clustering: Clustering) -> None:
        self.clustering = clustering

    def add(self, size: int) -> None:
        # Among the first few clusters, only a rival would find a rare class.
        rows = self.clustering
        self[size] = rows.divide(size) if size <= _FEW else rows.along_graph(size, _RESTARTS)[0]

    def peaked(self, size: int) -> float:
        return self[size].gain / size**_PRICE_OF_PEAK

    def balanced(self, size: int) -> float:
        return self[size].gain * self[size].modularity / size**_PRICE

    def score(self) -> Callable[[int], float]:
        has_peak = max(self, key=self.peaked) <= _FARTHEST_PEAK * max(self, key=self.balanced)
        return self.peaked if has_peak else self.balanced

    def narrow_down(self, score: Callable[[int], float]) -> int:
        while True:
            best = max(self, key=score)
            below = max((size for size in self if size < best), default=best)
            above = min((size for size in self if size > best), default=best)
            if not (between := {(below + best) // 2, (best + above) // 2} - self.keys()):
                return best
            for size in sorted(between):
                self.add(size)

    def drop_spare(self, size: int) -> int:
        """k-means may have needed spare clusters to reach a rare or a long class."""
        rows = self.clustering
        while size > 2:
            fewer = mixtures.drop_one(rows.views, self[size].members)
            self[size - 1] = rows.by_em(rows.judge(fewer, "dropping a cluster"))
            if self.peaked(size - 1) < self.peaked(size):
                break
            size -= 1
        return size
