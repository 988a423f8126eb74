"""A row's proportions under the Dirichlet model, given one value of the sites that rows share."""

from collections.abc import Iterable, Mapping
from functools import reduce
from typing import Any, TypeAlias

import torch
from torch import Tensor

from pyro_mmlda.data.batch import Batch
from pyro_mmlda.data.sparse_rows import SparseRows
from pyro_mmlda.kernels.admixture import explain
from pyro_mmlda.models import sites
from pyro_mmlda.models.calls import calling
from pyro_mmlda.models.dirichlet import DirichletModel
from pyro_mmlda.models.graph import Proportions

Tensors: TypeAlias = dict[str, Tensor]

_EM_STEPS = 40
_OWN_EM_STEPS = 12


def fold_in(model: DirichletModel, batch: Batch) -> Proportions:
    """Proportions by deterministic EM at `model.estimates`, level by level from the top.

    A concept's come from the row's own tokens, since `theta psi` cannot tell apart two categories
    of one topic. `theta psi` counts as one more token, and so fills in for none. A real
    vector is a single token, and where a node holds one the prior gives way to it.
    """
    structure, found = model.structure, Proportions()
    size = structure.sizes[structure.top]
    level = {structure.top: model.origin.new_full((len(batch), size), 1 / size)}
    priors: Mapping[str, Any] = {structure.top: model.priors.alpha}
    with calling(batch, model.estimates.as_dict()):
        densities = {m: _densities(model, m, batch) for m in model.gaussians if m in batch.values}
        while level:
            level = _fit_level(model, batch, densities, found, level, priors)
            found |= level
            priors = level = {
                child: theta
                for node, own in level.items()
                for child, theta in model.child_priors(node, own).items()
            }
    return found


def _densities(model: DirichletModel, modality: str, batch: Batch) -> Tensor:
    """(rows, categories): those of a real modality's vectors, up to a factor for each row."""
    unused = model.origin.new_ones(1)
    mixture = model.gaussians[modality](unused, batch.totals[modality])
    return mixture.by_category(batch.dense(modality)).softmax(1)


def _fit_level(
    model: DirichletModel,
    batch: Batch,
    densities: Mapping[str, Tensor],
    above: Tensors,
    level: Tensors,
    priors: Mapping[str, Any],
) -> Tensors:
    """The proportions of one level's nodes, by EM from `level`."""

    def tokens(modalities: Iterable[str], at: Tensors) -> Tensors:
        slopes = _slopes(model, above | model.spread(at), batch, modalities, densities)
        return {node: theta * slopes[node] for node, theta in at.items()}

    def total(node: str, parts: Iterable[Mapping[str, Any]]) -> Tensor:
        return reduce(torch.add, (part[node] for part in parts))

    def pooled(*parts: Mapping[str, Any]) -> Tensors:
        return {node: _normalise(total(node, parts)) for node in level}

    counted = [name for name in batch.values if name not in densities]
    vectors: dict[str, Tensors] = {}
    for _ in range(_OWN_EM_STEPS if above else _EM_STEPS):
        counts = tokens(counted, level)
        for name in densities:
            # A single token would vote for its own category, so only the others judge it.
            others = [found for other, found in vectors.items() if other != name]
            vectors[name] = tokens([name], pooled(counts, priors, *others))
        level = pooled(counts, priors, *vectors.values())
    if not vectors:
        return level
    # The prior has helped to place a vector. Counted again, it would rival that one token.
    held = {node: total(node, vectors.values()).sum(1, keepdim=True) for node in level}
    faded = {node: priors[node] * (1 - held[node]).clamp_min(0) for node in level}
    return pooled(counts, faded, *vectors.values())


def _slopes(
    model: DirichletModel,
    shares: Mapping[str, Tensor],
    batch: Batch,
    modalities: Iterable[str],
    densities: Mapping[str, Tensor],
) -> Tensors:
    """The gradient of some modalities' weighted log-likelihood in each node's proportions."""
    structure = model.structure
    slopes = {node: torch.zeros_like(theta) for node, theta in shares.items()}
    for name in modalities:
        x, mixed, owners = batch.values[name], model.mix(name, shares), structure.owners(name)
        if name in densities:
            slope = densities[name] / ((mixed * densities[name]).sum(1, keepdim=True) + 1e-30)
            weights = (
                batch.observed[name].to(slope) * model.gaussians[name].tempering(batch).n_tokens
            )
        else:
            assert isinstance(x, SparseRows)
            slope, _ = explain(x, mixed, model.estimates[sites.components(name)].T.contiguous())
            weights = batch.row_weights(name)
        slope *= weights[:, None] / len(owners)
        for concept in owners:
            slopes[concept] += slope[:, structure.category_slice(concept, name)]
    for node in reversed(list(structure.sizes)[1:]):
        slopes[structure.parents[node]] += slopes[node] @ model.estimates[sites.links(node)].T
    return slopes


def _normalise(rows: Tensor) -> Tensor:
    return rows / rows.sum(1, keepdim=True)
