"""Rows under the Dirichlet model, given values of the sites that they share."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import reduce
from typing import Any, TypeAlias

import torch
from scipy import sparse
from torch import Tensor
from torch.distributions import Dirichlet

from pyro_mmlda.data.batch import Batch, Values, as_scipy
from pyro_mmlda.data.sparse_rows import SparseRows
from pyro_mmlda.distributions.multinomial import log_coefficient
from pyro_mmlda.kernels.admixture import explain
from pyro_mmlda.kernels.sparse import mixture_log_kernel
from pyro_mmlda.mcmc.sampling import Draws
from pyro_mmlda.mcmc.sweeps import Sampler
from pyro_mmlda.models import sites
from pyro_mmlda.models.calls import calling
from pyro_mmlda.models.dirichlet import DirichletModel
from pyro_mmlda.models.graph import Proportions
from pyro_mmlda.runtime.isolation import numpy_generator

Tensors: TypeAlias = dict[str, Tensor]
Term: TypeAlias = Callable[[Tensor], Tensor]
"""From the rows' theta to a part of the (candidates, rows) log-likelihood."""

_EM_STEPS = 40
_OWN_EM_STEPS = 12
_SWEEPS_PER_DRAW = 10
_PROPOSAL_CHAINS = 4
_SHRINKAGES = 1.0, 0.4, 1.0, 0.15, 1.0, 0.4, 1.0, 0.0
"""One sweep's Dirichlet is narrower than the posterior, so some count only a part of the tokens."""
_DRAWS_PER_PART = 4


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


def add_theta(model: DirichletModel, draws: Draws, batch: Batch) -> Draws:
    """Draws of the shared sites, joined by the rows' theta from sweeps that hold those fixed."""
    sampler = Sampler(model, batch, rng := numpy_generator())
    state, name = (
        sampler.settled(model.estimates.as_dict(), rng),
        sites.proportions(model.structure.top),
    )
    thetas = []
    for values in draws.each():
        state = sampler.state_of(state.theta, values)
        for _ in range(_SWEEPS_PER_DRAW):
            state, _ = sampler.step_rows(state, rng)
        thetas.append(sampler.values_of(state)[name])
    theta = torch.stack(thetas).unflatten(0, draws.shape)
    return Draws(draws.method, draws.latents | {name: theta}, draws.stats)


def log_evidence(
    model: DirichletModel, candidates: Sequence[Mapping[str, Tensor]], batch: Batch
) -> Tensor:
    """(candidates, rows): the raw rows' log-likelihood with theta integrated out.

    It is importance sampling from a mixture of the Dirichlets that a Gibbs chain passes through.
    All candidates for the shared sites use the same draws, so their differences carry little noise.
    """
    batch, alpha = batch.unweighted(), model.priors.alpha
    sampler, parts = Sampler(model, batch, rng := numpy_generator()), []
    for _ in range(_PROPOSAL_CHAINS):
        state = sampler.settled(model.estimates.as_dict(), rng)
        for shrinkage in _SHRINKAGES:
            state, counts = sampler.step_rows(state, rng)
            parts.append(alpha + shrinkage * torch.from_numpy(counts.nodes[model.structure.top]))
    proposal = Dirichlet(torch.stack(parts).double())
    prior = Dirichlet(torch.full(proposal.event_shape, alpha, dtype=torch.float64))
    log_normaliser = proposal.log_prob(prior.mean) - (proposal.concentration - 1) @ prior.mean.log()
    counted = {name: x for name, x in batch.values.items() if name not in model.gaussians}
    terms = [_vector_term(model, m, candidates, batch) for m in batch.values if m not in counted]
    if counted:
        terms.append(_count_term(model, counted, candidates))
    total = torch.full((len(candidates), len(batch)), -torch.inf, dtype=torch.float64)
    for _ in range(_DRAWS_PER_PART):
        thetas = proposal.sample()
        log_parts = torch.einsum("srk,prk->spr", thetas.log(), proposal.concentration - 1)
        log_q = (log_parts + log_normaliser).logsumexp(1) - math.log(len(parts))
        log_ratios = prior.log_prob(thetas) - log_q
        for theta, log_ratio in zip(thetas.to(model.origin), log_ratios, strict=True):
            total = total.logaddexp(sum((term(theta) for term in terms), log_ratio))
    coefficients = sum(log_coefficient(x) for x in counted.values())
    return total + coefficients - math.log(len(parts) * _DRAWS_PER_PART)


def _count_term(
    model: DirichletModel, counted: Mapping[str, Values], candidates: Sequence[Mapping[str, Tensor]]
) -> Term:
    # Side by side, the modalities take one product for each theta and candidate.
    x = SparseRows.of(
        sparse.hstack([as_scipy(x) for x in counted.values()], "csr"), model.origin.dtype
    )
    features = [
        torch.cat([f[m].T for m in counted]).to(model.origin).T
        for f in map(model.features, candidates)
    ]
    return lambda theta: torch.stack([mixture_log_kernel(x, theta, matrix) for matrix in features])


def _vector_term(
    model: DirichletModel, modality: str, candidates: Sequence[Mapping[str, Tensor]], batch: Batch
) -> Term:
    top = model.structure.top
    pure = torch.eye(model.structure.sizes[top]).to(model.origin)[:, None]

    def by_topic(values: Mapping[str, Tensor]) -> Tensor:
        with calling(batch, values):
            proportions = model.mix(modality, model.spread({top: pure}))
            mixture = model.gaussians[modality](proportions, batch.totals[modality])
        return mixture.log_prob(batch.dense(modality)).where(batch.observed[modality], 0).T

    # The density is linear in theta, so each topic's is all that is needed.
    log_densities = torch.stack([by_topic(values) for values in candidates])
    return lambda theta: (log_densities + theta.log()).logsumexp(-1)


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
