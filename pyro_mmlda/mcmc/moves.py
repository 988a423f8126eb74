"""A chain's step: a sweep and, on long rows, the moves that sum the assignments out."""

import math
from typing import NamedTuple

from numpy.random import Generator

from pyro_mmlda.mcmc import effort
from pyro_mmlda.mcmc.hamiltonian import Hamiltonian, Tuning
from pyro_mmlda.mcmc.sweeps import Sampler, State
from pyro_mmlda.mcmc.transfers import Transfers
from pyro_mmlda.mcmc.tree import Arrays

_LEAPFROG_STEPS = 32
_TOKENS_PER_PARAMETER = 16
"""With fewer, sweeps alone cross the posterior as quickly."""


class Position(NamedTuple):
    """Where a chain is after some steps, and what it has learned in its warm-up."""

    state: State
    step: int = 0
    tuning: Tuning | None = None
    usage: Arrays | None = None


class Moves:
    """Each further move is made as often as keeps its work within that of the sweeps."""

    def __init__(self, sampler: Sampler) -> None:
        self.sampler = sampler
        self.work_per_step = sweep = effort.sweep_work(sampler)
        self.is_long = sampler.tokens_per_parameter >= _TOKENS_PER_PARAMETER
        if self.is_long:
            self.hamiltonian, self.transfers = Hamiltonian(sampler), Transfers(sampler)
            trajectory = _LEAPFROG_STEPS * effort.leapfrog_work(sampler)
            trades = effort.transfer_work(self.transfers)
            self.trajectory_period = math.ceil(trajectory / sweep)
            self.transfer_period = math.ceil(trades / sweep)
            self.work_per_step += (
                trajectory / self.trajectory_period + trades / self.transfer_period
            )

    def step(self, position: Position, rng: Generator, is_warming: bool) -> Position:
        """The moves adapt only in the warm-up, so the steps after it are exact."""
        state, step, tuning, usage = position
        if tuning and usage and step % self.transfer_period == 0:
            state = self.transfers.step(state, usage, rng)
        if tuning and step % self.trajectory_period == 0:
            state, chance = self.hamiltonian.step(state, tuning, rng)
            if is_warming:
                tuning = tuning.adapted(chance, step // self.trajectory_period)
        state, counts = self.sampler.step(state, rng)
        if self.is_long and (is_warming or not tuning):
            usage = counts.columns
            tuning = tuning or Tuning.first(self.sampler.n_parameters, _LEAPFROG_STEPS)
            tuning = tuning._replace(scales={n: x.sum(0, dtype=float) for n, x in usage.items()})
        return Position(state, step + 1, tuning, usage)
