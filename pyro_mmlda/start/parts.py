"""The start for categories that are parts of rows, as topics are, and not classes of them."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from pyro_mmlda.kernels.admixture import explain
from pyro_mmlda.kernels.sparse import transposed_matmul
from pyro_mmlda.start.views import Counts

_DOUBTED_TOKENS = 0.1
_TOKENS_FOR_EACH = 150
_LEAST_STEPS, _MOST_STEPS, _WORK = 22, 400, 100_000_000
_ENOUGH_STEPS = 140
"""Where fewer are affordable, momentum makes up for the rest."""
_PARTS_WITH_A_FULL_PRIOR = 50


@dataclass(frozen=True)
class Parts:
    shares: Tensor
    """(rows, categories) proportions, with zeros where the concept is absent."""
    counts: dict[str, Tensor]
    """For each modality, the (features, categories) tokens that each category explains."""
    alpha: float = 0.02
    beta: float = 0.05
    """The tokens that are added to each of a row's categories, and to each feature."""

    @classmethod
    def of(cls, views: Mapping[str, Counts], members: Tensor, **smoothing: float) -> Self:
        """Clusters, loosened so that EM can move them."""
        counts = {name: transposed_matmul(view.x, members) for name, view in views.items()}
        return cls(members.lerp(members.mean(1, keepdim=True), 0.5), counts, **smoothing)

    def frequencies(self, modality: str) -> Tensor:
        smoothed = self.counts[modality] + self.beta
        return smoothed.div_(smoothed.sum(0))

    def improved(self, views: Mapping[str, Counts], n_steps: int, learn: bool = True) -> Self:
        """By EM for an admixture. Without `learn`, only the shares move."""
        found, present = self, self.shares.sum(1, keepdim=True) > 0
        # Weights balance the views, but a weight that all share would only blur the parts.
        weight = min(1.0, max(view.largest_weight for view in views.values()))
        for _ in range(n_steps):
            tokens, counts = torch.zeros_like(found.shares), dict(found.counts)
            for name, view in views.items():
                features = found.frequencies(name)
                slope, ratios = explain(view.x, found.shares, features)
                tokens.addcmul_(found.shares, slope, value=1 / weight)
                if learn:
                    counts[name] = transposed_matmul(ratios, found.shares).mul_(features)
            # A fraction of a token mostly votes for itself, which a collapsed sampler would forbid.
            shares = tokens.square().div_(tokens.add_(_DOUBTED_TOKENS)).add_(self.alpha)
            shares *= present / shares.sum(1, keepdim=True)
            found = replace(found, shares=shares, counts=counts)
        return found

    def beyond(self, last: Self, momentum: float) -> Self:
        """Further along the step that has led here, in logarithms so that all stays positive."""

        def further(now: Tensor, before: Tensor, floor: float) -> Tensor:
            return (now + floor).div_(before + floor).log_().mul_(momentum).exp_().mul_(now)

        shares = further(self.shares, last.shares, 1e-30)
        counts = {name: further(x, last.counts[name], self.beta) for name, x in self.counts.items()}
        shares /= shares.sum(1, keepdim=True).clamp_min(1e-30)
        return replace(self, shares=shares, counts=counts)

    def cpu(self) -> Self:
        counts = {name: x.cpu() for name, x in self.counts.items()}
        return replace(self, shares=self.shares.cpu(), counts=counts)


def find_parts(views: Mapping[str, Counts], members: Tensor, alpha: float) -> Parts:
    """Loosen clusters into parts, for rows whose proportions have about this concentration."""
    size = members.shape[1]
    n_tokens = max(float(x.x.values.sum() / x.weights.sum()) for x in views.values())
    # In short rows, shares that are drawn to the middle would push the parts too far apart.
    alpha = max(Parts.alpha, min(alpha / 2, n_tokens / size / _TOKENS_FOR_EACH))
    work = sum(len(view.x.values) for view in views.values()) * size
    found = ahead = Parts.of(views, members, alpha=alpha, beta=Parts.beta * thinning(size))
    n_steps = min(_MOST_STEPS, max(_LEAST_STEPS, _WORK // work))
    for _ in range(n_steps):
        found, last = ahead.improved(views, 1), found
        ahead = (
            found.beyond(last, 1 - n_steps / _ENOUGH_STEPS) if n_steps < _ENOUGH_STEPS else found
        )
    return found


def thinning(n_parts: int) -> float:
    """The factor of a feature's prior count in each part.

    Many parts have few tokens each, which the usual prior would drown.
    """
    return min(1.0, _PARTS_WITH_A_FULL_PRIOR / n_parts)
