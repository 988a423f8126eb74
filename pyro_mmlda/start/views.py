"""Modalities as the start sees them: features to embed, and scores under clusters."""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from functools import cached_property, partial, reduce
from typing import Any, TypeAlias, TypeVar

import torch
from torch import Tensor

from pyro_mmlda.data.batch import Batch, Values
from pyro_mmlda.data.rarity import SPARSE, rarity_stress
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
from pyro_mmlda.start.one_hot import largest

Scorer: TypeAlias = Callable[[float], Tensor]
"""From the count that is added to each feature to (rows, clusters) log-likelihoods."""

_FARTHEST, _UNEQUAL = 4.0, 1.5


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

    @cached_property
    def largest_weight(self) -> float:
        return float(self.weights.max())

    def features(self, stress_rare: bool = True) -> Values:
        """Square roots in rows of unit length."""
        x = self.x
        values = x.values.sqrt() * (self.stress()[x.columns] if stress_rare else 1)
        lengths = row_sums(x, values**2).sqrt().clamp_min(1e-30)
        return x.with_values(values / lengths[x.entry_rows()])

    def stress(self) -> Tensor:
        n_rows_with = self.x.by_column().offsets.diff().numpy(force=True)
        return self.x.values.new_tensor(rarity_stress(n_rows_with, int(self.observed.sum())))

    def is_sparse(self) -> bool:
        return len(self.x.values) < SPARSE * int(self.observed.sum()) * self.x.width

    def scorer(self, members: Tensor) -> Scorer:
        """Each row's log-likelihood under each cluster, with the row left out of its own."""
        x, own, is_in = self.x, largest(members), members.sum(1)
        counts, rows = transposed_matmul(x, members), x.entry_rows()
        totals, lengths = counts.sum(0), x.keep("lengths", lambda x: row_sums(x, x.values))
        index = torch.int32 if counts.numel() < 2**31 else torch.int64
        places = own.to(index).index_select(0, rows).add_(x.columns, alpha=len(totals))
        values = x.values if is_in.all() else x.values * is_in.index_select(0, rows)
        others = counts.view(-1).index_select(0, places).sub_(values).clamp_min_(0)
        other_totals = (totals[own] - lengths * is_in).clamp_min(0)

        def scores(smoothing: float) -> Tensor:
            added = smoothing * x.width
            found = matmul(x, (counts + smoothing).div_(totals + added).log_())
            left_out = row_sums(x, (others + smoothing).log_().mul_(x.values))
            left_out -= lengths * (other_totals + added).log()
            return found.scatter_(1, own[:, None], left_out[:, None])

        return scores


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

    def scorer(self, members: Tensor) -> Scorer:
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
        scores = with_strays(-0.5 * squares - volumes, x, SUSPECTED_SHARE) * self.weights[:, None]
        return lambda _: scores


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

    def scorer(self, members: Tensor) -> Scorer:
        return partial(self._scores, members)

    def _scores(self, members: Tensor, smoothing: float) -> Tensor:
        x, own, prior = self.x, largest(members), 1 + smoothing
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
ViewType = TypeVar("ViewType", bound=View)


def moved(view: ViewType, device: torch.device) -> ViewType:
    def move(part: Any) -> Any:
        if isinstance(part, Counts):
            return moved(part, device)
        return part.to(device) if isinstance(part, Values) else part

    if device == view.observed.device:
        return view
    return replace(view, **{part.name: move(getattr(view, part.name)) for part in fields(view)})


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


def joint_scorer(views: list[View], members: Tensor) -> Scorer:
    """Of each row under clusters made of the other rows."""
    scorers = [view.scorer(members) for view in views]
    return lambda smoothing: reduce(torch.add, (scores(smoothing) for scores in scorers))
