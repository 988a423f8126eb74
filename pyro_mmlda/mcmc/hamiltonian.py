"""Hamiltonian moves of theta, psi and phi, with the assignments summed out.

Given the assignments of n tokens, a sweep moves a proportion by about `n**-0.5`, however wide its
posterior is, so on long rows it diffuses slowly. A trajectory takes steps of that order too, but
keeps its direction. In the coordinates of `kernels.leapfrog` no direction is much narrower than 1,
so no mass matrix has to be learned.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from pyro_mmlda.data.matrices import Array
from pyro_mmlda.kernels import leapfrog
from pyro_mmlda.mcmc.marginal import Marginal
from pyro_mmlda.mcmc.sweeps import Sampler, State
from pyro_mmlda.mcmc.tree import Arrays

_ACCEPTANCE = 0.75
_LONGEST_STEP = 0.7
"""Leapfrog steps diverge at twice the narrowest width."""


class Tuning(NamedTuple):
    """Any values give an exact move, as long as they do not follow the state."""

    step: float
    n_steps: int
    scales: Arrays
    """For each psi and phi that is to move, about how many tokens each distribution explains."""

    @classmethod
    def first(cls, n_parameters: int, n_steps: int) -> "Tuning":
        """With no scales. The energy's error has a variance of about `n * step**4 / 32`."""
        return cls(min(_LONGEST_STEP, (32 / n_parameters) ** 0.25), n_steps, {})

    def adapted(self, chance: float, n_earlier: int) -> "Tuning":
        factor = math.exp((chance - _ACCEPTANCE) / math.sqrt(1 + n_earlier))
        return self._replace(step=min(_LONGEST_STEP, self.step * factor))


class Hamiltonian:
    def __init__(self, sampler: Sampler) -> None:
        self.model, self.marginal = sampler.model, Marginal(sampler)

    def step(self, state: State, tuning: Tuning, rng: Generator) -> tuple[State, float]:
        """A new state, and the chance that it had of being accepted.

        If only theta moves, the rows are independent, and each is accepted by itself.
        """
        rows = _Particles(state.theta, self.model.priors.alpha, self.marginal.lengths, rng)
        shared = {
            name: _Particles(state.columns[name].T, self.model.concentrations[name], scales, rng)
            for name, scales in tuning.scales.items()
        }
        fixed = state.columns | self.marginal.densities(state.normals)

        def moved() -> Arrays:
            return {name: np.ascontiguousarray(x.shares.T) for name, x in shared.items()}

        def log_density() -> Array:
            by_row = self.marginal.log_likelihood(rows.shares, fixed | moved()) + rows.log_density()
            if not shared:
                return by_row
            return by_row.sum(keepdims=True) + sum(x.log_density().sum() for x in shared.values())

        def kick(step: float) -> None:
            by_row, by_site = self.marginal.expected_counts(rows.shares, fixed | moved())
            rows.kick(step, by_row)
            for name, particles in shared.items():
                particles.kick(step, np.ascontiguousarray(by_site[name].T))

        # A trajectory of fixed length could come full circle.
        step, before = tuning.step * rng.uniform(0.7, 1.3), log_density()
        with np.errstate(all="ignore"):  # One that diverges is refused.
            for number in range(tuning.n_steps):
                kick(step if number else step / 2)
                for particles in rows, *shared.values():
                    particles.drift(step)
            kick(step / 2)
            chances = np.nan_to_num(np.exp(np.minimum(log_density() - before, 0)))
        accepted = rng.random(len(chances)) < chances
        theta = np.where(accepted[:, None], rows.shares, state.theta)
        columns = state.columns | moved() if accepted.all() else state.columns
        return State(theta, columns, state.normals), float(chances.mean())


class _Particles:
    """(vectors, size) Dirichlet variables on their way, with fresh totals and momenta."""

    def __init__(self, shares: Array, concentration: float, scales: Array, rng: Generator) -> None:
        self.prior, self.shares = (concentration, scales), shares.copy()
        totals = rng.standard_gamma(scales + concentration * shares.shape[1]) + 1e-100
        self.masses = self.shares * totals[:, None]
        self.positions = leapfrog.positions_of(self.masses)
        self.momenta = rng.standard_normal(shares.shape)

    def drift(self, step: float) -> None:
        leapfrog.drift(self.positions, self.momenta, step, self.masses, self.shares)

    def kick(self, step: float, expected: Array) -> None:
        place = self.masses, self.shares, expected
        leapfrog.kick(self.positions, self.momenta, step, *place, *self.prior)

    def log_density(self) -> Array:
        kinetic = (self.momenta**2).sum(1) / 2
        return leapfrog.log_prior(self.positions, self.masses, *self.prior) - kinetic
