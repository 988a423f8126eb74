"""All that a fit keeps of its rows in order to recognise ones that are new."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.random import Generator

from pyro_mmlda.data.batch import inference_rows
from pyro_mmlda.data.matrices import Array, flat
from pyro_mmlda.data.multimodal import MultimodalData
from pyro_mmlda.data.sample import draw_rows
from pyro_mmlda.data.schema import Schema
from pyro_mmlda.data.slices import even_slices
from pyro_mmlda.data.structure import Structure
from pyro_mmlda.novelty.centres import FAR, Centres, Sources, Trend, is_known
from pyro_mmlda.novelty.features import CountFeatures, Features, Points, RealFeatures
from pyro_mmlda.novelty.references import N_REFERENCES, References, excess

_SHORTENED_ROWS = 500


class Sighting(NamedTuple):
    """A modality in some rows."""

    places: Array
    """Among those rows, of the ones that have it."""
    points: Points
    whole: Points
    """The same rows, before any were shortened."""


Sightings = Mapping[str, Sighting]


@dataclass(frozen=True)
class FamiliarNode:
    """A node's categories, as all the modalities at or below it show them."""

    modalities: list[str]
    references: References
    centres: dict[str, Centres] = field(default_factory=dict)
    trends: dict[str, Trend] = field(default_factory=dict)

    def novelty(self, seen: Sightings, n_rows: int) -> Array:
        ratios = self._ratios(seen, n_rows, None)
        has, sums, found = ratios[:, 0] > 0, ratios.sum(2), np.zeros(n_rows)
        patterns, numbers = np.unique(has, axis=0, return_inverse=True)
        for number in np.flatnonzero(patterns.any(1)):
            own = excess(sums[numbers == number], patterns[number].sum())
            found[numbers == number] = self.references.shares_below(own, patterns[number])
        return found

    def with_modalities(self, names: list[str]) -> Self:
        names = list(dict.fromkeys([*self.modalities, *names]))
        return replace(self, modalities=names, references=self.references.widened(len(names)))

    def with_centres(self, seen: Sightings, members: Array) -> Self:
        centres = dict(self.centres)
        for name in (name for name in self.modalities if name in seen):
            places, points, _ = seen[name]
            centres[name] = (centres.get(name) or Centres.empty(points)).joined(
                points, members[places]
            )
        return replace(self, centres=centres)

    def with_trends(self, seen: Sightings, members: Array) -> Self:
        """For the modalities that have none yet, from rows of many lengths."""
        logs = self._log_distances(seen, members)
        totals = np.zeros(members.shape)
        for name, x in logs.items():
            totals[seen[name].places] += x
        trends, nearest = dict(self.trends), totals.argmin(1)
        for name in (name for name in logs if name not in trends):
            places, points, whole = seen[name]
            own = logs[name][np.arange(len(places)), nearest[places]]
            if (usable := is_known(own) & (points.lengths > 0)).any():
                usual = float(np.median(whole.lengths))
                trends[name] = Trend.of(own[usable], points.lengths[usable], usual)
        return replace(self, trends=trends)

    def with_references(self, seen: Sightings, members: Array, rng: Generator) -> Self:
        ratios = self._ratios(seen, len(members), members)
        usable = ratios.any((1, 2)) & is_known(np.log1p(ratios.sum(2).min(1)))
        if self.references.n_offered:
            # A row that has just begun a category was new, and so is no example of a known one.
            sizes = [x.sizes for x in self.centres.values() if len(x.sizes) == members.shape[1]]
            usable &= members @ np.max([np.zeros(members.shape[1]), *sizes], 0) > 1
        return replace(self, references=self.references.joined(ratios[usable], rng))

    def _log_distances(self, seen: Sightings, members: Array | None) -> dict[str, Array]:
        return {
            name: self.centres[name].log_distances(
                x.points, None if members is None else Sources(x.whole, members[x.places])
            )
            for name, x in seen.items()
            if name in self.centres
        }

    def _ratios(self, seen: Sightings, n_rows: int, members: Array | None) -> Array:
        """(rows, categories, modalities) multiples of the usual distance, or 0 if not seen."""
        size = max((len(x.sizes) for x in self.centres.values()), default=1)
        found = np.zeros((n_rows, size, len(self.modalities)))
        for name, logs in self._log_distances(seen, members).items():
            if name in self.trends:
                places, number = seen[name].places, self.modalities.index(name)
                found[places, :, number] = FAR
                found[places, : logs.shape[1], number] = self.trends[name].ratios(
                    logs, seen[name].points.lengths
                )
        # A category that has never had one of a row's modalities is judged by the others.
        is_measured = (found > 0) & (found < FAR)
        n_measured = is_measured.sum(2, keepdims=True)
        means = (found * is_measured).sum(2, keepdims=True) / n_measured.clip(1)
        return np.where((found == FAR) & (n_measured > 0), means, found)


@dataclass(frozen=True)
class Familiar:
    features: dict[str, Features] = field(default_factory=dict)
    nodes: dict[str, FamiliarNode] = field(default_factory=dict)

    def novelty(self, data: MultimodalData, node: str) -> Array:
        own = self.nodes[node]
        per_row = len(own.modalities) * max((len(x.sizes) for x in own.centres.values()), default=1)
        parts = []
        for rows in even_slices(slice(0, len(data)), inference_rows(per_row)):
            seen = self._sightings(data[rows].select(own.trends.keys() & data.matrices))
            parts.append(own.novelty(seen, rows.stop - rows.start))
        return np.concatenate(parts)

    def joined(
        self,
        data: MultimodalData,
        schema: Schema,
        structure: Structure,
        members: Mapping[str, Array],
        rng: Generator,
    ) -> "Familiar":
        """With further rows, given each node's one-hot (rows, categories) memberships."""
        features = {name: x.widened(schema.width(name)) for name, x in self.features.items()}
        for name in (m for m, seen in data.observed.items() if seen.any() and m not in features):
            form = RealFeatures if schema.kinds[name] == "real" else CountFeatures
            features[name] = form.of(flat(data.matrices[name][data.observed[name]]))
        new = Familiar(features, {})
        seen = new._sightings(data)
        judged = draw_rows(
            data.observed.values(),
            N_REFERENCES,
            N_REFERENCES // 10,
            torch.Generator().manual_seed(int(rng.integers(2**62))),
        )
        few = seen if len(judged) == len(data) else new._sightings(data, judged)
        trial = np.concatenate([judged, np.resize(rng.permutation(judged), _SHORTENED_ROWS)])
        cuts = rng.random(len(trial)) * (np.arange(len(trial)) >= len(judged))
        of_many_lengths = cache(lambda: new._sightings(data, trial, cuts, rng))
        for name in structure.sizes:
            node = self.nodes.get(name) or FamiliarNode([], References.empty())
            node = node.with_modalities(_at_or_below(name, structure)).with_centres(
                seen, members[name]
            )
            if (node.centres.keys() - node.trends.keys()) & seen.keys():
                node = node.with_trends(of_many_lengths(), members[name][trial])
            new.nodes[name] = node.with_references(few, members[name][judged], rng)
        return new

    def _sightings(
        self,
        data: MultimodalData,
        rows: Array | None = None,
        cuts: Array | None = None,
        rng: Any = None,
    ) -> dict[str, Sighting]:
        """Of all rows or some, which `cuts` may shorten."""
        rows, found = np.arange(len(data)) if rows is None else rows, {}
        for name, matrix in data.matrices.items():
            if len(places := np.flatnonzero(data.observed[name][rows])):
                features, x = self.features[name], flat(matrix[rows[places]])
                points = whole = features.points(x)
                if (
                    cuts is not None
                    and (short := features.shortened(x, cuts[places], rng)) is not x
                ):
                    points = features.points(short)
                found[name] = Sighting(places, points, whole)
        return found


def _at_or_below(node: str, structure: Structure) -> list[str]:
    concepts = (concept for concept in structure.members if node in structure.lineage(concept))
    return [name for concept in concepts for name in structure.members[concept]]
