"""The distribution of a modality's row totals, on which a multinomial is only conditioned."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import log_expit, logsumexp

from pyro_mmlda.data.matrices import Array
from pyro_mmlda.data.multimodal import MultimodalData

_MOST_QUANTILES = 512
_N_BANDWIDTHS = 32
_WIDEST = 1.0


@dataclass(frozen=True)
class RowTotals:
    """A summary of bounded size, and a distribution over whole numbers that is fitted to it.

    A total is 0 about as often as it was. Otherwise it follows a kernel density over the
    logarithm, which suits totals that are constant, heavy-tailed or in several groups.
    """

    n_empty: int
    n_positive: int
    quantiles: Array
    """Of the positive totals, as whole numbers. They are the totals themselves if those are few."""

    @classmethod
    def of(cls, name: str, data: MultimodalData) -> Self:
        """`data` must be as the user gave it, with its rows of zeros still observed."""
        totals = data.totals(name)[data.observed[name]]
        positive = totals[totals > 0].round().clip(min=1)
        return cls(len(totals) - len(positive), len(positive), _quantiles(positive, len(positive)))

    def joined(self, other: "RowTotals") -> "RowTotals":
        """The summary of the rows of both."""
        n_positive, parts = self.n_positive + other.n_positive, (self, other)
        values = np.concatenate([x.quantiles for x in parts])
        rows = np.concatenate([x._rows_behind_each() for x in parts])
        quantiles = _quantiles(values, n_positive, rows)
        return RowTotals(self.n_empty + other.n_empty, n_positive, quantiles)

    def log_prob(self, totals: Array) -> Array:
        """The log-probability of each of some whole numbers."""
        # Half a row of each sort is Jeffreys's prior, and leaves neither impossible.
        empty = (self.n_empty + 0.5) / (self.n_empty + self.n_positive + 1)
        distinct, places = np.unique(totals.clip(min=1), return_inverse=True)
        centres, counts = np.unique(self.quantiles, return_counts=True)
        positive = self._log_mixture(distinct, centres, counts, self._bandwidth(centres, counts))
        return np.where(totals > 0, np.log1p(-empty) + positive[places], np.log(empty))

    def _rows_behind_each(self) -> Array:
        return np.full(len(self.quantiles), self.n_positive / max(1, len(self.quantiles)))

    def _bandwidth(self, centres: Array, counts: Array) -> float:
        """The one under which each quantile is best predicted by the others."""
        others = counts - np.eye(len(counts))
        # The narrowest keeps a kernel within one whole number.
        widths = np.geomspace(0.02 / centres[-1], _WIDEST, _N_BANDWIDTHS)
        return max(widths, key=lambda x: counts @ self._log_mixture(centres, centres, others, x))

    def _log_mixture(self, totals: Array, centres: Array, counts: Array, width: float) -> Array:
        near = logsumexp(_log_kernel(totals[:, None], centres, width), axis=1, b=counts)
        # One imaginary row has a wide kernel, so that an unusual total costs only a few nats.
        far = _log_kernel(totals, np.median(self.quantiles), _WIDEST)
        return np.logaddexp(near, far) - np.log(counts.sum(-1) + 1)


def _quantiles(values: Array, n_rows: int, weights: Array | None = None) -> Array:
    if not (size := min(n_rows, _MOST_QUANTILES)):
        return values
    order = values.argsort()
    ends = np.arange(1, len(values) + 1) if weights is None else weights[order].cumsum()
    return values[order[ends.searchsorted((np.arange(size) + 0.5) * n_rows / size)]]


def _log_kernel(totals: Array, centres: Array | float, width: float) -> Array:
    """The mass between `total - 1` and `total` of a log-logistic about `centre - 1/2`."""
    with np.errstate(divide="ignore"):
        upper = np.log(totals / (centres - 0.5)) / width
        span = -np.log1p(-1 / totals) / width
    return log_expit(upper) + log_expit(span - upper) + np.log(-np.expm1(-span))
