"""The two eigenproblems, each solved together with its closed-form gradient."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from pyro_mmlda.cca.missing import RowMetric, paired
from pyro_mmlda.cca.whitening import centre, whiten, working_dtype


class GCCASolution:
    """Carroll's problem, eq. 18: `C W = B W Lambda` with `W'BW = I`, for positive view weights.

    With the views whitened and set side by side as Z, Lambda holds the top eigenvalues of `Z'Z`.
    """

    def __init__(
        self,
        views: Sequence[Tensor],
        n_components: int,
        ridge: float,
        weights: Sequence[float],
        observed: Tensor | None,
    ) -> None:
        self._weights = weights
        self._masks: Sequence[Tensor | None] = [None] * len(views)
        self._metric, n_rows = None, len(views[0])
        if observed is not None:
            observed = paired(observed)
            self._masks, n_rows = observed.unbind(1), int(observed.any(1).sum())
            self._metric = RowMetric(observed, views[0].new_tensor(weights, dtype=torch.float64))
        penalty, dtype = ridge * max(n_rows - 1, 1), working_dtype(views)
        self._views = [
            whiten(v, penalty, dtype, m) for v, m in zip(views, self._masks, strict=True)
        ]
        scaled = zip(self._views, weights, strict=True)
        joined = torch.cat([view.scores * math.sqrt(weight) for view, weight in scaled], 1)
        self._joined = joined if self._metric is None else self._metric.apply(joined)
        values, self._directions = _top_eigen(self._joined, n_components)
        self.values = values.clamp(0, sum(weights))
        """Lambda, largest first."""

    def gradients(self) -> list[Tensor]:
        """`dS/dH_m = 2 / (n - 1) (H W - H_m W_m Lambda) W_m'`. Eq. 19 lacks the Lambda term."""
        shared = self._joined @ self._directions
        if self._metric is not None:
            shared = self._metric.apply_transposed(shared)
        parts = self._directions.split([len(view.units) for view in self._views])
        gradients = []
        for view, part, weight, mask in zip(
            self._views, parts, self._weights, self._masks, strict=True
        ):
            own = shared if mask is None else centre(shared, mask)
            error = own.addmm(view.scores, part * self.values, beta=2 * math.sqrt(weight), alpha=-2)
            gradients.append(error @ view.loadings(part).T)
        return gradients


class DCCASolution:
    """Eq. 11-17: the singular value decomposition `T = U D V'` of two whitened views' product."""

    def __init__(self, views: Sequence[Tensor], n_components: int, ridge: float) -> None:
        self._views = [
            whiten(view, ridge * (len(view) - 1), working_dtype(views)) for view in views
        ]
        product = self._views[0].scores.T @ self._views[1].scores
        left, values, right = torch.linalg.svd(product.nan_to_num(), full_matrices=False)
        self._directions = left[:, :n_components], right[:n_components].T
        self.values = _unless_diverged(values[:n_components].clamp_max(1), product)
        """The canonical correlations, largest first."""

    def gradients(self) -> list[Tensor]:
        """Eq. 13-17, which come to `dS/dH_1 = (H_2 W_2 - H_1 W_1 D) W_1' / (n - 1)`."""
        pairs = list(zip(self._views, self._directions, strict=True))
        variates = [view.scores @ directions for view, directions in pairs]
        return [
            (other - own * self.values) @ view.loadings(directions).T
            for (view, directions), own, other in zip(pairs, variates, variates[::-1], strict=True)
        ]


def _top_eigen(matrix: Tensor, n: int) -> tuple[Tensor, Tensor]:
    """The top eigenvalues and vectors of `matrix' matrix`, through the smaller Gram matrix."""
    wide = matrix.shape[1] > matrix.shape[0]
    tall = matrix.T if wide else matrix
    gram = tall.T @ tall
    values, vectors = torch.linalg.eigh(gram.nan_to_num())
    values, vectors = values[-n:].flip(0), vectors[:, -n:].flip(1)
    if wide:
        alive = values > len(gram) * torch.finfo(gram.dtype).eps
        vectors = matrix.T @ (vectors * values.rsqrt().where(alive, 0))
    return _unless_diverged(values, gram), vectors


def _unless_diverged(values: Tensor, decomposed: Tensor) -> Tensor:
    """NaN in gives NaN out, as in any other loss, where LAPACK would raise."""
    return values + 0 * decomposed.sum()
