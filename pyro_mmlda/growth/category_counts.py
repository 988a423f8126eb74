"""How many categories a concept has."""

import math
from collections.abc import Callable

from pyro_mmlda.growth.controller import LEAST_TOTAL_GAIN
from pyro_mmlda.start import mixtures
from pyro_mmlda.start.clustering import Clustering, Clusters

_GROWTH = 1.2
_RESTARTS, _FEW = 2, 3
_PRICE, _PRICE_OF_PEAK = 0.12, 0.03
"""The relative gain that a relative rise of the number must bring."""
_GRAPH_SAY = 1.5
_FARTHEST_PEAK = 2.5


def count_categories(
    clustering: Clustering, cap: int, patience: int, record: Callable[[str, int, float], None]
) -> int:
    """Try ever larger numbers, and then those between the best one's neighbours.

    Where the model is true, the evidence peaks at the true number. Real rows vary more, so that
    any split gains something. There the neighbour graph, which objects to cuts through a class,
    has a say too.
    """
    n_rows = int(clustering.embedded.sum())
    tried: dict[int, Clusters] = {}

    def peaked(size: int) -> float:
        return tried[size].gain / size**_PRICE_OF_PEAK

    def balanced(size: int) -> float:
        return tried[size].gain * tried[size].agreement ** _GRAPH_SAY / size**_PRICE

    def attempt(size: int) -> None:
        # Among the first few clusters, only a rival would find a rare class.
        is_few = size <= _FEW
        tried[size] = (
            clustering.divide(size) if is_few else clustering.along_graph(size, _RESTARTS)[0]
        )

    size, failures, most = 1, 0, min(cap, max(1, n_rows // 2))
    attempt(size)
    while size < most and failures < patience:
        attempt(size := min(most, math.ceil(size * _GROWTH)))
        peak, compromise = max(tried, key=peaked), max(tried, key=balanced)
        failures = (
            0 if size in (compromise, min(peak, _FARTHEST_PEAK * compromise)) else failures + 1
        )
        record("refuse" if failures else "accept", size, tried[size].gain * n_rows)
    peak, compromise = max(tried, key=peaked), max(tried, key=balanced)
    score = peaked if peak <= _FARTHEST_PEAK * compromise else balanced
    while True:
        best = max(tried, key=score)
        below = max((size for size in tried if size < best), default=best)
        above = min((size for size in tried if size > best), default=best)
        if not (between := {(below + best) // 2, (best + above) // 2} - tried.keys()):
            break
        for size in sorted(between):
            attempt(size)
    # k-means may have needed spare clusters to reach a rare or a long class.
    while score is peaked and best > 2:
        fewer = mixtures.drop_one(clustering.views, tried[best].members)
        tried[best - 1] = clustering.by_em(clustering.judge(fewer, ""))
        if peaked(best - 1) < peaked(best):
            break
        best -= 1
    best = best if tried[best].gain * n_rows >= LEAST_TOTAL_GAIN else 1
    record("accept", best, tried[best].gain * n_rows)
    return best
