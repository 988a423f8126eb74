"""Hamiltonian Monte Carlo for all rows at once, each with a chain of its own."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from pyro_mmlda.posterior.row_density import Frame, RowDensity

_WARMUP = 15
_LEAPS, _LONGEST_LEAP = 4, 0.45
"""Together a quarter of a normal's orbit, after which a draw owes nothing to the last."""
_ACCEPTANCE = 0.8


class _State(NamedTuple):
    noise: Tensor
    numbers: Tensor
    log_density: Tensor
    """(rows, 1)."""
    slopes: Tensor

    @classmethod
    def at(cls, noise: Tensor, density: RowDensity, frame: Frame) -> "_State":
        run, slopes = density.slopes(frame, noise)
        return cls(noise, run.numbers, run.log_density[:, None], slopes)


@torch.no_grad()
def draw_rows(first: RowDensity, frame: Frame, densities: Iterable[RowDensity]) -> Iterator[Tensor]:
    """(rows, numbers) for each density, which differ from `first` in what the rows share."""
    state = _State.at(0.7 * torch.randn_like(frame.origin), first, frame)
    leaps = torch.full_like(state.log_density, _LONGEST_LEAP)
    for _ in range(_WARMUP):
        state, chance = _step(state, leaps, first, frame)
        leaps = (leaps * (0.5 * (chance - _ACCEPTANCE)).exp()).clamp_max(_LONGEST_LEAP)
    for density in densities:
        state, _ = _step(_State.at(state.noise, density, frame), leaps, density, frame)
        yield state.numbers


def _step(state: _State, leaps: Tensor, density: RowDensity, frame: Frame) -> tuple[_State, Tensor]:
    """The next state, and the chance that each row had of moving."""
    leaps = leaps * torch.empty_like(leaps).uniform_(0.7, 1.3)
    moved, momentum = state, torch.randn_like(state.noise)
    energy = 0.5 * momentum.square().sum(1, keepdim=True) - state.log_density
    for _ in range(_LEAPS):
        momentum = momentum + 0.5 * leaps * moved.slopes
        moved = _State.at(moved.noise + leaps * momentum, density, frame)
        momentum = momentum + 0.5 * leaps * moved.slopes
    energy -= 0.5 * momentum.square().sum(1, keepdim=True) - moved.log_density
    chance = energy.clamp_max(0).exp().nan_to_num()
    accepted = torch.rand_like(chance) < chance
    return _State(*(new.where(accepted, old) for new, old in zip(moved, state, strict=True))), chance
