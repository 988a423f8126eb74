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
_LEAST_STEPS, _MOST_STEPS, _WORK = 120, 400, 100_000_000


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
        weight = min(1.0, max(float(view.weights.max()) for view in views.values()))
        for _ in range(n_steps):
            tokens, counts = torch.zeros_like(found.shares), dict(found.counts)
            for name, view in views.items():
                features = found.frequencies(name)
                slope, ratios = explain(view.x, found.shares, features)
                tokens.addcmul_(found.shares, slope, value=1 / weight)
                if learn:
                    counts[name] = features * transposed_matmul(ratios, found.shares)
            # A fraction of a token mostly votes for itself, which a collapsed sampler would forbid.
            shares = tokens.square() / (tokens + _DOUBTED_TOKENS) + self.alpha
            shares *= present / shares.sum(1, keepdim=True)
            found = replace(found, shares=shares, counts=counts)
        return found


def find_parts(views: Mapping[str, Counts], members: Tensor, alpha: float) -> Parts:
    """Loosen clusters into parts, for rows whose proportions have about this concentration."""
    n_tokens = max(float(x.x.values.sum() / x.weights.sum()) for x in views.values())
    # In short rows, shares that are drawn to the middle would push the parts too far apart.
    alpha = max(Parts.alpha, min(alpha / 2, n_tokens / members.shape[1] / _TOKENS_FOR_EACH))
    work = sum(len(view.x.values) for view in views.values()) * members.shape[1]
    n_steps = min(_MOST_STEPS, max(_LEAST_STEPS, _WORK // work))
    return Parts.of(views, members, alpha=alpha).improved(views, n_steps)
