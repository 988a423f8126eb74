"""Whether a concept's categories are classes of rows or parts of them.

Each row's tokens are dealt into two halves. What the halves share is the row's own character,
free of the noise of sampling, however short the row is.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TypeAlias

import torch
from torch import Generator, Tensor

from pyro_mmlda.data.sparse_rows import SparseRows
from pyro_mmlda.kernels.sparse import matmul, mixture_log_kernel, row_sums
from pyro_mmlda.kernels.subspaces import orthonormal
from pyro_mmlda.start.choices import Choice
from pyro_mmlda.start.parts import Parts
from pyro_mmlda.start.views import Counts

Halves: TypeAlias = Mapping[str, tuple[SparseRows, SparseRows]]

_TRIAL_STEPS = 15
_STANDARD_ERRORS = 3.0
_MOST_UNEXPLAINED, _MOST_OVERFITTED = 0.02, 0.5
"""Shares of the rows' shared variation."""
_MANY_CATEGORIES, _LEAST_ROWS_EACH = 30, 10
"""With fewer, parts predict text at most about 2% better than classes do, and classify worse."""
_LEAST_GAIN = 0.15
"""Distinct classes owe 0.2 to 0.4 of their evidence to the second half of their number."""


def choose_kind(
    views: Mapping[str, Counts],
    members: Tensor,
    share_of_half: Callable[[], float],
    generator: Generator,
) -> Choice:
    """`share_of_half` gives the share of the clusters' evidence that half as many would have."""
    size, n_rows = members.shape[1], int(members.sum())
    is_sparse = all(view.is_sparse() for view in views.values())
    is_many = _MANY_CATEGORIES <= size <= n_rows / _LEAST_ROWS_EACH
    if is_sparse and is_many and (share := share_of_half()) > 1 - _LEAST_GAIN:
        return Choice("parts", f"Half as many classes would have {share:.0%} of their evidence.")
    if not 1 < size <= sum(view.x.width for view in views.values()) / 2:
        return Choice("classes", "With so few features or categories, mixing would not show.")
    halves = {name: _halves(view, generator) for name, view in views.items()}
    shared, spanned = _shared_variation(
        halves, Parts.of(views, members).improved(views, _TRIAL_STEPS)
    )
    score, unexplained = _z_score(shared - spanned), float(1 - spanned.sum() / shared.sum())
    # Rows may also vary too little, as when a feature never comes twice.
    limit = _MOST_UNEXPLAINED if score > 0 else _MOST_OVERFITTED
    if abs(score) > _STANDARD_ERRORS and abs(unexplained) > limit:
        return Choice("classes", "The rows vary in ways that no mixture of them would.")
    folds = torch.randint(2, (len(members), 1), generator=generator, device=members.device)
    gains = torch.cat([_gains(views, halves, members, folds == fold) for fold in (0, 1)])
    if _z_score(gains) > _STANDARD_ERRORS:
        reason = f"Mixtures explain the rows, and gain {gains.mean():.2g} nats on half a row."
        return Choice("parts", reason)
    return Choice("classes", "One class predicts half of a row as well as a mixture does.")


def _halves(view: Counts, generator: Generator) -> tuple[SparseRows, SparseRows]:
    x = view.x
    counts = x.values / view.weights[x.entry_rows()]
    if (counts - counts.round()).abs().le(1e-4 * counts).all():
        first = torch.binomial(counts.round(), torch.full_like(counts, 0.5), generator)
        return x.with_values(first), x.with_values(counts.round() - first)
    # Fractions have no tokens to deal, so each half draws its own.
    first, second = torch.poisson(x.values.expand(2, -1) / 2, generator)
    return x.with_values(first), x.with_values(second)


def _shared_variation(halves: Halves, parts: Parts) -> tuple[Tensor, Tensor]:
    """For each row, the product of its centred halves: in all, and within the parts' span."""
    usual = {
        name: (x := counts.sum(1, keepdim=True) + 1e-9) / x.sum()
        for name, counts in parts.counts.items()
    }
    # As in chi-square, but without giving the rarest features all the say.
    scales = {name: (x + 1 / len(x)).rsqrt() for name, x in usual.items()}
    directions = [(parts.frequencies(name) - usual[name]) * scales[name] for name in halves]
    bases = orthonormal(torch.cat(directions)).split([len(x) for x in directions])
    shared, images = [], []
    for (name, pair), basis in zip(halves.items(), bases, strict=True):
        centre, scale = usual[name], scales[name]
        a, b = (_frequencies(x) for x in pair)
        both = (row_sums(a, a.values) * row_sums(b, b.values))[:, None]
        along = centre * scale**2
        product = row_sums(a, a.values * b.values * scale[a.columns, 0] ** 2)[:, None]
        shared.append((product - matmul(a, along) - matmul(b, along) + centre.T @ along) * both)
        images.append(
            torch.stack(
                [(matmul(x, basis * scale) - centre.T @ (basis * scale)) * both for x in (a, b)]
            )
        )
    return torch.stack(shared).sum(0)[:, 0], torch.stack(images).sum(0).prod(0).sum(1)


def _gains(views: Mapping[str, Counts], halves: Halves, members: Tensor, fitted: Tensor) -> Tensor:
    """For each other row, how much better parts than classes predict a half from the other."""
    classes = Parts.of(views, members * fitted)
    parts = classes.improved(views, _TRIAL_STEPS)
    firsts = {name: replace(view, x=halves[name][0]) for name, view in views.items()}
    even = torch.full_like(parts.shares, 1 / parts.shares.shape[1])
    shares = Parts(even, parts.counts).improved(firsts, _TRIAL_STEPS, learn=False).shares
    lengths = torch.stack([row_sums(x, x.values) for x, _ in halves.values()]).sum(0)
    shares = shares.lerp(even, 1 / (1 + lengths[:, None]))
    first, second = torch.stack(
        [
            torch.stack([matmul(x, classes.frequencies(name).log()) for x in pair])
            for name, pair in halves.items()
        ]
    ).sum(0)
    as_class = ((first + (classes.shares.sum(0) + 1).log()).log_softmax(1) + second).logsumexp(1)
    mixed = [
        mixture_log_kernel(x, shares, parts.frequencies(name).T) for name, (_, x) in halves.items()
    ]
    return (torch.stack(mixed).sum(0) - as_class)[~fitted[:, 0] & (members.sum(1) > 0)]


def _frequencies(x: SparseRows) -> SparseRows:
    return x.with_values(x.values / row_sums(x, x.values).clamp_min(1)[x.entry_rows()])


def _z_score(terms: Tensor) -> float:
    return float(terms.sum() / (terms.std(correction=0) * len(terms) ** 0.5 + 1e-30))
