"""The start for categories that are parts of rows, as topics are, and not classes of them."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from pyro_mmlda.inference.clustering import cluster, evidence
from pyro_mmlda.inference.views import Counts, View
from pyro_mmlda.kernels.sparse import SMALLEST_PROBABILITY, matmul, products_at, transposed_matmul

_TRIAL_STEPS, _FURTHER_STEPS = 10, 90
_LEAST_PURITY = 0.6
"""After the trial, rows of real classes give 0.7 to 0.95 of themselves to one category."""
_LEAST_PURITY_IF_EXACT = 0.8
_MANY_CATEGORIES = 30
"""With fewer, parts predict at most about 2% better than classes do, and classify worse."""
_LEAST_GAIN = 0.15
"""True classes owe 0.2 to 0.4 of their evidence to the second half of their number."""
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
    mixed = trial.purity < (_LEAST_PURITY_IF_EXACT if exact else _LEAST_PURITY)
    if mixed or _outnumber_classes(list(views.values()), members):
        return _improve(trial, views, _FURTHER_STEPS)
    return None


def _improve(parts: Parts, views: Mapping[str, Counts], n_steps: int) -> Parts:
    """EM for an admixture. Unlike an encoder, it fits each row's shares freely."""
    shares, counts = parts.shares, dict(parts.counts)
    present = shares.sum(1, keepdim=True) > 0
    for _ in range(n_steps):
        tokens = torch.zeros_like(shares)
        for name, view in views.items():
            features = counts[name] + _FEATURE_SMOOTHING
            features /= features.sum(0)
            probabilities = products_at(view.x, shares, features).add_(SMALLEST_PROBABILITY)
            ratios = view.x.with_values(view.x.values / probabilities)
            tokens += shares * matmul(ratios, features)
            counts[name] = features * transposed_matmul(ratios, shares)
        # A fraction of a token mostly votes for itself, which a collapsed sampler would forbid.
        shares = tokens.square() / (tokens + _DOUBTED_TOKENS) + _SHARE_SMOOTHING
        shares *= present / shares.sum(1, keepdim=True)
    return Parts(shares, counts)


def _outnumber_classes(views: list[View], members: Tensor) -> bool:
    """Whether there are many clusters, and half as many would predict rows nearly as well."""
    if members.shape[1] < _MANY_CATEGORIES:
        return False
    one, half = members.sum(1, keepdim=True), cluster(views, members.shape[1] // 2)
    least, middle, most = (evidence(views, found) for found in (one, half, members))
    return most - middle < _LEAST_GAIN * abs(most - least)
