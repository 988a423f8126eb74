"""Rows under the Dirichlet model, given values of psi and phi."""

import math
from collections.abc import Mapping, Sequence

import torch
from scipy import sparse
from torch import Tensor
from torch.distributions import Dirichlet

from pyro_mmlda.data.batch import Batch, as_scipy
from pyro_mmlda.data.sparse_rows import SparseRows
from pyro_mmlda.distributions import MixtureMultinomial
from pyro_mmlda.distributions.multinomial import log_coefficient
from pyro_mmlda.kernels.sparse import SMALLEST_PROBABILITY, matmul, mixture_log_kernel, products_at
from pyro_mmlda.mcmc.sampling import Draws
from pyro_mmlda.mcmc.sweeps import Sweeper
from pyro_mmlda.models import sites
from pyro_mmlda.models.base import Proportions
from pyro_mmlda.models.dirichlet import DirichletModel
from pyro_mmlda.runtime.isolation import numpy_generator

_EM_STEPS = 40
_OWN_EM_STEPS = 12
_SWEEPS_PER_DRAW = 10
_PROPOSAL_CHAINS = 4
_SHRINKAGES = 1.0, 0.4, 1.0, 0.15, 1.0, 0.4, 1.0, 0.0
"""One sweep's Dirichlet is narrower than the posterior, so some count only a part of the tokens."""
_DRAWS_PER_PART = 4


def fold_in(model: DirichletModel, batch: Batch) -> Proportions:
    """Proportions by deterministic EM, at `model.estimates`.

    A concept's proportions come from the row's own tokens, since `theta psi` cannot tell apart two
    categories of one topic. `theta psi` counts as one more token, and so fills in for none.
    """
    estimates = model.estimates.as_dict()
    theta = model.origin.new_full((len(batch), model.n_top), 1 / model.n_top)
    for _ in range(_EM_STEPS):
        below = model.spread(theta, estimates)
        slopes = _slopes(model, below, batch)
        top_slope = sum(
            slope if model.top else slope @ estimates[sites.links(concept)].T
            for concept, slope in slopes.items()
        )
        theta = _normalise(theta * top_slope + model.priors.alpha)
    if model.top:
        return {model.top: theta}
    own = below = model.spread(theta, estimates)
    for _ in range(_OWN_EM_STEPS):
        slopes = _slopes(model, own, batch)
        own = {
            concept: _normalise(own[concept] * x + below[concept]) for concept, x in slopes.items()
        }
    return own | {model.top: theta}


def log_likelihoods(
    model: DirichletModel, theta: Tensor, values: Mapping[str, Tensor], batch: Batch
) -> dict[str, Tensor]:
    """Each modality's unweighted log-likelihood of each row."""
    proportions = model.spread(theta, values)
    return {
        name: MixtureMultinomial(
            model.mix(name, proportions), values[sites.components(name)]
        ).log_prob(x)
        for name, x in batch.values.items()
    }


def add_theta(model: DirichletModel, draws: Draws, batch: Batch) -> Draws:
    """Draws of psi and phi, joined by the rows' theta from sweeps in which those stay fixed."""
    sweeper, name = Sweeper(model, batch, numpy_generator()), sites.proportions(model.top)
    sweeper.settle()
    thetas = []
    for values in draws.each():
        sweeper.set_parameters(values)
        for _ in range(_SWEEPS_PER_DRAW):
            sweeper.sweep_rows()
        thetas.append(sweeper.state()[name])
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
    sweeper, parts = Sweeper(model, batch, numpy_generator()), []
    for _ in range(_PROPOSAL_CHAINS):
        sweeper.settle()
        for shrinkage in _SHRINKAGES:
            sweeper.sweep_rows()
            parts.append(alpha + shrinkage * torch.from_numpy(sweeper.top_counts()))
    proposal = Dirichlet(torch.stack(parts).double())
    prior = Dirichlet(torch.full((model.n_top,), alpha, dtype=torch.float64))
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


def _slopes(model: DirichletModel, below: Proportions, batch: Batch) -> dict[str, Tensor]:
    """The weighted log-likelihood's gradient in each concept's proportions."""
    structure = model.structure
    slopes = {concept: torch.zeros_like(below[concept]) for concept in structure.members}
    for name, x in batch.values.items():
        assert isinstance(x, SparseRows)
        by_feature, owners = (
            model.estimates[sites.components(name)].T.contiguous(),
            structure.owners(name),
        )
        probabilities = products_at(x, model.mix(name, below), by_feature) + SMALLEST_PROBABILITY
        slope = matmul(x.with_values(x.values / probabilities), by_feature)
        slope *= batch.row_weights(name)[:, None] / len(owners)
        for concept in owners:
            slopes[concept] += slope[:, structure.category_slice(concept, name)]
    return slopes


def _normalise(rows: Tensor) -> Tensor:
    return rows / rows.sum(1, keepdim=True)
