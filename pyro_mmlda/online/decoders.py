"""Adding rows to a decoder in closed form. The decoder itself stands for the earlier rows."""

import numpy as np
import torch
from scipy import sparse

from pyro_mmlda.data.matrices import Array
from pyro_mmlda.data.sparse_rows import SparseRows
from pyro_mmlda.kernels.admixture import explain
from pyro_mmlda.kernels.normals import Normals, prior_rows
from pyro_mmlda.kernels.sparse import transposed_matmul
from pyro_mmlda.online.moments import TINY, Points

_LEAST_VARIANCE = 1e-5


def with_tokens(
    components: Array, behind: Array, prior: float, counts: sparse.csr_array, shares: Array
) -> tuple[Array, Array]:
    """A step of online EM: the (categories, features) probabilities, and the tokens behind each.

    Each row's weighted `counts` go to the categories that its (rows, categories) `shares` allow.
    `prior` is the prior's total count in a category.
    """
    proportions, by_feature = torch.from_numpy(shares), torch.from_numpy(components.T.copy())
    _, ratios = explain(SparseRows.of(counts, torch.float64), proportions, by_feature)
    added = transposed_matmul(ratios, proportions).numpy().T * components
    totals = components * (behind[:, None] + prior) + added
    return totals / totals.sum(1, keepdims=True), behind + added.sum(1)


def with_vectors(
    normals: Normals, behind: Array, points: Points, members: Array
) -> tuple[Normals, Array]:
    """Each category's normal, and the vectors behind it, after rows with weighted `members`."""
    assert points.known is not None
    means, factors = (x.numpy(force=True).astype(float) for x in normals)
    width = means.shape[1]
    for category in np.flatnonzero(members.any(0)):
        rows, earlier = members[:, category] > 0, behind[category]
        weights = members[rows, category, None] * points.known[rows]
        known_rows = weights.sum(0)
        gaps = (points.x[rows] - means[category]) * points.known[rows]
        move = (weights * gaps).sum(0) / (earlier + known_rows + TINY)
        gaps = np.vstack([np.sqrt(weights) * (gaps - move), np.sqrt(earlier) * move])
        means[category] += move
        prior, factor = earlier + prior_rows(width), factors[category]
        scales = np.sqrt(prior + known_rows)
        if normals.is_full:
            covariance = (prior * factor @ factor.T + gaps.T @ gaps) / np.outer(scales, scales)
            factors[category] = np.linalg.cholesky(covariance + TINY * np.eye(width))
        else:
            variances = (prior * factor**2 + (gaps**2).sum(0)) / scales**2
            factors[category] = np.sqrt(variances.clip(min=_LEAST_VARIANCE))
    found = Normals(torch.from_numpy(means), torch.from_numpy(factors))
    return found, behind + members.sum(0)
