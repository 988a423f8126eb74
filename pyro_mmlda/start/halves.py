"""Each row's tokens, dealt into two halves.

What the halves share is the row's own character, free of the noise of sampling, however short
the row is.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Generator, Tensor

from pyro_mmlda.kernels.sparse import matmul, mixture_log_kernel, row_frequencies, row_sums
from pyro_mmlda.kernels.subspaces import orthonormal
from pyro_mmlda.start.parts import Parts
from pyro_mmlda.start.views import Counts

_FOLD_IN_STEPS = 15


@dataclass(frozen=True)
class Halves:
    first: dict[str, Counts]
    second: dict[str, Counts]

    @classmethod
    def of(cls, views: Mapping[str, Counts], generator: Generator) -> Self:
        first, second = {}, {}
        for name, view in views.items():
            # The generator is the CPU's, so that every device starts alike.
            counts = (view.x.values / view.weights[view.x.entry_rows()]).cpu()
            if (counts - counts.round()).abs().le(1e-4 * counts).all():
                taken = torch.binomial(counts.round(), torch.full_like(counts, 0.5), generator)
                values = torch.stack([taken, counts.round() - taken])
            else:
                # Fractions have no tokens to deal, so each half draws its own.
                values = torch.poisson(view.x.values.cpu().expand(2, -1) / 2, generator)
            first[name], second[name] = (
                Counts(view.x.with_values(x), view.observed, view.observed.float())
                for x in values.to(view.x.values)
            )
        return cls(first, second)

    def shared_variation(self, parts: Parts) -> tuple[Tensor, Tensor]:
        """For each row, the product of its centred halves: in all, and within the parts' span."""
        totals = {name: counts.sum(1, keepdim=True) + 1e-9 for name, counts in parts.counts.items()}
        usual = {name: total / total.sum() for name, total in totals.items()}
        # As in chi-square, but without giving the rarest features all the say.
        scales = {name: (x + 1 / len(x)).rsqrt() for name, x in usual.items()}
        directions = [(parts.frequencies(name) - usual[name]) * scales[name] for name in usual]
        bases = orthonormal(torch.cat(directions)).split([len(x) for x in directions])
        products, images = [], []
        for (name, centre), scale, basis in zip(usual.items(), scales.values(), bases, strict=True):
            a, b = row_frequencies(self.first[name].x), row_frequencies(self.second[name].x)
            has_both = (row_sums(a, a.values) * row_sums(b, b.values))[:, None]
            along, onto = centre * scale.square(), basis * scale
            raw = row_sums(a, a.values * b.values * scale[a.columns, 0].square())[:, None]
            products.append(
                (raw - matmul(a, along) - matmul(b, along) + centre.T @ along) * has_both
            )
            images.append(
                (torch.stack([matmul(a, onto), matmul(b, onto)]) - centre.T @ onto) * has_both
            )
        return torch.stack(products).sum(0)[:, 0], torch.stack(images).sum(0).prod(0).sum(1)

    def under_classes(self, classes: Parts) -> Tensor:
        """Each second half's log-likelihood, given the first, if the row is of one category."""
        first, second = (
            torch.stack([matmul(x.x, classes.frequencies(m).log()) for m, x in half.items()]).sum(0)
            for half in (self.first, self.second)
        )
        return ((first + classes.shares.sum(0).log1p()).log_softmax(1) + second).logsumexp(1)

    def under_parts(self, parts: Parts) -> Tensor:
        """The same if the row is a mixture."""
        size = parts.shares.shape[1]
        even = replace(
            parts, shares=torch.full_like(parts.shares, 1 / size), alpha=max(parts.alpha, 1 / size)
        )
        shares = even.improved(self.first, _FOLD_IN_STEPS, learn=False).shares
        terms = [
            mixture_log_kernel(x.x, shares, parts.frequencies(m).T) for m, x in self.second.items()
        ]
        return torch.stack(terms).sum(0)
