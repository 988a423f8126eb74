"""The data-driven start of the topic models."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor

from pyro_mmlda.data.batch import CPU, Batch, Batcher
from pyro_mmlda.data.sample import SampleSize, collect, draw_rows
from pyro_mmlda.data.sparse_rows import SparseRows
from pyro_mmlda.data.structure import Structure
from pyro_mmlda.kernels.sparse import transposed_matmul
from pyro_mmlda.models.categories import SMOOTHING, Categories
from pyro_mmlda.models.effects import ContentEffects
from pyro_mmlda.models.priors import Concentrations
from pyro_mmlda.start.batch_effects import estimate_effects
from pyro_mmlda.start.clustering import cluster
from pyro_mmlda.start.parts import Parts, find_parts
from pyro_mmlda.start.views import Counts, View, are_exact_mixtures, view_of, without_covariates

SAMPLE_SIZE = SampleSize(least=1000, most=20_000, entries=16_000_000)
CLASSES_ANCHOR = 0.2
_PARTS_ANCHOR = 1.0
"""An encoder's rough proportions would blur the parts, so the tokens behind them count in full."""

Search: TypeAlias = Callable[[str, Structure, list[View], Mapping[str, Tensor]], Tensor]
"""Finds a concept's memberships from all its views. The last argument has its children's."""


def cluster_set_size(concept: str, structure: Structure, views: list[View], _: object) -> Tensor:
    return cluster(views, structure.sizes[concept])


@dataclass(frozen=True)
class Start:
    """Clusters of a sample of the rows, found on the CPU."""

    sample: Batcher
    coverage: dict[str, float]
    """The share of each modality's observed rows that is in the sample."""
    structure: Structure
    batch: Batch
    """The whole sample. Its real values are without the effects of covariates."""
    views: dict[str, View]
    effects: dict[str, ContentEffects]
    members: dict[str, Tensor]
    """Each concept's one-hot (rows, categories), with zeros where the concept is absent."""
    parts: dict[str, Parts] = field(default_factory=dict)
    """For the concepts whose categories are parts of rows."""
    exact: frozenset[str] = frozenset()
    """The other concepts whose rows look like exact mixtures of their categories."""

    @classmethod
    def find(
        cls, batcher: Batcher, structure: Structure, search: Search = cluster_set_size
    ) -> "Start":
        data = batcher.data
        size = SAMPLE_SIZE.for_data(len(data), batcher.n_entries())
        rows = draw_rows(data.observed.values(), size, per_mask=size // 10)
        sample = replace(batcher, data=collect(data, rows))
        coverage = {
            m: seen.sum() / data.observed[m].sum() for m, seen in sample.data.observed.items()
        }
        batch = replace(sample, device=CPU).whole()
        shifted = [name for name, names in batcher.schema.covariates.content.items() if names]
        effects = {name: estimate_effects(name, batch, batcher.schema) for name in shifted}
        with torch.no_grad():
            reals = {
                m: batch.dense(m) - found(batch) for m, found in effects.items() if found.is_real
            }
        batch = replace(batch, values=batch.values | reals)
        views = {name: view_of(name, batch, batcher.schema) for name in structure.widths}
        for name in (name for name in effects if name not in reals):
            views[name] = without_covariates(views[name], effects[name].design(batch))
        members: dict[str, Tensor] = {}
        # Children come first, since their categories are among their parent's views.
        for concept in sorted(structure.members, key=lambda name: -len(structure.lineage(name))):
            below = {child: members[child] for child in structure.children[concept]}
            own = [views[name] for name in structure.members[concept]]
            members[concept] = search(concept, structure, own + _category_views(below), below)
        sizes = {concept: members[concept].shape[1] for concept in structure.members}
        return cls(
            sample, coverage, replace(structure, n_categories=sizes), batch, views, effects, members
        )

    def with_admixtures(self) -> "Start":
        """Find the concepts whose rows are mixtures of their categories."""
        parts, exact = {}, set()
        for concept, names in self.structure.members.items():
            if self.structure.children[concept]:
                continue  # Its categories are classes of its children's.
            views = [self.views[name] for name in names]
            counted = {n: v for n, v in zip(names, views, strict=True) if isinstance(v, Counts)}
            is_exact = are_exact_mixtures(views, self.structure.n_categories[concept])
            if len(counted) == len(views) and (
                found := find_parts(counted, self.members[concept], is_exact)
            ):
                parts[concept] = found
            elif is_exact and not self.effects.keys() & set(names):
                exact.add(concept)
        return replace(self, parts=parts, exact=frozenset(exact))

    def some_rows(self) -> Batch:
        """From all over the sample, on the fit's device."""
        return self.sample.take(np.arange(0, len(self.sample), 1 + len(self.sample) // 128))

    def members_of(self, modality: str) -> Tensor:
        """Memberships in the categories of all the modality's concepts, where it is observed."""
        members = torch.cat([self.members[name] for name in self.structure.owners(modality)], 1)
        return members * self.batch.observed[modality][:, None]

    def categories(self, modality: str, priors: Concentrations) -> Categories:
        x, observed = self.batch.values[modality], self.batch.observed[modality]
        totals = [self._totals(concept, modality) for concept in self.structure.owners(modality)]
        n_owners = len(totals)
        sizes, sums = (torch.cat(parts) / n_owners for parts in zip(*totals, strict=True))
        overall = sums.sum(0) / sizes.sum()
        means = torch.where(sizes[:, None] > 0, sums / sizes[:, None], overall)
        if isinstance(x, SparseRows):
            variances = overall  # A Poisson's; the true ones would take a dense matrix.
        else:
            variances = (
                (x - self.members_of(modality) @ means / n_owners)[observed].square().mean(0)
            )
        anchor = self._per_sampled_row(modality, priors.anchor_of(modality))
        return Categories(means, sizes, variances, priors.beta[modality], anchor)

    def _totals(self, concept: str, modality: str) -> tuple[Tensor, Tensor]:
        """The weighted number of rows in each of a concept's categories, and their sum."""
        weights = self.batch.row_weights(modality)[:, None]
        if parts := self.parts.get(concept):
            return (parts.shares * weights).sum(0), parts.counts[modality].T.contiguous()
        x, members = self.batch.values[modality], self.members[concept] * weights
        return members.sum(0), transposed_matmul(x, members).T.contiguous()

    def anchors(self) -> dict[str, float]:
        """For each modality, the share of the start's tokens that counts in the prior."""

        def anchor(owners: set[str]) -> float:
            if owners & self.exact:
                # Where the model is true its likelihood finds the categories, and anchors mislead.
                return 0.0
            return _PARTS_ANCHOR if owners & self.parts.keys() else CLASSES_ANCHOR

        return {name: anchor(set(self.structure.owners(name))) for name in self.structure.widths}

    def _per_sampled_row(self, modality: str, anchor: float) -> float:
        """How many times each sampled row counts in the prior."""
        coverage = float(self.coverage[modality])
        if anchor and self.parts.keys() & set(self.structure.owners(modality)):
            return max(anchor, CLASSES_ANCHOR / coverage)
        return anchor / coverage


def cluster_topics(members: Mapping[str, Tensor], n_topics: int) -> Tensor:
    """One-hot (rows, topics): clusters of the rows by their categories."""
    return cluster(_category_views(members), n_topics)


def _category_views(members: Mapping[str, Tensor]) -> list[View]:
    """A row's category of each concept, as one token."""
    return [Counts(SparseRows.of(m.numpy()), m.sum(1) > 0, m.sum(1)) for m in members.values()]


def link_frequencies(topics: Tensor, categories: Tensor) -> Tensor:
    """(topics, categories): how often each topic's rows are in each category, smoothed."""
    counts = topics.T @ categories + SMOOTHING
    return counts / counts.sum(1, keepdim=True)
