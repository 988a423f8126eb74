"""Whether a category that one call has founded stands far enough from the others to stay.

Real classes have clusters of their own, so no test of significance can tell. The known categories
are the yardstick.
"""

import numpy as np

from pyro_mmlda.data.matrices import Array
from pyro_mmlda.online.tally import Tally

_LEAST_SEPARATION = 0.25
"""Beside that of two typical categories."""
_MOST_SURPLUS = 0.2
"""By so much of that distance, one class may be more spread out than the known ones are."""
_SPREADS_VARY = 0.03
"""And by so much of their own spread, which counts where categories explain little."""
_LEAST_DEMAND = 0.3
_FAIR_SIZE = 0.5
"""Beside a known category's. The smaller a cluster within a class, the further out it lies."""


def nearest_rival(tally: Tally, category: int, chosen: Array, n_known: int) -> tuple[float, int]:
    """Its distance from its nearest category, over the one that it needs, and that category.

    `chosen` has the category of each of the call's rows, in their order.
    """
    if tally.sizes[category] < 2:
        return np.inf, category  # One row's noise cannot be told from its distance.
    gaps = np.where(tally.sizes > 0, tally.separations(category), np.inf)
    gaps[category] = np.inf
    needed = np.full(len(gaps), _LEAST_SEPARATION * tally.between)
    new = [other for other in range(n_known, len(gaps)) if other != category]
    if siblings := [other for other in new if _are_interleaved(chosen, category, other)]:
        sibling = min(siblings, key=gaps.__getitem__)
        needed[sibling] = _needed_of_siblings(tally, [category, sibling], gaps, n_known)
    return float((gaps / needed).min()), int((gaps / needed).argmin())


def _are_interleaved(chosen: Array, *categories: int) -> bool:
    """Rows that come in two runs are likelier to be two classes than rows that come mixed."""
    first, second = (np.flatnonzero(chosen == category) for category in categories)
    half_range = np.sqrt(3) * max(first.std(), second.std())  # That of evenly spread places.
    return bool(abs(first.mean() - second.mean()) < half_range)


def _needed_of_siblings(tally: Tally, pair: list[int], gaps: Array, n_known: int) -> float:
    """They must be further apart than both are from the rest, unless one class is less wide."""
    sizes, known = tally.sizes[pair], tally.sizes[:n_known]
    shares = sizes / sizes.sum()
    between = shares.prod() * gaps[pair[1]]
    # The distances and the spread of their union follow from those of each.
    from_rest = np.delete(shares @ [gaps, tally.separations(pair[1])] - between, pair).min()
    usual_spread = np.average(tally.spreads[:n_known], weights=known)
    allowed = _MOST_SURPLUS * tally.between + _SPREADS_VARY * tally.within
    surplus = (shares @ tally.spreads[pair] + between - usual_spread) / allowed
    demand = np.clip(2 - surplus, _LEAST_DEMAND, 1)
    smallness = max(1, _FAIR_SIZE * known.mean() / sizes.min()) ** 2
    return demand * smallness * max(from_rest, _LEAST_SEPARATION * tally.between)
