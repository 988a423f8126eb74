"""Rows under the Dirichlet model, given values of psi and phi."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.distributions import Dirichlet

from pyro_mmlda.data.batch import Batch
from pyro_mmlda.data.sparse_rows import SparseRows
from pyro_mmlda.distributions import MixtureMultinomial
from pyro_mmlda.inference.isolation import numpy_generator
from pyro_mmlda.inference.sampling import Draws
from pyro_mmlda.inference.sweeps import Sweeper
from pyro_mmlda.kernels.sparse import SMALLEST_PROBABILITY, matmul, products_at
from pyro_mmlda.models import sites
from pyro_mmlda.models.base import Proportions
from pyro_mmlda.models.dirichlet import DirichletModel

_EM_STEPS = 40
_BURN_IN_SWEEPS = 20
_SWEEPS_PER_DRAW = 10
_PROPOSAL_PARTS = 32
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
    own = {concept: _normalise(below[concept] * (slope + 1)) for concept, slope in slopes.items()}
    return {**own, model.top: theta}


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
    sweeper, name = _settled_sweeper(model, batch), sites.proportions(model.top)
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
    sweeper, parts = _settled_sweeper(model, batch), []
    for part in range(_PROPOSAL_PARTS):
        sweeper.sweep_rows()
        # One sweep's Dirichlet is narrower than the posterior, so every other one is widened.
        parts.append(alpha + torch.from_numpy(sweeper.top_counts()) * (0.4 if part % 2 else 1.0))
    proposal = Dirichlet(torch.stack(parts).double())
    prior = Dirichlet(torch.full((model.n_top,), alpha, dtype=torch.float64))
    log_normaliser = proposal.log_prob(prior.mean) - (proposal.concentration - 1) @ prior.mean.log()
    total = torch.full((len(candidates), len(batch)), -torch.inf, dtype=torch.float64)
    for _ in range(_DRAWS_PER_PART):
        thetas = proposal.sample()
        log_parts = torch.einsum("srk,prk->spr", thetas.log(), proposal.concentration - 1)
        log_q = (log_parts + log_normaliser).logsumexp(1) - math.log(_PROPOSAL_PARTS)
        for theta, log_ratio in zip(
            thetas.to(model.origin), prior.log_prob(thetas) - log_q, strict=True
        ):
            terms = [
                sum(log_likelihoods(model, theta, c, batch).values(), log_ratio) for c in candidates
            ]
            total = total.logaddexp(torch.stack(terms))
    return total - math.log(_PROPOSAL_PARTS * _DRAWS_PER_PART)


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


def _settled_sweeper(model: DirichletModel, batch: Batch) -> Sweeper:
    sweeper = Sweeper(model, batch, numpy_generator())
    for _ in range(_BURN_IN_SWEEPS):
        sweeper.sweep_rows()
    return sweeper


def _normalise(rows: Tensor) -> Tensor:
    return rows / rows.sum(1, keepdim=True)
