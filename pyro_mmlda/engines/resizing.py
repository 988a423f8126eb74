"""Making room in a fitted engine for further columns, modalities, categories and topics."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

from pyro_mmlda.data.batch import Batch
from pyro_mmlda.data.matrices import Array
from pyro_mmlda.data.schema import Schema
from pyro_mmlda.data.structure import TOPICS, Structure
from pyro_mmlda.engines.amortized import AmortizedEngine
from pyro_mmlda.engines.remembering import blank_memory, has_closed_form, is_mixed
from pyro_mmlda.engines.sizing import fresh_slots
from pyro_mmlda.guides.encoders import CountEncoder, NormalEncoder
from pyro_mmlda.guides.evidence import HeldEvidence
from pyro_mmlda.kernels.normals import Normals
from pyro_mmlda.models.likelihoods import Gaussian, Mixture, Product
from pyro_mmlda.models.priors import Concentrations
from pyro_mmlda.online.memory import Memory
from pyro_mmlda.start.choices import Choice
from pyro_mmlda.start.views import standard_units

Blank: TypeAlias = Callable[[Schema, Structure, Concentrations, dict[str, Any]], AmortizedEngine]

_BY_NAME = "model.likelihoods", "model.nodes", "guide.encoders", "guide.parts", "guide.parents"
"""Their modules are matched by name, since a new modality may shift their places."""
_CLASSES_AFTER_ALL = {
    "kind": Choice("classes", "Later rows were of a class of their own."),
    "guide": Choice("held", "It follows the classes' means."),
}


@torch.no_grad()
def add_columns(
    engine: AmortizedEngine, name: str, width: int, tokens: Tensor, places: Array
) -> None:
    """In place, as if they had always been 0. `tokens` are those behind each category.

    The present columns go to `places`.
    """
    model = engine.model
    decoder: Any = model.likelihoods[name]
    encoder = engine.guide.encoders[name]
    is_own = type(decoder) not in (Mixture, Product) or engine.has_own_encoder(name)
    if is_own or decoder.content_effects or engine.guide.follows:
        raise ValueError(
            f"Modality {name!r} has new columns, for which your own code or its covariates of "
            "content have no room. Reserve them as columns of zeros in the first fit."
        )
    old = torch.from_numpy(places).to(model.origin.device)
    model.structure = replace(model.structure, widths=model.structure.widths | {name: width})
    priors = torch.from_numpy(engine.feature_priors(name))
    decoder.add_features(old, priors, tokens)
    weight = encoder.weight.new_zeros(width, len(tokens)).index_copy_(0, old, encoder.weight)
    encoder.weight = nn.Parameter(weight) if isinstance(encoder, CountEncoder) else weight
    engine.guide.invert_decoders()
    if memory := engine.memory:
        tallies = {
            node: tally.widened(name, width, places) for node, tally in memory.tallies.items()
        }
        engine.remember(Memory(tallies, memory.amounts))


@torch.no_grad()
def with_modalities(
    old: AmortizedEngine,
    blank: Blank,
    schema: Schema,
    structure: Structure,
    priors: Concentrations,
    batch: Batch,
) -> AmortizedEngine:
    """With those that `structure` adds, which as yet say nothing. `batch` sets their units."""
    added = [name for name in structure.widths if name not in old.model.structure.widths]
    if old.memory is None:
        _refuse_modality(added[0])
    held = {"guide": Choice("held", "Its first modality came after the fit.")}
    start = {c: held | x if structure.members[c] else x for c, x in old.facts["start"].items()}
    new = _inheriting(blank(schema, structure, priors, old.facts | {"start": start}), old)
    if not has_closed_form(new):
        _refuse_modality(added[0])
    for name in added:
        decoder: Any = new.model.likelihoods[name]
        encoder = new.guide.encoders[name]
        seen = batch.observed[name]
        for parameter in encoder.parameters():
            parameter.zero_()
        if isinstance(decoder, Mixture):
            tokens = (batch.totals[name] * batch.weights[name])[seen].mean()
            new.guide.amounts.per_token[list(structure.widths).index(name)] = 1 / tokens
            continue
        for module in decoder, encoder:
            module.centre[:], module.unit[:] = standard_units(batch.dense(name)[seen])
        factors = decoder.first_factors
        unit = torch.eye(factors.shape[1]) if factors.dim() == 3 else torch.ones(1)
        decoder.restart_at(Normals(0 * decoder.first_means, unit.expand_as(factors)))
        if isinstance(encoder, NormalEncoder):
            encoder.trust.fill_(1)
    assert old.memory is not None
    empty = blank_memory(new)
    tallies = {n: tally.extended(empty.tallies[n]) for n, tally in old.memory.tallies.items()}
    new.remember(Memory(tallies, empty.amounts | old.memory.amounts))
    return new


@torch.no_grad()
def with_sizes(old: AmortizedEngine, blank: Blank, sizes: Mapping[str, int]) -> AmortizedEngine:
    """With further categories and topics, which as yet say nothing. Links are left unset.

    A concept that grows becomes one of classes, unless it states that it has parts.
    """
    before, facts = old.model.structure, old.facts
    n_categories = {concept: sizes[concept] for concept in before.n_categories}
    structure = replace(before, n_categories=n_categories, n_topics=sizes.get(TOPICS))
    for concept in (c for c in n_categories if sizes[c] > before.sizes[c] and is_mixed(old, c)):
        if concept not in structure.kinds:
            # A few rows of a few classes easily pass for mixtures.
            choices = facts["start"][concept] | _CLASSES_AFTER_ALL
            facts = facts | {"start": facts["start"] | {concept: choices}}
    if structure.n_topics != before.n_topics:
        facts = facts | fresh_slots(sizes[TOPICS])
    new = _inheriting(blank(old.schema, structure, old.model.priors, dict(facts)), old)
    assert old.memory is not None
    amounts = {}
    for name, behind in old.memory.amounts.items():
        slices = [structure.category_slice(c, name).start for c in structure.owners(name)]
        counts = [before.sizes[concept] for concept in structure.owners(name)]
        places = np.concatenate([s + np.arange(n) for s, n in zip(slices, counts, strict=True)])
        amounts[name] = np.zeros(structure.total_categories(name))
        amounts[name][places] = behind
        _carry_categories(old, new, name, torch.from_numpy(places), torch.from_numpy(behind))
    new.remember(Memory(old.memory.tallies, amounts))
    return new


def _inheriting(new: AmortizedEngine, old: AmortizedEngine) -> AmortizedEngine:
    """A blank engine, given each of the old one's tensors whose shape is unchanged."""
    new.to(old.model.origin.device).eval()
    for kind in _BY_NAME:
        modules: Any = old.get_submodule(kind), new.get_submodule(kind)
        for name, module in modules[0].items():
            if type(modules[1].get(name)) is type(module):
                _copy_alike(module, modules[1][name])
    for concept, evidence in old.guide.concepts.items():
        held = new.guide.concepts[concept]
        assert isinstance(held, HeldEvidence) and isinstance(evidence, HeldEvidence)
        held.inherit(evidence)
    for name, values in old.guide.amounts.state_dict().items():
        getattr(new.guide.amounts, name)[: len(values)] = values
    return new


def _copy_alike(source: nn.Module, target: nn.Module) -> None:
    state = target.state_dict()
    for name, tensor in source.state_dict().items():
        if name in state and state[name].shape == tensor.shape:
            state[name].copy_(tensor)


def _carry_categories(
    old: AmortizedEngine, new: AmortizedEngine, name: str, places: Tensor, behind: Tensor
) -> None:
    """Put a modality's old categories in their new `places`."""
    decoders: Any = old.model.likelihoods[name], new.model.likelihoods[name]
    source, target = old.guide.encoders[name], new.guide.encoders[name]
    if isinstance(decoders[0], Gaussian):
        normals = decoders[0].normals()
        usual = normals.pooled(behind.to(normals.means) + 1).factors[0]
        means = torch.zeros_like(decoders[1].first_means)
        factors = usual.expand_as(decoders[1].first_factors).clone()
        means[places], factors[places] = normals
        decoders[1].restart_at(Normals(means, factors))
    else:
        decoders[1].logits[places] = decoders[0].logits
    if isinstance(source, NormalEncoder):
        target.trust[:] = source.trust.mean()
        target.trust[places] = source.trust
    elif hasattr(source, "bias"):
        target.weight.zero_()[:, places] = source.weight
        target.bias.zero_()[places] = source.bias


def _refuse_modality(name: str) -> None:
    raise ValueError(
        f"Modality {name!r} was not in the first fit, and this model cannot add it later. That "
        "needs the closed form of docs/online.md. Fit again, with some rows that have it."
    )
