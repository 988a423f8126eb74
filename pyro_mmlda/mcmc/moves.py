"""A chain's step: a sweep and, now and then on long rows, a trajectory before it."""

import math
from typing import NamedTuple

from numpy.random import Generator

from pyro_mmlda.mcmc import effort
from pyro_mmlda.mcmc.hamiltonian import Hamiltonian, Tuning
from pyro_mmlda.mcmc.sweeps import Sampler, State

_LEAPFROG_STEPS = 32
_TOKENS_PER_PARAMETER = 16
"""With fewer, sweeps cross the posterior as quickly as trajectories do."""


class Position(NamedTuple):
    """Where a chain is after some steps."""

    state: State
    step: int = 0
    tuning: Tuning | None = None


class Moves:
    """Where trajectories help, they get as much work as the sweeps do, or one for each sweep."""

    def __init__(self, sampler: Sampler) -> None:
        self.sampler, self.n_parameters = sampler, effort.n_parameters(sampler)
        n_tokens = sum(int(x.sum()) for x in sampler.tokens.values())
        is_long = n_tokens >= _TOKENS_PER_PARAMETER * self.n_parameters
        self.hamiltonian = Hamiltonian(sampler) if is_long else None
        sweep = effort.sweep_work(sampler)
        trajectory = _LEAPFROG_STEPS * effort.leapfrog_work(sampler)
        self.period = math.ceil(trajectory / sweep)
        self.work_per_step = sweep + is_long * trajectory / self.period

    def step(self, position: Position, rng: Generator, is_warming: bool) -> Position:
        """The tuning follows the chain only in the warm-up, so the steps after it are exact."""
        state, step, tuning = position
        if self.hamiltonian and tuning and (step + 1) % self.period == 0:
            state, chance = self.hamiltonian.step(state, tuning, rng)
            if is_warming:
                tuning = tuning.adapted(chance, step // self.period)
        state, counts = self.sampler.step(state, rng)
        if self.hamiltonian and (is_warming or not tuning):
            scales = {name: x.sum(0, dtype=float) for name, x in counts.columns.items()}
            tuning = tuning or Tuning.first(self.n_parameters, _LEAPFROG_STEPS)
            tuning = tuning._replace(scales=scales)
        return Position(state, step + 1, tuning)
