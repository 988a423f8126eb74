"""`partial_fit` in closed form: rows are given categories, and every part follows from the sums."""

import copy
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from pyro_mmlda.data.batch import CPU, Batch, Batcher, as_scipy, inference_rows
from pyro_mmlda.data.label_codes import LabelCodes
from pyro_mmlda.data.label_counts import LabelCounts
from pyro_mmlda.data.matrices import Array
from pyro_mmlda.data.structure import TOPICS
from pyro_mmlda.engines import stages
from pyro_mmlda.engines.amortized import AmortizedEngine
from pyro_mmlda.engines.remembering import is_mixed, mixed, points_of, rows_of
from pyro_mmlda.engines.resizing import Blank, with_sizes
from pyro_mmlda.engines.sizing import note_slots
from pyro_mmlda.growth.controller import Growth, record_decision, warn_at_cap
from pyro_mmlda.guides.encoders import NormalEncoder
from pyro_mmlda.guides.evidence import FIRST_VOTE_SHARE
from pyro_mmlda.models.likelihoods import Mixture
from pyro_mmlda.models.sticks import StickLink
from pyro_mmlda.online.decoders import with_tokens, with_vectors
from pyro_mmlda.online.memory import Memory
from pyro_mmlda.online.moments import TINY, Points, padded
from pyro_mmlda.online.naming import place_labelled
from pyro_mmlda.online.sorting import Sorting
from pyro_mmlda.online.tally import COMPARED_ROWS, Tally
from pyro_mmlda.start.memberships import link_frequencies
from pyro_mmlda.svi.training import Record

_GUIDES_SAY, _MOST_DOUBT = 0.5, 4.0
"""The guide knows the other concepts too, but is slow to believe in a young category."""
_SURE_PRECISION = 4.0
"""That of a parent's evidence, once growth has undone what training had taught it."""


@dataclass
class Absorber:
    """Holds the engine so far. The one that it is given is never changed."""

    engine: AmortizedEngine
    blank: Blank
    growth: Growth | None
    label_counts: dict[str, LabelCounts]
    history: list[Record] = field(default_factory=list)
    capped: set[str] = field(default_factory=set)

    @torch.no_grad()
    def absorb(self, rows: Batcher, labels: Mapping[str, LabelCodes]) -> None:
        size = COMPARED_ROWS if self.growth else inference_rows(self.engine.dense_width())
        for batch in rows.in_order(size):
            positions = batch.rows.numpy(force=True)
            self._step(batch, {concept: x.of(positions) for concept, x in labels.items()})
        for node in sorted(self.capped):
            warn_at_cap(node or "topics", self.engine.model.structure.sizes[node], self._cap(node))

    def _step(self, batch: Batch, labels: Mapping[str, LabelCodes]) -> None:
        old = self.engine
        assert old.memory is not None
        structure, points = old.model.structure, points_of(old, batch)
        theta = {node: _array(x) for node, x in old.proportions(batch).items()}
        tallies, members = dict[str, Tally](), dict[str, Array]()
        for node, known in old.memory.tallies.items():
            doubts = np.log(theta[node].max(1, keepdims=True) / (theta[node] + TINY))
            hints = -_GUIDES_SAY * doubts.clip(max=_MOST_DOUBT)
            sorting = Sorting(known, rows_of(structure, node, points, members), hints)
            if node in labels:
                self._place_labelled(node, sorting, labels[node])
            if node in structure.automatic:
                self._grow(node, sorting)
            if node in self.label_counts:
                self.label_counts[node] = self.label_counts[node].grown(sorting.size)
            tallies[node], members[node] = sorting.tally(), sorting.members()
        sizes = {node: len(tally) for node, tally in tallies.items()}
        new = copy.deepcopy(old) if sizes == structure.sizes else with_sizes(old, self.blank, sizes)
        for concept in (concept for concept in structure.members if is_mixed(new, concept)):
            # A row stays a mixture of the known parts, unless it has founded another.
            parts = members[concept][:, : structure.sizes[concept]]
            free = ~labels[concept].labelled if concept in labels else slice(None)
            parts[free] = (theta[concept] * parts.sum(1, keepdims=True))[free]
        assert new.memory is not None
        amounts, on_cpu = dict(new.memory.amounts), batch.to(CPU)
        for name in batch.values:
            shares = mixed(structure, name, members)
            amounts[name] = _update_decoder(new, name, amounts[name], on_cpu, points[name], shares)
        for node, tally in tallies.items():
            if node in new.guide.concepts:
                _update_encoders(old, new, node, old.memory.tallies[node], tally)
            if structure.children[node]:
                _update_link(old, new, node, old.memory.tallies[node], tally)
        new.guide.invert_decoders()
        new.remember(Memory(tallies, amounts))
        self.engine = new

    def _place_labelled(self, concept: str, sorting: Sorting, labels: LabelCodes) -> None:
        record = self.label_counts.get(concept, LabelCounts.empty())
        room = self._cap(concept) if concept in self.engine.model.structure.automatic else 0
        chosen = place_labelled(concept, record, labels, sorting.logits(), sorting.homes(), room)
        sorting.place(chosen)
        self.label_counts[concept] = record.grown(sorting.size).added(chosen, labels)

    def _grow(self, node: str, sorting: Sorting) -> None:
        if not sorting.grow(self._cap(node)):
            self.capped.add(node)
        for size in range(len(sorting.known), sorting.size):
            record_decision(self.history, node or "topics", "accept", size + 1, sorting.alarm)

    def _cap(self, node: str) -> int:
        assert self.growth is not None
        return self.growth.max_topics if node == TOPICS else self.growth.max_categories


def _update_decoder(
    engine: AmortizedEngine, name: str, behind: Array, batch: Batch, points: Points, shares: Array
) -> Array:
    """Returns the amount that is now behind each category."""
    decoder: Any = engine.model.likelihoods[name]
    weights = batch.row_weights(name).numpy()[:, None]
    if isinstance(decoder, Mixture):
        counts = sparse.csr_array(as_scipy(batch.values[name]) * weights.astype(float))
        counts.eliminate_zeros()
        before, prior = (
            _array(decoder.logits.softmax(-1)) + 1e-30,
            engine.feature_priors(name).sum(),
        )
        components, behind = with_tokens(before, behind, prior, counts, shares)
        _set(decoder.logits, np.log(components))
        return behind
    normals, behind = with_vectors(decoder.normals(), behind, points, shares * weights)
    decoder.restart_at(normals)
    if isinstance(encoder := engine.guide.encoders[name], NormalEncoder):
        encoder.restart_at(normals)
    return behind


def _update_encoders(
    old: AmortizedEngine, new: AmortizedEngine, concept: str, before: Tally, after: Tally
) -> None:
    structure = new.model.structure
    new.model.nodes[concept].expect(torch.from_numpy(after.sizes))
    for name in structure.members[concept]:
        encoder, own = new.guide.encoders[name], structure.category_slice(concept, name)
        if isinstance(encoder, NormalEncoder):
            continue
        # An encoder of real values divides them by the root of their number.
        unit = 1 if new.schema.kinds[name] == "tokens" else math.sqrt(structure.widths[name])
        kept = before.moments[name].sizes.sum() / (after.moments[name].sizes.sum() + TINY)
        kept *= not is_mixed(old, concept)  # An encoder of parts has nothing to hand on.
        votes = zip(before.votes(name), after.votes(name), (unit, 1), strict=True)
        for tensor, (was, now, scale) in zip((encoder.weight, encoder.bias), votes, strict=True):
            fitted = _array(tensor[..., own])[..., : len(before)]
            was, now = (x * scale / FIRST_VOTE_SHARE for x in (was, now))
            _set(tensor[..., own], _centred(_followed(fitted, was, now, kept)))


def _update_link(
    old: AmortizedEngine, new: AmortizedEngine, node: str, before: Tally, after: Tally
) -> None:
    earlier, evidence, link = old.model.nodes[node], old.guide.parents[node], new.model.nodes[node]
    # The guide keeps a class for each topic that training has removed.
    heard = evidence.votes[:, getattr(earlier, "slots", slice(None))]
    fitted = zip(earlier.link_logits(), heard.split(list(earlier.sizes.values())), strict=True)
    logits, votes, kept = {}, [], before.sizes.sum() / (after.sizes.sum() + TINY)
    for child, (own_logits, own_votes) in zip(link.sizes, fitted, strict=True):
        counts = (torch.from_numpy(tally.links[child]) for tally in (before, after))
        was, now = (link_frequencies(x).log().numpy() for x in counts)
        logits[child] = torch.from_numpy(_centred(_followed(_array(own_logits), was, now, kept)))
        votes.append(_followed(_array(own_votes), was.T, now.T, kept))
    if len(evidence.means) == len(before) == len(after):
        link.set_logits(logits)
    else:
        stages.set_link(new.guide, node, logits)
        new.guide.parents[node].to(new.model.origin.device)
        new.guide.parents[node].base_confidence.fill_(math.log(_SURE_PRECISION))
        if isinstance(link, StickLink):
            note_slots(new)
    _set(new.guide.parents[node].votes, np.vstack(votes))


def _followed(fitted: Array, was: Array, now: Array, kept: float) -> Array:
    """Logits, moved as their closed form has moved.

    What the fit had added to that form is `kept` in proportion to the rows that it knew.
    """
    return now + kept * padded(_centred(fitted - was), *now.shape)


def _centred(logits: Array) -> Array:
    return logits - logits.mean(-1, keepdims=True)


def _array(tensor: Tensor) -> Array:
    return tensor.numpy(force=True).astype(float)


def _set(tensor: Tensor, values: Array) -> None:
    tensor.copy_(torch.from_numpy(values))
