"""What a chain's moves cost, reckoned from the data so that no decision depends on a clock.

The unit is about one pass of a kernel's innermost loop. Only rough proportions matter.
"""

import numpy as np

from pyro_mmlda.kernels.assignments import MANY_TOKENS
from pyro_mmlda.mcmc.marginal import n_entries
from pyro_mmlda.mcmc.sweeps import Sampler
from pyro_mmlda.mcmc.transfers import Transfers

_ENTRY = 10
"""Reaching an entry, before the loop over its categories."""
_GAMMA = 70
_LEAPFROG = 15
_REAL_VALUE = 8
_SITE = 60_000
"""Python's own work on one site. A real modality takes many more calls."""
_REAL_SITE = 15 * _SITE


def sweep_work(sampler: Sampler) -> float:
    structure = sampler.model.structure
    work = _GAMMA * sampler.n_parameters + _link_work(sampler)
    for name, x in sampler.tokens.items():
        one_by_one = int(np.minimum(x.data, MANY_TOKENS).sum())
        work += _SITE + (x.nnz + one_by_one / 2) * (structure.total_categories(name) + _ENTRY)
    for name, vectors in sampler.vectors.items():
        work += _REAL_SITE + _REAL_VALUE * vectors.x.numel() * structure.total_categories(name)
    return work


def leapfrog_work(sampler: Sampler) -> float:
    structure = sampler.model.structure
    entries = {name: n_entries(x) for name, x in sampler.tokens.items()}
    entries |= dict.fromkeys(sampler.vectors, sampler.n_rows)
    leaves = (_SITE + n * (structure.total_categories(m) + _ENTRY) for m, n in entries.items())
    return _LEAPFROG * sampler.n_parameters + _link_work(sampler) + sum(leaves)


def transfer_work(transfers: Transfers) -> float:
    work = 0.0
    for name, x in transfers.tokens.items():
        lengths = np.diff(x.indptr)
        trades = lengths[transfers.widths[name] > 0] + lengths.max() + _GAMMA
        per_category = _SITE / 2 + x.nnz + 2 * int(trades.sum())
        work += per_category * transfers.model.structure.total_categories(name)
    return work


def _link_work(sampler: Sampler) -> float:
    sizes, parents = sampler.model.structure.sizes, sampler.model.structure.parents
    return sum(_SITE + sampler.n_rows * sizes[c] * (sizes[p] + _ENTRY) for c, p in parents.items())
