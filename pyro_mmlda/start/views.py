"""Modalities as the start sees them: features to embed, and scores under clusters."""

from dataclasses import dataclass

import torch
from torch import Tensor

from pyro_mmlda.data.batch import Batch, Values
from pyro_mmlda.data.schema import Schema
from pyro_mmlda.data.sparse_rows import SparseRows
from pyro_mmlda.kernels.normals import (
    SUSPECTED_SHARE,
    WIDEST_FULL,
    Normals,
    prior_rows,
    with_strays,
)
from pyro_mmlda.kernels.sparse import matmul, products_at, row_sums, transposed_matmul
from pyro_mmlda.models.categories import SMOOTHING

_FARTHEST, _UNEQUAL = 4.0, 1.5
_SPARSE, _DENSE = 0.1, 0.3
"""Shares of non-zeros, between which rare features lose their stress."""


def stress_power(density: float) -> float:
    """That to which a feature's rarity is raised, in counts with this share of non-zeros."""
    return min(1, max(0, (_DENSE - density) / (_DENSE - _SPARSE)))


@dataclass(frozen=True)
class Counts:
    """A modality of counts, already multiplied by its weights."""

    x: SparseRows
    observed: Tensor
    weights: Tensor

    @property
    def embedded(self) -> Tensor:
        """The rows whose features can be compared."""
        return self.observed

    def features(self, stress_rare: bool = True) -> Values:
        """Square roots in rows of unit length."""
        x = self.x
        values = x.values.sqrt() * (self.stress()[x.columns] if stress_rare else 1)
        lengths = row_sums(x, values**2).sqrt().clamp_min(1e-30)
        return x.with_values(values / lengths[x.entry_rows()])

    def stress(self) -> Tensor:
        """Inverse document frequencies if sparse. In a dense histogram the rare are noise."""
        x, n_rows = self.x, int(self.observed.sum())
        rarity = ((1 + n_rows) / (1 + x.by_column().offsets.diff())).log() + 0.1
        return rarity.pow(stress_power(self._density()))

    def is_sparse(self) -> bool:
        return self._density() < _SPARSE

    def _density(self) -> float:
        return len(self.x.values) / max(1, int(self.observed.sum()) * self.x.width)

    def scores(self, members: Tensor, smoothing: float) -> Tensor:
        """Each row's log-likelihood under each cluster, with the row left out of its own."""
        x, own = self.x, members.argmax(1)
        counts = transposed_matmul(x, members) + smoothing
        totals = counts.sum(0)
        scores = matmul(x, (counts / totals).log())
        rows, is_in = x.keep("rows", SparseRows.entry_rows), members.sum(1)
        own_counts = counts.take(x.columns.long() * len(totals) + own[rows])
        others = (own_counts - x.values * is_in[rows]).clamp_min(smoothing)
        lengths = row_sums(x, x.values)
        other_totals = (totals[own] - lengths * is_in).clamp_min(smoothing * x.shape[1])
        left_out = row_sums(x, x.values * others.log()) - lengths * other_totals.log()
        return scores.scatter(1, own[:, None], left_out[:, None])


@dataclass(frozen=True)
class Reals:
    """A modality of standardised values: zero in a row that is missing, and NaN in a cell."""

    x: Tensor
    observed: Tensor
    weights: Tensor
    steps: Tensor | float = 0.0
    """Between each feature's values, as for integers."""
    units: Tensor | None = None
    """The features' deviations, if they are few and differ."""

    @property
    def embedded(self) -> Tensor:
        """Among few features, a mean in place of a missing one would put a row in a false place."""
        whole = self.observed & ~self.x.isnan().any(1)
        is_enough = self.x.shape[1] <= WIDEST_FULL and 4 * whole.sum() > self.observed.sum()
        return whole if is_enough else self.observed

    def features(self) -> Values:
        return self.x.nan_to_num() * self.embedded[:, None]

    def scores(self, members: Tensor, smoothing: float) -> Tensor:
        x, members = self.x, members * self.observed[:, None]
        normals, sizes = Normals.of(x, members, self.steps), members.sum(0)
        if not normals.is_full:
            # Among many features, each cluster's own variances would sort rows by their size.
            normals = normals.pooled(sizes)
        squares, volumes = normals.rough_distances(x)
        # A row has drawn its own cluster's mean towards it, and has widened its covariance.
        squares = squares * (1 + members * ((sizes / (sizes - 1).clamp_min(0.5)) ** 2 - 1))
        if normals.is_full:
            kept = (1 - members * squares / (sizes + prior_rows(x.shape[1]))).clamp_min(0.05)
            squares, volumes = squares / kept, volumes + 0.5 * kept.log()
        return with_strays(-0.5 * squares - volumes, x, SUSPECTED_SHARE) * self.weights[:, None]


@dataclass(frozen=True)
class ShiftedCounts:
    """Counts under covariates. A cluster multiplies what the covariates alone would give."""

    counts: Counts
    design: Tensor
    usual: Tensor
    """(design's columns, features): from a row's design to its expected frequencies."""
    points: Tensor
    """What the covariates leave of the features."""

    @property
    def x(self) -> SparseRows:
        return self.counts.x

    @property
    def observed(self) -> Tensor:
        return self.counts.observed

    embedded = observed

    def features(self) -> Values:
        return self.points

    def scores(self, members: Tensor, smoothing: float) -> Tensor:
        x, own, prior = self.x, members.argmax(1), 1 + smoothing
        lengths, rows = row_sums(x, x.values), x.entry_rows()
        counts = transposed_matmul(x, members) + prior
        expected = (self.usual.T @ ((self.design * lengths[:, None]).T @ members)).clamp_min(
            0
        ) + prior
        ratios = counts / expected
        scores = matmul(x, ratios.log())
        scores -= lengths[:, None] * (self.design @ (self.usual @ ratios)).clamp_min(1e-3).log()
        # Without the row, its own cluster would have seen less of its features, and expected less.
        places = x.columns.long() * members.shape[1] + own[rows]
        own_expected = products_at(x, self.design, self.usual.T.contiguous()) * lengths[rows]
        seen = 1 - x.values / counts.take(places).clamp_min(x.values + prior)
        awaited = (1 - own_expected / expected.take(places)).clamp_min(0.5)
        return scores + members * row_sums(x, x.values * (seen / awaited).log())[:, None]


View = Counts | Reals | ShiftedCounts


def view_of(modality: str, batch: Batch, schema: Schema) -> View:
    x, observed = batch.values[modality], batch.observed[modality]
    weights = batch.row_weights(modality)
    if schema.kinds[modality] != "real":
        x = x if isinstance(x, SparseRows) else SparseRows.of(x.numpy())
        return Counts(x.with_values(x.values * weights[x.entry_rows()]), observed, weights)
    assert isinstance(x, Tensor)
    centre, unit = standard_units(x[observed])
    standard = ((x - centre) / unit).where(observed[:, None], 0)
    if x.shape[1] > WIDEST_FULL:
        # A feature that few rows have would otherwise gather them in a cluster of their own.
        return Reals(standard.clamp(-_FARTHEST, _FARTHEST), observed, weights)
    steps = torch.stack([_step(column) for column in standard[observed].T])
    return Reals(
        standard,
        observed,
        weights,
        steps,
        unit / unit.max() if unit.max() > _UNEQUAL * unit.min() else None,
    )


def _step(values: Tensor) -> Tensor:
    return values[~values.isnan()].unique().diff().median().nan_to_num()


def standard_units(x: Tensor) -> tuple[Tensor, Tensor]:
    """Each column's mean and deviation, or 1 for one that is constant."""
    centre = x.double().nanmean(0).nan_to_num().to(x)
    scale = (x - centre).square().nanmean(0).sqrt()
    return centre, torch.where(scale > 1e-6 * centre.abs(), scale, 1.0)


def left_out_scores(views: list[View], members: Tensor, smoothing: float = SMOOTHING) -> Tensor:
    """(rows, clusters): each row's log-likelihood under clusters made of the other rows."""
    return torch.stack([view.scores(members, smoothing) for view in views]).sum(0)
