"""Linear GCCA over a whole data set, which it reads in blocks."""

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor, nn

from pyro_mmlda.cca.missing import RowMetric

_JITTER = 1e-12
_LEAST_VARIANCE = 1e-10
"""Of a variate whose views' variances sum to about 1. Below it there is only rounding error."""


class Projection(nn.Module):
    """From one view's outputs to its canonical variates."""

    mean: Tensor
    loadings: Tensor

    def __init__(self, mean: Tensor, loadings: Tensor) -> None:
        super().__init__()
        self.register_buffer("mean", mean.double())
        self.register_buffer("loadings", loadings.double())

    def forward(self, outputs: Tensor) -> Tensor:
        return (outputs - self.mean) @ self.loadings


class Moments:
    """Eq. 18's C and B, from which the solution for any ridge follows without the rows.

    `blocks()` yields the views' outputs for consecutive rows, with zeros where they are missing,
    and is called twice. Each row of the (rows, views) mask `observed` has two views or more.
    """

    def __init__(
        self,
        blocks: Callable[[], Iterable[Sequence[Tensor]]],
        observed: Tensor,
        weights: Sequence[float],
    ) -> None:
        self._weights, self._counts = list(weights), observed.sum(0)
        sums = zip(*([view.double().sum(0) for view in views] for views in blocks()), strict=True)
        self._means = [
            torch.stack(s).sum(0) / n.clamp_min(1) for s, n in zip(sums, self._counts, strict=True)
        ]
        self._within = [mean.new_zeros(len(mean), len(mean)) for mean in self._means]
        metric = RowMetric(observed, self._means[0].new_tensor(weights))
        self._joint = metric.gram(self._read_centred(blocks(), observed))
        self._degrees = len(observed) - 1

    def solve(self, n_components: int, ridge: float) -> tuple[list[Projection], Tensor]:
        """Projections to variates of variance 1, and each component's agreement, from 0 to 1.

        The ridge goes into C as well as B, which for two views is regularised CCA (eq. 8-12).
        In B alone, a large ridge would choose directions for their variance.
        """
        penalties = [_penalty(within, ridge * self._degrees) for within in self._within]
        whiteners = [
            torch.linalg.cholesky(within + penalty).inverse().T * weight**0.5
            for within, penalty, weight in zip(self._within, penalties, self._weights, strict=True)
        ]
        whitener = torch.block_diag(*whiteners)
        joint = self._joint + torch.block_diag(*penalties)
        values, vectors = torch.linalg.eigh(whitener.T @ joint @ whitener)
        loadings = whitener @ vectors[:, -n_components:].flip(1)
        # An eigenvector's sign is arbitrary. This makes it the same on every device.
        loadings *= loadings.gather(0, loadings.abs().argmax(0, keepdim=True)).sign()
        parts = loadings.split([len(mean) for mean in self._means])
        alone, together = max(self._weights), sum(self._weights)
        agreement = (values[-n_components:].flip(0) - alone) / (together - alone)
        return [self._projection(m, part) for m, part in enumerate(parts)], agreement.clamp(0, 1)

    def _read_centred(
        self, blocks: Iterable[Sequence[Tensor]], observed: Tensor
    ) -> Iterable[Tensor]:
        """Yield the centred views side by side, and add each to its own sum of squares."""
        first = 0
        for views in blocks:
            masks = observed[first : (first := first + len(views[0]))].T[:, :, None]
            parts = [(v - m) * seen for v, m, seen in zip(views, self._means, masks, strict=True)]
            for within, part in zip(self._within, parts, strict=True):
                within.addmm_(part.T, part)
            yield torch.cat(parts, 1)

    def _projection(self, view: int, loadings: Tensor) -> Projection:
        squares = (self._within[view] @ loadings * loadings).sum(0)
        gains = ((self._counts[view] - 1) / squares).sqrt()
        alive = squares > _LEAST_VARIANCE * self._weights[view]
        return Projection(self._means[view], loadings * gains.where(alive, 0))


def _penalty(within: Tensor, ridge: float) -> Tensor:
    diagonal = _JITTER * within.diagonal() + ridge
    return diagonal.where(diagonal > 0, 1).diag()
