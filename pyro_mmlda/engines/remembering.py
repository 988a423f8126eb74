"""The memory that lets a fit take further rows in closed form, and how rows look to it."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from pyro_mmlda.data.batch import CPU, Batch, as_scipy
from pyro_mmlda.data.matrices import Array
from pyro_mmlda.data.structure import Structure
from pyro_mmlda.engines import stages
from pyro_mmlda.engines.amortized import AmortizedEngine
from pyro_mmlda.guides.evidence import HeldEvidence
from pyro_mmlda.models.likelihoods import Gaussian, Mixture
from pyro_mmlda.online.memory import Memory
from pyro_mmlda.online.moments import Points
from pyro_mmlda.online.tally import Rows, Tally
from pyro_mmlda.start.memberships import Start
from pyro_mmlda.start.one_hot import hardened

CLOSED_FORMS = Mixture, Gaussian


def has_closed_form(engine: AmortizedEngine) -> bool:
    """Whether every part of it follows from sums over the rows."""
    return (
        engine.is_built_in()
        and not engine.model.effects()
        and all(isinstance(x, CLOSED_FORMS) for _, x in engine.model.likelihoods.items())
        and all(isinstance(x, HeldEvidence) for _, x in engine.guide.concepts.items())
    )


def blank_memory(engine: AmortizedEngine) -> Memory:
    structure = engine.model.structure
    tallies = {node: _blank_tally(engine, node) for node in reversed(structure.sizes)}
    return Memory(tallies, {m: np.zeros(structure.total_categories(m)) for m in structure.widths})


def first_memory(engine: AmortizedEngine, start: Start) -> Memory:
    """Of the start's sample, in the categories that the fitted guide gives it."""
    structure, batch = engine.model.structure, start.batch
    points, theta = points_of(engine, batch), stages.proportions(engine.guide, start)
    tallies, members = blank_memory(engine).tallies, dict[str, Array]()
    for node, blank in tallies.items():
        rows = rows_of(structure, node, points, members)
        members[node] = hardened(theta[node]).numpy() * rows.present[:, None]
        tallies[node] = blank.begun(rows, members[node])
    shares = members | {c: theta[c].numpy() for c in engine.guide.mixed if is_mixed(engine, c)}
    amounts = {}
    for name, x in points.items():
        each = x.tokens if x.are_counts else batch.row_weights(name).numpy()
        amounts[name] = each @ mixed(structure, name, shares) / start.coverage[name]
    return Memory(tallies, amounts)


def is_mixed(engine: AmortizedEngine, node: str) -> bool:
    """Whether a row's tokens come from several of its categories."""
    return bool(engine.guide.mixed.get(node))


def mixed(structure: Structure, modality: str, shares: Mapping[str, Array]) -> Array:
    owners = structure.owners(modality)
    return np.hstack([shares[concept] for concept in owners], dtype=float) / len(owners)


def points_of(engine: AmortizedEngine, batch: Batch) -> dict[str, Points]:
    """For every modality, whether the batch has it or not."""
    batch, found = batch.to(CPU), {}
    for name, width in engine.model.structure.widths.items():
        decoder: Any = engine.model.likelihoods[name]
        if name not in batch.values:
            found[name] = Points.absent(len(batch), width, isinstance(decoder, Mixture))
        elif isinstance(decoder, Mixture):
            weights = batch.row_weights(name).numpy()
            found[name] = Points.of_counts(as_scipy(batch.values[name]), weights)
        else:
            standard = (batch.dense(name) - decoder.centre.cpu()) / decoder.unit.cpu()
            found[name] = Points.of_reals(standard.numpy(), batch.observed[name].numpy())
    return found


def rows_of(
    structure: Structure, node: str, points: Mapping[str, Points], members: Mapping[str, Array]
) -> Rows:
    own = {name: points[name] for name in structure.members.get(node, [])}
    return Rows(own, {child: members[child] for child in structure.children[node]})


def _blank_tally(engine: AmortizedEngine, node: str) -> Tally:
    structure = engine.model.structure
    # Parts of a set number need no prototypes, since their encoder follows their decoder.
    is_needed = node in structure.automatic or not is_mixed(engine, node)
    names = structure.members.get(node, []) if is_needed else []
    found = engine.facts["start"][node]["says"].value if names else {}
    says = np.array([found.get(name, 1 / len(names)) for name in names])
    below = {child: structure.sizes[child] for child in structure.children[node]}
    return Tally.empty(structure.sizes[node], {m: structure.widths[m] for m in names}, below, says)
