"""The start for categories that are parts of rows, as topics are, and not classes of them."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from pyro_mmlda.kernels.admixture import explain
from pyro_mmlda.kernels.sparse import (
    row_sums,
    transposed_matmul,
)
from pyro_mmlda.start.clustering import cluster, evidence
from pyro_mmlda.start.views import Counts, View

_TRIAL_STEPS, _FURTHER_STEPS = 10, 90
_LEAST_PURITY, _LEAST_PURITY_IF_EXACT = 0.6, 0.8
"""After the trial, rows of the real classes that were tried have 0.7 to 0.95."""
_MOST_REPEATS = 1.5
"""Bursts of one feature make rows of a single class look mixed too."""
_MANY_CATEGORIES = 30
"""With fewer, parts predict at most about 2% better than classes do, and classify worse."""
_LEAST_ROWS_EACH = 10
_LEAST_GAIN = 0.15
"""Distinct classes owe 0.2 to 0.4 of their evidence to the second half of their number."""
_FEATURE_SMOOTHING, _SHARE_SMOOTHING = 0.05, 0.02
_DOUBTED_TOKENS = 0.1


@dataclass(frozen=True)
class Parts:
    shares: Tensor
    """(rows, categories) proportions, with zeros where the concept is absent."""
    counts: dict[str, Tensor]
    """For each modality, the (features, categories) tokens that each category explains."""

    @property
    def purity(self) -> float:
        """The mean share of a row's largest category."""
        return float(self.shares.amax(1).sum() / self.shares.sum())


def find_parts(views: Mapping[str, Counts], members: Tensor, exact: bool) -> Parts | None:
    """Loosen clusters into parts, or give None if they are classes of rows.

    `exact` says that the rows look like true mixtures of this many categories.
    """
    counts = {name: transposed_matmul(view.x, members) for name, view in views.items()}
    loosened = members.lerp(members.mean(1, keepdim=True), 0.5)
    trial = _improve(Parts(loosened, counts), views, _TRIAL_STEPS)
    if exact:
        mixed = trial.purity < _LEAST_PURITY_IF_EXACT
    else:
        mixed = trial.purity < _LEAST_PURITY and _repeats(trial, views) < _MOST_REPEATS
    if mixed or _are_too_fine(list(views.values()), members):
        return _improve(trial, views, _FURTHER_STEPS)
    return None


def _improve(parts: Parts, views: Mapping[str, Counts], n_steps: int) -> Parts:
    """EM for an admixture. Unlike an encoder, it fits each row's shares freely."""
    shares, counts = parts.shares, dict(parts.counts)
    present = shares.sum(1, keepdim=True) > 0
    for _ in range(n_steps):
        tokens = torch.zeros_like(shares)
        for name, view in views.items():
            features = _frequencies(counts[name])
            slope, ratios = explain(view.x, shares, features)
            tokens += shares * slope
            counts[name] = features * transposed_matmul(ratios, shares)
        # A fraction of a token mostly votes for itself, which a collapsed sampler would forbid.
        shares = tokens.square() / (tokens + _DOUBTED_TOKENS) + _SHARE_SMOOTHING
        shares *= present / shares.sum(1, keepdim=True)
    return Parts(shares, counts)


def _repeats(parts: Parts, views: Mapping[str, Counts]) -> float:
    """How often two of a row's tokens are the same feature, as a multiple of the parts' chance."""
    seen = expected = 0.0
    for name, view in views.items():
        x, features = view.x, _frequencies(parts.counts[name])
        lengths = row_sums(x, x.values)
        chances = (parts.shares @ (features.T @ features) * parts.shares).sum(1)
        seen += float((row_sums(x, x.values.square()) - view.weights * lengths).sum())
        expected += float((lengths * (lengths - view.weights)) @ chances)
    return seen / expected if expected > 0 else 1.0


def _frequencies(counts: Tensor) -> Tensor:
    smoothed = counts + _FEATURE_SMOOTHING
    return smoothed.div_(smoothed.sum(0))


def _are_too_fine(views: list[View], members: Tensor) -> bool:
    """Whether there are many clusters, and half as many would predict rows nearly as well."""
    if not _MANY_CATEGORIES <= members.shape[1] <= members.sum() / _LEAST_ROWS_EACH:
        return False
    one, half = members.sum(1, keepdim=True), cluster(views, members.shape[1] // 2)
    least, middle, most = (evidence(views, found) for found in (one, half, members))
    # Where even one cluster predicts better, the evidence says nothing about their number.
    return least < most and most - middle < _LEAST_GAIN * (most - least)
