"""Draws of the rows' proportions under the Dirichlet model, given draws of what rows share."""

from dataclasses import replace

import numpy as np
import torch
from numpy.random import Generator

from pyro_mmlda.data.batch import Batch
from pyro_mmlda.data.matrices import Array
from pyro_mmlda.mcmc.hamiltonian import Hamiltonian, Tuning
from pyro_mmlda.mcmc.sampling import Draws
from pyro_mmlda.mcmc.sweeps import Sampler, draw_dirichlet
from pyro_mmlda.mcmc.tree import pass_down
from pyro_mmlda.models import sites
from pyro_mmlda.models.dirichlet import DirichletModel
from pyro_mmlda.runtime.isolation import numpy_generator

_ROUNDS = 3
_FIRST_ROUNDS = 30
"""For a chain's first draw. Later ones begin at the theta of the draw before."""
_LEAPFROG_STEPS = 10


def add_theta(model: DirichletModel, draws: Draws, batch: Batch) -> Draws:
    """The draws, each joined by the top node's proportions from a chain that holds it fixed.

    A round is a sweep, which mixes short rows and small proportions, and a trajectory, which mixes
    long rows.
    """
    sampler = Sampler(model, batch, rng := numpy_generator())
    hamiltonian, name = Hamiltonian(sampler), sites.proportions(model.structure.top)
    state = sampler.settled(model.estimates.as_dict(), rng)
    tuning = Tuning.first(state.theta.shape[1], _LEAPFROG_STEPS)
    thetas = []
    for number, values in enumerate(draws.each()):
        state = sampler.state_of(state.theta, values)
        for _ in range(_ROUNDS if number % draws.shape[1] else _FIRST_ROUNDS):
            state, _ = sampler.step_rows(state, rng)
            state, _ = hamiltonian.step(state, tuning, rng)
        thetas.append(sampler.values_of(state)[name])
    theta = torch.stack(thetas).unflatten(0, draws.shape)
    return replace(draws, latents=draws.latents | {name: theta})


def add_categories(model: DirichletModel, draws: Draws, batch: Batch) -> Draws:
    """Draws that have theta, each joined by the rows' own proportions in every lower concept."""
    structure = model.structure
    if not structure.parents:
        return draws
    sampler = Sampler(model, batch, rng := numpy_generator())
    found = {
        node: torch.empty(*draws.shape, len(batch), structure.sizes[node])
        for node in structure.parents
    }
    for number, values in enumerate(draws.each()):
        theta = values[sites.proportions(structure.top)].double().numpy()
        state = sampler.state_of(theta, values)
        shares, (_, counts) = (
            pass_down(structure, theta, state.columns),
            sampler.step_rows(state, rng),
        )
        for node, own in found.items():
            drawn = _own_proportions(counts.nodes[node], shares[node], rng)
            own[divmod(number, draws.shape[1])] = torch.from_numpy(drawn.astype(np.float32))
    named = {sites.proportions(node): own for node, own in found.items()}
    return replace(draws, latents=draws.latents | named)


def _own_proportions(counts: Array, shares: Array, rng: Generator) -> Array:
    """`Dirichlet(counts + shares)`: as in `fold_in`, `theta psi` counts as one more token.

    That alone would be sure of 0 for a category too rare to show among the row's tokens. So one
    without a token keeps its share, times the chance that they would all have missed it.
    """
    unseen = (counts == 0) * shares * np.exp(-counts.sum(1, keepdims=True) * shares)
    rest = (1 - unseen.sum(1, keepdims=True)).clip(0)
    return unseen + rest * draw_dirichlet(counts + shares, 1, rng)
