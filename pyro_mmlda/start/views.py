"""Modalities as the start sees them: features to embed, and scores under clusters."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import normalize

from pyro_mmlda.data.batch import Batch, Values
from pyro_mmlda.data.schema import Schema
from pyro_mmlda.data.sparse_rows import SparseRows
from pyro_mmlda.kernels.sparse import matmul, row_sums, transposed_matmul
from pyro_mmlda.kernels.subspaces import leading_subspace, orthonormal
from pyro_mmlda.models.categories import SMOOTHING

_POWER_STEPS = 6
_CORRECTED_RANK = 128


@dataclass(frozen=True)
class Counts:
    """A modality of counts, already multiplied by its weights."""

    x: SparseRows
    observed: Tensor
    weights: Tensor

    def features(self, stress_rare: bool) -> Values:
        """Square roots, times inverse document frequencies if asked, in rows of unit length."""
        x = self.x
        n_rows_with = x.by_column().offsets.diff()
        rarity = ((1 + self.observed.sum()) / (1 + n_rows_with)).log() + 0.1
        values = x.values.sqrt() * (rarity[x.columns] if stress_rare else 1)
        lengths = row_sums(x, values**2).sqrt().clamp_min(1e-30)
        return x.with_values(values / lengths[x.entry_rows()])

    def scores(self, members: Tensor, smoothing: float) -> Tensor:
        """Each row's log-likelihood under each cluster, with the row left out of its own."""
        x, own = self.x, members.argmax(1)
        counts = transposed_matmul(x, members) + smoothing
        totals = counts.sum(0)
        scores = matmul(x, (counts / totals).log())
        own_counts = counts.take(x.columns.long() * len(totals) + own[x.entry_rows()])
        others = (own_counts - x.values).clamp_min(smoothing)
        lengths = row_sums(x, x.values)
        other_totals = (totals[own] - lengths).clamp_min(smoothing * x.shape[1])
        left_out = row_sums(x, x.values * others.log()) - lengths * other_totals.log()
        return scores.scatter(1, own[:, None], left_out[:, None])


@dataclass(frozen=True)
class Reals:
    """A modality of standardised values, zero where missing."""

    x: Tensor
    observed: Tensor
    weights: Tensor

    def features(self, stress_rare: bool) -> Values:
        return self.x / self.x.shape[1] ** 0.5

    def scores(self, members: Tensor, smoothing: float) -> Tensor:
        members = members * self.observed[:, None]
        sizes = members.sum(0) + 1  # One imaginary row at the overall mean.
        means = members.T @ self.x / sizes[:, None]
        residuals = (self.x - members @ means)[self.observed]
        scale = residuals.square().mean(0).sqrt() + 0.05
        distances = torch.cdist(self.x / scale, means / scale) ** 2
        distances *= 1 + members * ((sizes / (sizes - 1).clamp_min(1)) ** 2 - 1)
        return -(0.5 * distances + scale.log().sum()) * self.weights[:, None]


View = Counts | Reals


def view_of(modality: str, batch: Batch, schema: Schema) -> View:
    x, observed, weights = (
        batch.values[modality],
        batch.observed[modality],
        batch.row_weights(modality),
    )
    if schema.kinds[modality] != "real":
        x = x if isinstance(x, SparseRows) else SparseRows.of(x.numpy())
        return Counts(x.with_values(x.values * weights[x.entry_rows()]), observed, weights)
    assert isinstance(x, Tensor)
    scale, centre = torch.std_mean(x[observed], dim=0, correction=0)
    standard = (x - centre) / torch.where(scale > 1e-6 * centre.abs(), scale, torch.inf)
    return Reals(standard * observed[:, None], observed, weights)


def without_covariates(view: View, design: Tensor) -> View:
    """Counts as the principal components of what the covariates in `design` leave unexplained."""
    rank = min(_CORRECTED_RANK, view.x.shape[1])
    # An effect on the logarithms of counts is curved in their square roots.
    components, variances = _principal_components(
        [view], rank, False, torch.cat([design, design**2], 1)
    )
    # Directions that are not there would be scaled up to noise.
    kept = variances >= 1e-4 * variances[-1]
    scales = (variances / variances[kept].mean().clamp_min(1e-30) * view.observed.sum()).sqrt()
    return Reals((components * scales)[:, kept], view.observed, view.observed.float())


def left_out_scores(views: list[View], members: Tensor, smoothing: float = SMOOTHING) -> Tensor:
    """(rows, clusters): each row's log-likelihood under clusters made of the other rows."""
    return torch.stack([view.scores(members, smoothing) for view in views]).sum(0)


def embed(views: list[View], rank: int) -> Tensor:
    """The rows' principal components, at unit length."""
    components, variances = _principal_components(views, rank, stress_rare=True)
    # Stressing the leading components, beyond their deviations, damps the noisy tail.
    return normalize(components * variances**0.75, dim=1)


def are_exact_mixtures(views: list[View], n_categories: int) -> bool:
    """Whether mixtures of this many categories account for all that is not noise.

    They fill one dimension fewer than their number, so the spectrum then drops sharply there.
    """
    # Plain square roots have even noise, above which the drop shows best.
    variances = _principal_components(views, n_categories, stress_rare=False)[1]
    return n_categories > 1 and bool(variances[0] < 0.5 * variances[1])


def _principal_components(
    views: list[View], rank: int, stress_rare: bool, design: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Those of the views' joined features, and their variances, in rising order.

    Subspace iteration on the rows' Gram matrix, which is never formed. Each view is centred on its
    observed rows and weighed by their share, so that rows do not gather by what they have. With a
    `design`, centring also removes whatever its columns explain.
    """
    seen = [view.observed[:, None].float() for view in views]
    removed = [orthonormal(rows if design is None else rows * design) for rows in seen]
    features = [view.features(stress_rare) for view in views]

    def times_gram(basis: Tensor) -> Tensor:
        total = torch.zeros_like(basis)
        for x, rows, known in zip(features, seen, removed, strict=True):
            image = matmul(x, transposed_matmul(x, basis - known @ (known.T @ basis)))
            total += (image - known @ (known.T @ image)) * rows.mean()
        return total

    basis = leading_subspace(times_gram, len(views[0].observed), rank + 8, _POWER_STEPS)
    variances, rotation = torch.linalg.eigh(basis.T @ times_gram(basis))
    return basis @ rotation[:, -rank:], variances[-rank:].clamp_min(0)
