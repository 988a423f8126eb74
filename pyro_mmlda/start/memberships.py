"""The data-driven start of the topic models."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import TypeAlias, cast

import numpy as np
import torch
from torch import Generator, Tensor

from pyro_mmlda.data.batch import CPU, Batch, Batcher
from pyro_mmlda.data.label_codes import LabelCodes
from pyro_mmlda.data.sample import SampleSize, collect, draw_from_each, draw_rows
from pyro_mmlda.data.sparse_rows import SparseRows
from pyro_mmlda.data.structure import Structure
from pyro_mmlda.kernels.normals import Normals
from pyro_mmlda.kernels.sparse import transposed_matmul
from pyro_mmlda.models.categories import SMOOTHING, Categories
from pyro_mmlda.models.effects import ContentEffects
from pyro_mmlda.models.priors import Concentrations
from pyro_mmlda.runtime.isolation import threads_for
from pyro_mmlda.start.choices import Choice
from pyro_mmlda.start.clustering import Clustering, Clusters
from pyro_mmlda.start.correction import correct
from pyro_mmlda.start.embedding import MAX_RANK
from pyro_mmlda.start.halves import Halves
from pyro_mmlda.start.kinds import (
    Verdict,
    are_explained,
    choose_kind,
    has_many_categories,
    kind_if_redundant,
)
from pyro_mmlda.start.labelled import choose_trust, cluster_by_labels
from pyro_mmlda.start.parts import Parts, find_parts
from pyro_mmlda.start.views import Counts, Reals, View, moved, view_of

SAMPLE_SIZE = SampleSize(least=1000, most=20_000, entries=16_000_000)
_LEAST_SAY_OF_COUNTS = 0.25
_TRIAL_SIZE = 10

Search: TypeAlias = Callable[[str, Structure, Clustering, Mapping[str, Tensor]], Clusters]
"""Finds a concept's clusters. The last argument has its children's memberships."""


def cluster_set_size(concept: str, structure: Structure, rows: Clustering, _: object) -> Clusters:
    return rows.divide(structure.sizes[concept])


@dataclass(frozen=True)
class Start:
    """Clusters of a sample of the rows, found on the fit's device and kept on the CPU."""

    sample: Batcher
    coverage: dict[str, float]
    """The share of each modality's observed rows that is in the sample."""
    structure: Structure
    batch: Batch
    """The whole sample. Its real values are without the effects of covariates."""
    views: dict[str, View]
    effects: dict[str, ContentEffects]
    generator: Generator
    labels: dict[str, LabelCodes]
    """Those of the sample's rows, for the concepts that have any."""
    members: dict[str, Tensor] = field(default_factory=dict)
    """Each concept's one-hot (rows, categories), with zeros where the concept is absent."""
    parts: dict[str, Parts] = field(default_factory=dict)
    """For the concepts whose counts have been loosened from clusters into parts."""
    choices: dict[str, dict[str, Choice]] = field(default_factory=dict)
    """By concept."""

    @classmethod
    def find(
        cls,
        batcher: Batcher,
        structure: Structure,
        generator: Generator,
        kinds: Mapping[str, Choice],
        search: Search = cluster_set_size,
        labels: Mapping[str, LabelCodes] | None = None,
    ) -> "Start":
        """`kinds` are those of the concepts for which the data is not to decide."""
        data, labels = batcher.data, labels or {}
        size = SAMPLE_SIZE.for_data(len(data), batcher.n_entries())
        rows = draw_rows(data.observed.values(), size, size // 10, generator)
        for given in labels.values():
            rows = np.union1d(rows, draw_from_each(given.codes, size // 2, generator))
        sample = replace(batcher, data=collect(data, rows))
        coverage = {
            m: seen.sum() / data.observed[m].sum() for m, seen in sample.data.observed.items()
        }
        batch = replace(sample, device=CPU).whole()
        views = {name: view_of(name, batch, batcher.schema) for name in structure.widths}
        effects = {}
        for name in (name for name, names in batcher.schema.covariates.content.items() if names):
            size = structure.total_categories(name)
            size = _TRIAL_SIZE if set(structure.owners(name)) & set(structure.automatic) else size
            effects[name], batch, views[name] = correct(
                name, batch, batcher.schema, size, generator
            )
        labels = {c: given.of(rows) for c, given in labels.items()}
        start = cls(sample, coverage, structure, batch, views, effects, generator, labels)
        # Children come first, since their categories are among their parent's views.
        order = sorted(structure.members, key=lambda name: -len(structure.lineage(name)))
        with threads_for(sample.n_entries() + len(rows) * max(MAX_RANK, *structure.sizes.values())):
            for concept in order:
                start._cluster(concept, search, kinds.get(concept))
        sizes = {concept: start.members[concept].shape[1] for concept in structure.members}
        return replace(start, structure=replace(structure, n_categories=sizes))

    def _cluster(self, concept: str, search: Search, stated: Choice | None) -> None:
        names, children = self.structure.members[concept], self.structure.children[concept]
        below = {child: self.members[child] for child in children}
        generator = self.generator.clone_state()  # So a concept starts as it would alone.
        views = [self.views[name] for name in names] + _category_views(below)
        rows = self._clustering(views, generator)
        if concept in self.labels:
            self._follow_labels(concept, rows, search(concept, self.structure, rows, below))
            return
        size, clusters = self.structure.sizes[concept], None
        is_set = concept not in self.structure.automatic
        if is_set and has_many_categories(self._mixing(concept, rows), rows, size):
            # EM will reshape parts, so a search for their best clusters would be wasted.
            rough = rows.rough(size)
            stated = stated or kind_if_redundant(rows, rough)
            clusters = rough if stated and stated.value == "parts" else None
        self._follow_data(
            concept, rows, clusters or search(concept, self.structure, rows, below), stated
        )

    def _clustering(self, views: list[View], generator: Generator) -> Clustering:
        return Clustering([moved(view, self.sample.device) for view in views], generator)

    def _counted(self, concept: str, rows: Clustering) -> dict[str, Counts]:
        """Its views of plain counts."""
        views = zip(self.structure.members[concept], rows.views, strict=False)
        return {m: view for m, view in views if isinstance(view, Counts) and m not in self.effects}

    def _mixing(self, concept: str, rows: Clustering) -> dict[str, Counts]:
        """The same, or none if they have too little say to show whether the rows are mixtures."""
        counted, says = self._counted(concept, rows), self._by_source(concept, rows.says)
        is_enough = sum(says[name] for name in counted) >= _LEAST_SAY_OF_COUNTS
        return counted if is_enough and not self.structure.children[concept] else {}

    def _follow_labels(self, concept: str, rows: Clustering, usual: Clusters) -> None:
        labels = self.labels[concept]
        members, owners, says = cluster_by_labels(rows, labels, usual.members)
        clusters = rows.judge(members, "the labels, spread to the other rows")
        self.members[concept] = members.cpu()
        self.choices[concept] = {
            "kind": Choice("classes", "It has labels."),
            "clusters": Choice(clusters.method, clusters.describe()),
            "says": Choice(self._by_source(concept, says), "Each counts as the labels follow it."),
            "labels": Choice(
                owners, f"Each category's, from {labels.labelled.sum():,} labelled rows."
            ),
            "trust": choose_trust(clusters, usual),
        }
        if concept in self.structure.automatic:
            reason = "It is the best in history_, or one for each label if that is more."
            self.choices[concept]["n_categories"] = Choice(len(owners), reason)

    def _follow_data(
        self, concept: str, rows: Clustering, clusters: Clusters, stated: Choice | None
    ) -> None:
        says, counted = self._by_source(concept, rows.says), self._counted(concept, rows)
        if stated:
            verdict = Verdict(stated)
        elif not self._mixing(concept, rows):
            verdict = Verdict(Choice("classes", "Only plain counts could show any mixing."))
        else:
            verdict = choose_kind(counted, rows, clusters)
        if verdict.kind.value == "parts" and counted:
            # A real value is one token, and so says little of a mixture.
            self.parts[concept] = find_parts(counted, clusters.members, verdict.alpha).cpu()
        elif verdict.kind.value == "classes":
            clusters = rows.respent(rows.by_em(clusters) if verdict.is_exact else clusters)
        self.members[concept], size = clusters.members.cpu(), clusters.members.shape[1]
        self.choices[concept] = {
            "kind": verdict.kind,
            "clusters": Choice(clusters.method, clusters.describe()),
            "says": Choice(says, "Each counts as far as clusters help to predict it."),
        }
        if concept in self.structure.automatic:
            self.choices[concept]["n_categories"] = Choice(size, "It is the best in history_.")

    def _by_source(self, concept: str, says: list[float]) -> dict[str, float]:
        children = (f"concept {name}" for name in self.structure.children[concept])
        return dict(zip([*self.structure.members[concept], *children], says, strict=True))

    def kind(self, concept: str) -> str:
        return self.choices[concept]["kind"].value

    def are_mixtures(self, concept: str) -> bool:
        """Whether a concept has parts, which explain all that varies in its counts."""
        if concept not in self.parts:
            return False
        parts = self.parts[concept]
        views = {name: cast(Counts, self.views[name]) for name in parts.counts}
        return are_explained(Halves.of(views, self.generator.clone_state()), parts)

    def some_rows(self) -> Batch:
        """From all over the sample, on the fit's device."""
        return self.sample.take(np.arange(0, len(self.sample), 1 + len(self.sample) // 128))

    def members_of(self, modality: str) -> Tensor:
        """Memberships in the categories of all the modality's concepts, where it is observed."""
        members = torch.cat([self.members[name] for name in self.structure.owners(modality)], 1)
        return members * self.batch.observed[modality][:, None]

    def categories(self, modality: str, priors: Concentrations) -> Categories:
        x, owners = self.batch.values[modality], self.structure.owners(modality)
        totals = [self._totals(concept, modality) for concept in owners]
        sizes, sums = (torch.cat(parts) / len(owners) for parts in zip(*totals, strict=True))
        overall = sums.sum(0) / sizes.sum()
        means = torch.where(sizes[:, None] > 0, sums / sizes[:, None], overall)
        found = Categories(
            means,
            sizes,
            overall,  # A Poisson's variances; the true ones would take a dense matrix.
            priors.beta[modality],
            priors.anchor_of(modality) / float(self.coverage[modality]),
            are_classes=all(self.kind(concept) == "classes" for concept in owners),
        )
        if isinstance(x, SparseRows):
            return found
        members, seen = self.members_of(modality), self.batch.observed[modality]
        residuals = (x - members @ means / len(owners))[seen]
        found = replace(found, variances=residuals.square().nanmean(0).nan_to_num())
        standard = (x[seen] - found.overall_mean()) / found.overall_scale()
        steps = view.steps if isinstance(view := self.views[modality], Reals) else 0.0
        each = [Normals.of(standard, self.members[concept][seen], steps) for concept in owners]
        return replace(found, normals=Normals(*map(torch.cat, zip(*each, strict=True))))

    def _totals(self, concept: str, modality: str) -> tuple[Tensor, Tensor]:
        """The weighted number of rows in each of a concept's categories, and their sum."""
        weights, parts = self.batch.row_weights(modality)[:, None], self.parts.get(concept)
        if parts and modality in parts.counts:
            return (parts.shares * weights).sum(0), parts.counts[modality].T.contiguous()
        x, members = self.batch.values[modality], self.members[concept] * weights
        if modality in self.batch.holes:
            # Each cluster's known values stand in for those that it lacks.
            assert isinstance(x, Tensor)
            known = members.T @ (~x.isnan()).to(x)
            usual = x[self.batch.observed[modality]].nanmean(0).nan_to_num()
            means = torch.where(known > 0, members.T @ x.nan_to_num() / known, usual)
            return members.sum(0), means * members.sum(0)[:, None]
        return members.sum(0), transposed_matmul(x, members).T.contiguous()

    def cluster_topics(self, members: Mapping[str, Tensor], n_topics: int) -> Tensor:
        """One-hot (rows, topics): clusters of the rows by their categories."""
        rows = self._clustering(_category_views(members), self.generator)
        return rows.divide(n_topics).members.cpu()


def _category_views(members: Mapping[str, Tensor]) -> list[View]:
    """A row's category of each concept, as one token."""
    return [Counts(SparseRows.of(m.numpy()), m.sum(1) > 0, m.sum(1)) for m in members.values()]


def link_frequencies(together: Tensor) -> Tensor:
    """(topics, categories): how often each topic's rows are in each category, smoothed."""
    counts = together + SMOOTHING
    return counts / counts.sum(1, keepdim=True)
