"""The stages that lead from the start to a model and guide that are ready for joint training."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import pyro
import torch
from torch import Tensor, nn

from pyro_mmlda.data.batch import Batch
from pyro_mmlda.data.epochs import Epochs
from pyro_mmlda.data.schema import Schema
from pyro_mmlda.guides.deep import DeepGuide
from pyro_mmlda.guides.encoders import (
    CountEncoder,
    Encoder,
    NormalEncoder,
    RealEncoder,
    UserEncoder,
)
from pyro_mmlda.guides.evidence import FIRST_VOTE_SHARE
from pyro_mmlda.kernels.normals import WIDEST_FULL
from pyro_mmlda.models.calls import rows_plate
from pyro_mmlda.models.categories import Categories
from pyro_mmlda.models.named import Named
from pyro_mmlda.posterior.proportions import proportions_from
from pyro_mmlda.start.batch_effects import least_squares
from pyro_mmlda.start.classifiers import Block, Effort, calibration, regress
from pyro_mmlda.start.memberships import Start, link_frequencies
from pyro_mmlda.start.one_hot import hardened
from pyro_mmlda.start.views import Counts
from pyro_mmlda.svi.loop import SVILoop
from pyro_mmlda.svi.training import Training

_TEACHING_STEPS = 200
_TEACHING_BATCH = 128


class _Lesson(nn.Module):
    """A model whose only term is an encoder's agreement with the start's clusters."""

    def __init__(self, guide: DeepGuide, modality: str, members: Tensor) -> None:
        super().__init__()
        self.encoder, self.correction = guide.encoders[modality], guide.corrections.get(modality)
        self.votes, self.members = partial(guide.votes, modality), members

    def forward(self, batch: Batch) -> None:
        log_shares, members = self.votes(batch).log_softmax(-1), self.members[batch.rows]
        targets = 0.9 * members + 0.1 * members.mean(1, keepdim=True)
        with rows_plate(batch):
            pyro.factor("agreement", (targets * log_shares).sum(-1))


def voting_encoder(modality: str, schema: Schema, start: Categories, is_gaussian: bool) -> Encoder:
    """The built-in one. `is_gaussian` says whether real values have a normal for each category."""
    if schema.kinds[modality] != "real":
        return CountEncoder(modality, start)
    is_curved = is_gaussian and schema.width(modality) <= WIDEST_FULL
    return NormalEncoder(modality, start) if is_curved else RealEncoder(modality, start)


@torch.no_grad()
def start_classifier(guide: DeepGuide, concept: str, start: Start) -> None:
    """Set a concept's prior and its encoders to the start's clusters."""
    guide.model.nodes[concept].expect(start.members[concept].sum(0))
    fit_votes(guide.encoders, concept, start)


@torch.no_grad()
def fit_votes(encoders: Named[Any], concept: str, start: Start) -> None:
    """Make the sum of a concept's votes a classifier of the start's clusters."""
    members, says = start.members[concept], start.choices[concept]["says"].value
    blocks, offsets, device = {}, torch.zeros_like(members), start.sample.device
    columns = partial(start.structure.category_slice, concept)
    for name in start.structure.members[concept]:
        encoder = encoders[name]
        x, view = start.batch.values[name], start.views[name]
        seen = view.observed[:, None].float()
        if isinstance(encoder, NormalEncoder):
            votes = _votes(encoder, start.batch)[:, columns(name)]
            trust = calibration(votes * seen, members) / FIRST_VOTE_SHARE
            encoder.trust[columns(name)] = trust * says[name] / max(says.values())
            offsets += FIRST_VOTE_SHARE * _votes(encoder, start.batch)[:, columns(name)] * seen
        elif not isinstance(encoder, UserEncoder):
            seen = seen.to(device)
            features = encoder.features(x).to(device)
            features = features * seen if isinstance(features, Tensor) else features
            stress = view.stress() if isinstance(view, Counts) else torch.ones(x.shape[1])
            blocks[name] = Block(features, seen, stress[:, None].to(device), says[name] * len(says))
    effort, members, offsets = _effort(concept, start), members.to(device), offsets.to(device)
    layers = regress(list(blocks.values()), members, offsets, effort) if blocks else []
    for name, (weight, bias) in zip(blocks, layers, strict=True):
        encoder = encoders[name]
        encoder.weight[:, columns(name)] = weight.cpu() / FIRST_VOTE_SHARE
        encoder.bias[columns(name)] = bias.cpu() / FIRST_VOTE_SHARE


def _effort(concept: str, start: Start) -> Effort:
    if concept not in start.labels:
        return Effort()
    labelled = torch.from_numpy(start.labels[concept].labelled)
    return Effort.for_labels(labelled, start.members[concept])


def _votes(encoder: NormalEncoder, batch: Batch) -> Tensor:
    """Block by block, since a row with NaN takes a matrix for each category."""
    blocks = batch.dense(encoder.modality).split(256)
    return torch.cat([encoder(replace(batch, values={encoder.modality: x})) for x in blocks])


def start_amounts(guide: DeepGuide, start: Start) -> None:
    """Tell the guide how many weighted tokens a usual row has."""
    batch, kinds = start.batch, start.sample.schema.kinds
    for number, name in enumerate(guide.structure.widths):
        if kinds[name] == "tokens":
            tokens = batch.totals[name] * batch.weights[name]
            guide.amounts.per_token[number] = 1 / tokens[batch.observed[name]].mean()


@torch.no_grad()
def start_correction(guide: DeepGuide, modality: str, start: Start) -> None:
    """Cancel the part of an encoder's votes that follows covariates within the start's clusters."""
    correction, batches = guide.corrections[modality], list(start.sample.in_order(1024))
    votes = torch.cat([guide.votes(modality, batch).cpu() for batch in batches])
    design = torch.cat([correction.design(batch).cpu() for batch in batches])[:, :-1]
    members, seen = start.members_of(modality), start.batch.observed[modality]
    slopes = least_squares(torch.cat([design, members], 1)[seen]) @ votes[seen]
    correction.weight[:-1] += slopes[: design.shape[1]].to(correction.weight)


def teach_encoder(guide: DeepGuide, modality: str, start: Start) -> None:
    """Bring a user's encoder to the start, where the built-in ones begin by regression."""
    sampled = replace(start.sample, data=start.sample.data.select([modality]))
    lesson = _Lesson(guide, modality, start.members_of(modality).to(sampled.device))
    loop = SVILoop(lesson, lambda _: None, Training(progress=False))
    loop.run_steps(Epochs(sampled, _TEACHING_BATCH), _TEACHING_STEPS, "teaching")
    if loop.stopped:
        raise KeyboardInterrupt


def proportions(guide: DeepGuide, start: Start) -> dict[str, Tensor]:
    """The guide's, of every node, for each of the start's rows."""
    parts = [proportions_from(guide.model, guide, b) for b in start.sample.in_order(1024)]
    return {node: torch.cat([part[node].cpu() for part in parts]) for node in parts[0]}


def largest(guide: DeepGuide, start: Start) -> dict[str, Tensor]:
    """One-hot: the largest of those."""
    return {node: hardened(theta) for node, theta in proportions(guide, start).items()}


def current_members(guide: DeepGuide, start: Start) -> dict[str, Tensor]:
    """`start.members` as the guide now sees them."""
    found = largest(guide, start)
    return {name: found[name] * members.sum(1, True) for name, members in start.members.items()}


def start_link(guide: DeepGuide, node: str, members: Mapping[str, Tensor]) -> None:
    """Set a node's link, and its part of the guide, to its own and its children's memberships."""
    children = guide.model.nodes[node].sizes
    set_link(
        guide, node, {c: link_frequencies(members[node].T @ members[c]).log() for c in children}
    )


@torch.no_grad()
def set_link(guide: DeepGuide, node: str, logits: Mapping[str, Tensor]) -> None:
    link = guide.model.nodes[node]
    corners = link.start_at({child: b - b.mean(1, True) for child, b in logits.items()})
    guide.add_parent(node, len(corners))
    guide.parents[node].votes.copy_(torch.cat(list(logits.values()), 1).T)
    guide.parents[node].means.copy_(corners)
