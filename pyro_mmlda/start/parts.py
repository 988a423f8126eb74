"""The start for categories that are parts of rows, as topics are, and not classes of them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from pyro_mmlda.kernels.admixture import explain
from pyro_mmlda.kernels.sparse import transposed_matmul
from pyro_mmlda.start.views import Counts

_FEATURE_SMOOTHING, _SHARE_SMOOTHING = 0.05, 0.02
_DOUBTED_TOKENS = 0.1


@dataclass(frozen=True)
class Parts:
    shares: Tensor
    """(rows, categories) proportions, with zeros where the concept is absent."""
    counts: dict[str, Tensor]
    """For each modality, the (features, categories) tokens that each category explains."""

    @classmethod
    def of(cls, views: Mapping[str, Counts], members: Tensor) -> Self:
        """Clusters, loosened so that EM can move them."""
        counts = {name: transposed_matmul(view.x, members) for name, view in views.items()}
        return cls(members.lerp(members.mean(1, keepdim=True), 0.5), counts)

    def frequencies(self, modality: str) -> Tensor:
        smoothed = self.counts[modality] + _FEATURE_SMOOTHING
        return smoothed.div_(smoothed.sum(0))

    def improved(self, views: Mapping[str, Counts], n_steps: int, learn: bool = True) -> "Parts":
        """By EM for an admixture. Without `learn`, only the shares move."""
        found, present = self, self.shares.sum(1, keepdim=True) > 0
        for _ in range(n_steps):
            tokens, counts = torch.zeros_like(found.shares), dict(found.counts)
            for name, view in views.items():
                features = found.frequencies(name)
                slope, ratios = explain(view.x, found.shares, features)
                tokens += found.shares * slope
                if learn:
                    counts[name] = features * transposed_matmul(ratios, found.shares)
            # A fraction of a token mostly votes for itself, which a collapsed sampler would forbid.
            shares = tokens.square() / (tokens + _DOUBTED_TOKENS) + _SHARE_SMOOTHING
            found = Parts(shares * present / shares.sum(1, keepdim=True), counts)
        return found
