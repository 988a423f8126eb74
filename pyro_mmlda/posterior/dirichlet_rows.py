"""Draws of the rows' proportions under the Dirichlet model, given draws of what rows share."""

from dataclasses import replace

import numpy as np
import torch

from pyro_mmlda.data.batch import Batch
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
    """Draws that have theta, each joined by the rows' own proportions in every lower concept.

    Those are `Dirichlet(n + theta psi)`, where n counts the row's tokens in each category. As in
    `fold_in`, `theta psi` counts as one more token.
    """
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
            drawn = draw_dirichlet(counts.nodes[node] + shares[node], 1, rng)
            own[divmod(number, draws.shape[1])] = torch.from_numpy(drawn.astype(np.float32))
    named = {sites.proportions(node): own for node, own in found.items()}
    return replace(draws, latents=draws.latents | named)
