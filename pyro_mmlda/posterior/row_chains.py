"""Hamiltonian Monte Carlo for all rows at once, each with a chain of its own."""

from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import Tensor

from pyro_mmlda.mcmc.sampling import Draws
from pyro_mmlda.posterior.row_density import Frame, RowDensity, Slopes, Tensors, is_vector
from pyro_mmlda.posterior.rows import RowPosteriors

METHOD = (
    "independent variational draws of what rows share, not a Markov chain, each followed by a step "
    "of Hamiltonian Monte Carlo for every row's own latents"
)
_WARMUP = 12
_PATH = 1.6
"""A quarter of a normal's orbit, after which a draw owes nothing to the last."""
_LEAST_LEAPS, _MOST_LEAPS = 2, 5
_ACCEPTANCE = 0.8


@torch.no_grad()
def draws_given(shared: list[Tensors], parts: Iterable[RowPosteriors]) -> Draws:
    """Draws of what rows share, each joined by a draw of every row's latents given it.

    `shared` is emptied as its values are copied, since they may be large.
    """
    chains = [_chain(shared, rows) for rows in parts]
    latents = {
        name: torch.cat([x[name] for x, _ in chains], 1 + axis)
        for name, axis in chains[0][1].items()
    }
    for name in list(shared[0]):
        latents[name] = torch.stack([values.pop(name).cpu() for values in shared])
    return Draws(METHOD, {name: x[None] for name, x in latents.items()})


def _chain(shared: list[Tensors], rows: RowPosteriors) -> tuple[Tensors, dict[str, int]]:
    """The (draws, ...) values of the rows' latent sites, and which dimension has a site's rows."""
    frame, draws = rows.frame, []
    state = rows.density.slopes(frame, 0.7 * torch.randn_like(frame.origin))
    leaps = torch.full_like(state.log_density, min(0.8, 1.2 / frame.origin.shape[1] ** 0.25))
    for _ in range(_WARMUP):
        state, chance = _step(state, leaps, _LEAST_LEAPS, rows.density, frame)
        leaps = (leaps * (0.5 * (chance - _ACCEPTANCE)).exp()).clamp_max(_PATH / _LEAST_LEAPS)
    n_leaps = min(_MOST_LEAPS, round(_PATH / float(leaps.quantile(0.25))))
    leaps, found = leaps.clamp_max(_PATH / n_leaps), rows.density.run(state.numbers, {}).sites
    are_vectors = all(is_vector(found[name]["fn"]) for name in rows.density.sizes)
    for values in shared:
        density = replace(rows.density, shared={n: x.to(frame.origin) for n, x in values.items()})
        state, _ = _step(density.slopes(frame, state.noise), leaps, n_leaps, density, frame)
        latents = density.split(state.numbers)
        if not are_vectors:
            found = density.run(state.numbers, {}).sites
            latents = {name: found[name]["value"] for name in latents}
        draws.append({name: x.float().cpu() for name, x in latents.items()})
    axes = {name: len(found[name]["fn"].batch_shape) - 1 for name in draws[0]}
    return {name: torch.stack([draw[name] for draw in draws]) for name in axes}, axes


def _step(
    state: Slopes, leaps: Tensor, n_leaps: int, density: RowDensity, frame: Frame
) -> tuple[Slopes, Tensor]:
    """The next state, and the chance that each row had of moving."""
    leaps = leaps * torch.empty_like(leaps).uniform_(0.7, 1.3)
    moved, momentum = state, torch.randn_like(state.noise)
    energy = 0.5 * momentum.square().sum(1, keepdim=True) - state.log_density
    for _ in range(n_leaps):
        momentum = momentum + 0.5 * leaps * moved.slopes
        moved = density.slopes(frame, moved.noise + leaps * momentum)
        momentum = momentum + 0.5 * leaps * moved.slopes
    energy -= 0.5 * momentum.square().sum(1, keepdim=True) - moved.log_density
    chance = energy.clamp_max(0).exp().nan_to_num()
    accepted = torch.rand_like(chance) < chance
    return Slopes(
        *(new.where(accepted, old) for new, old in zip(moved, state, strict=True))
    ), chance
