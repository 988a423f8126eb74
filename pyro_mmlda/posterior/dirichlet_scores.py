"""A row's log-likelihood under the Dirichlet model, with its theta integrated out."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import torch
from scipy import sparse
from scipy.stats import qmc
from torch import Tensor

from pyro_mmlda.data.batch import Batch, Values, as_scipy
from pyro_mmlda.data.matrices import Array
from pyro_mmlda.data.slices import even_slices
from pyro_mmlda.data.sparse_rows import SparseRows
from pyro_mmlda.distributions.multinomial import log_coefficient
from pyro_mmlda.kernels.dirichlet_evidence import gamma_table, integrate
from pyro_mmlda.models.calls import calling
from pyro_mmlda.models.dirichlet import DirichletModel

_MAX_DRAWS = 1024
_FEWEST_EFFECTIVE_DRAWS = 16
_EFFECTIVE_MASSES = 240
"""With few topics draws are cheap, so a row takes more."""
_BLOCK_ROWS = 128
_FLOOR = 1e-100


class _Tokens(NamedTuple):
    """A modality, whose likelihood is `exp(log_factors) * prod((by_feature @ theta)**counts)`."""

    counts: sparse.csr_array
    by_feature: Array
    """(candidates, features, topics)"""
    log_factors: Tensor


def log_evidence(
    model: DirichletModel, candidates: Sequence[Mapping[str, Tensor]], batch: Batch
) -> Tensor:
    """(candidates, rows): that of the raw rows, under each value of the shared sites.

    All candidates use the draws that suit the first, so their differences carry little noise.
    """
    batch, size = batch.unweighted(), model.structure.sizes[model.structure.top]
    features = [model.features(values) for values in candidates]
    parts = [
        _vectors(model, name, candidates, batch)
        if name in model.gaussians
        else _counts(x, [found[name] for found in features])
        for name, x in batch.values.items()
    ]
    x = sparse.hstack([part.counts for part in parts], "csr").sorted_indices()
    by_feature = np.concatenate([part.by_feature for part in parts], 1)
    gammas = gamma_table(model.priors.alpha)
    levels = qmc.Sobol(size, seed=0).random(_MAX_DRAWS)
    enough = max(_FEWEST_EFFECTIVE_DRAWS, _EFFECTIVE_MASSES / size)
    offsets, columns = x.indptr.astype(np.int64), x.indices.astype(np.int64)

    def score(rows: slice) -> Array:
        own = offsets[rows.start : rows.stop + 1]
        return integrate(own, columns, x.data, by_feature, gammas, levels, float(enough))

    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        found = np.hstack(list(pool.map(score, even_slices(slice(0, len(batch)), _BLOCK_ROWS))))
    return sum((part.log_factors for part in parts), torch.from_numpy(found))


def _counts(values: Values, features: Sequence[Tensor]) -> _Tokens:
    x = as_scipy(values).astype(float)
    used, columns = np.unique(x.indices, return_inverse=True)
    by_feature = np.empty((len(features), len(used), len(features[0])))
    for own, matrix in zip(by_feature, features, strict=True):
        # Stored in float32 they sum to a little off 1, which a very long row would multiply.
        own[:] = (matrix[:, used] / matrix.double().sum(1, keepdim=True)).T.numpy() + _FLOOR
    compact = sparse.csr_array((x.data, columns, x.indptr), (x.shape[0], len(used)))
    return _Tokens(compact, by_feature, log_coefficient(SparseRows.of(x, torch.float64)))


def _vectors(
    model: DirichletModel, modality: str, candidates: Sequence[Mapping[str, Tensor]], batch: Batch
) -> _Tokens:
    """Each row is a feature of its own, whose probabilities are its densities."""
    logs = torch.stack([_log_densities(model, modality, x, batch) for x in candidates]).double()
    peaks, x = (
        logs.amax(2),
        sparse.diags_array(batch.observed[modality].double().numpy(), format="csr"),
    )
    return _Tokens(x, (logs - peaks[..., None]).exp().numpy() + _FLOOR, peaks)


def _log_densities(
    model: DirichletModel, modality: str, values: Mapping[str, Tensor], batch: Batch
) -> Tensor:
    """(rows, topics): those of a real modality under each topic alone, or 0 where it is missing."""
    top = model.structure.top
    pure = torch.eye(model.structure.sizes[top]).to(model.origin)[:, None]
    with calling(batch, values):
        proportions = model.mix(modality, model.spread({top: pure}))
        mixture = model.gaussians[modality](proportions, batch.totals[modality])
    return mixture.log_prob(batch.dense(modality)).where(batch.observed[modality], 0).T
