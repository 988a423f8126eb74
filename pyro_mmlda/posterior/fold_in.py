"""Rows under the Dirichlet model, given values of psi and phi."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from scipy import sparse
from torch import Tensor
from torch.distributions import Dirichlet

from pyro_mmlda.data.batch import Batch, as_scipy
from pyro_mmlda.data.sparse_rows import SparseRows
from pyro_mmlda.distributions.multinomial import log_coefficient
from pyro_mmlda.kernels.admixture import explain
from pyro_mmlda.kernels.sparse import mixture_log_kernel
from pyro_mmlda.mcmc.sampling import Draws
from pyro_mmlda.mcmc.sweeps import Sampler, State
from pyro_mmlda.models import sites
from pyro_mmlda.models.calls import calling
from pyro_mmlda.models.dirichlet import DirichletModel
from pyro_mmlda.models.graph import Proportions
from pyro_mmlda.runtime.isolation import numpy_generator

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
    of one topic. `theta psi` counts as one more token, and so fills in for none.
    """
    structure, found = model.structure, Proportions()
    size = structure.sizes[structure.top]
    level = {structure.top: model.origin.new_full((len(batch), size), 1 / size)}
    priors: Mapping[str, Any] = {structure.top: model.priors.alpha}
    with calling(batch, model.estimates.as_dict()):
        while level:
            for _ in range(_OWN_EM_STEPS if found else _EM_STEPS):
                slopes = _slopes(model, {**found, **model.spread(level)}, batch)
                level = {c: _normalise(theta * slopes[c] + priors[c]) for c, theta in level.items()}
            found |= level
            priors = level = {
                child: theta
                for node, own in level.items()
                for child, theta in model.child_priors(node, own).items()
            }
    return found


def add_theta(model: DirichletModel, draws: Draws, batch: Batch) -> Draws:
    """Draws of psi and phi, joined by the rows' theta from sweeps in which those stay fixed."""
    sampler = Sampler(model, batch, rng := numpy_generator())
    state, name = (
        sampler.settled(model.estimates.as_dict(), rng),
        sites.proportions(model.structure.top),
    )
    thetas = []
    for values in draws.each():
        state = State(state.theta, sampler.columns_of(values))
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
    All candidate values of psi and phi share the draws, so their differences carry little noise.
    """
    batch, alpha = batch.unweighted(), model.priors.alpha
    sampler, parts = Sampler(model, batch, rng := numpy_generator()), []
    for _ in range(_PROPOSAL_CHAINS):
        state = sampler.settled(model.estimates.as_dict(), rng)
        for shrinkage in _SHRINKAGES:
            state, counts = sampler.step_rows(state, rng)
            parts.append(alpha + shrinkage * torch.from_numpy(counts.theta))
    proposal = Dirichlet(torch.stack(parts).double())
    prior = Dirichlet(torch.full(proposal.event_shape, alpha, dtype=torch.float64))
    log_normaliser = proposal.log_prob(prior.mean) - (proposal.concentration - 1) @ prior.mean.log()
    # Side by side, the modalities take one product for each theta and candidate.
    x = SparseRows.of(
        sparse.hstack([as_scipy(x) for x in batch.values.values()], "csr"), model.origin.dtype
    )
    features = [
        torch.cat([f[m].T for m in batch.values]).to(model.origin).T
        for f in map(model.features, candidates)
    ]
    total = torch.full((len(candidates), len(batch)), -torch.inf, dtype=torch.float64)
    for _ in range(_DRAWS_PER_PART):
        thetas = proposal.sample()
        log_parts = torch.einsum("srk,prk->spr", thetas.log(), proposal.concentration - 1)
        log_q = (log_parts + log_normaliser).logsumexp(1) - math.log(len(parts))
        log_ratios = prior.log_prob(thetas) - log_q
        for theta, log_ratio in zip(thetas.to(model.origin), log_ratios, strict=True):
            kernels = torch.stack([mixture_log_kernel(x, theta, matrix) for matrix in features])
            total = total.logaddexp(kernels + log_ratio)
    coefficients = torch.stack([log_coefficient(x) for x in batch.values.values()]).sum(0)
    return total + coefficients - math.log(len(parts) * _DRAWS_PER_PART)


def _slopes(model: DirichletModel, shares: Mapping[str, Tensor], batch: Batch) -> dict[str, Tensor]:
    """The weighted log-likelihood's gradient in each node's proportions."""
    structure = model.structure
    slopes = {node: torch.zeros_like(theta) for node, theta in shares.items()}
    for name, x in batch.values.items():
        assert isinstance(x, SparseRows)
        by_feature, owners = model.estimates[sites.components(name)].T, structure.owners(name)
        slope, _ = explain(x, model.mix(name, shares), by_feature.contiguous())
        slope *= batch.row_weights(name)[:, None] / len(owners)
        for concept in owners:
            slopes[concept] += slope[:, structure.category_slice(concept, name)]
    for node in reversed(list(structure.sizes)[1:]):
        slopes[structure.parents[node]] += slopes[node] @ model.estimates[sites.links(node)].T
    return slopes


def _normalise(rows: Tensor) -> Tensor:
    return rows / rows.sum(1, keepdim=True)
