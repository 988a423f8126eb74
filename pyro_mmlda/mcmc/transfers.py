"""Jumps of the small entries of phi.

If other categories explain most of a feature, the posterior of this one's share is a spike at 0
beside a slab that is many tokens wide. Sweeps take long to grow a share from 0, or to lose it.
"""

import numpy as np
from numpy.random import Generator

from pyro_mmlda.kernels.assignments import probabilities
from pyro_mmlda.kernels.transfers import transfer
from pyro_mmlda.mcmc.sweeps import Sampler, State
from pyro_mmlda.mcmc.tree import Arrays, pass_down, side_by_side
from pyro_mmlda.models import sites

_WIDTH = 0.6
"""A slab's, in tokens, over the root of its feature's tokens."""
_FEWEST_TOKENS = 100
"""The slab of a rarer feature is so narrow that sweeps cross it."""


class Transfers:
    def __init__(self, sampler: Sampler) -> None:
        self.model = sampler.model
        self.tokens = {name: x.tocsc() for name, x in sampler.tokens.items()}
        totals = {name: x.sum(0) for name, x in self.tokens.items()}
        self.widths = {m: _WIDTH * np.sqrt(n) * (n >= _FEWEST_TOKENS) for m, n in totals.items()}

    def step(self, state: State, usage: Arrays, rng: Generator) -> State:
        """`usage` holds an earlier sweep's counts. Any give an exact move if they stay fixed."""
        structure, columns = self.model.structure, dict(state.columns)
        shares = pass_down(structure, state.theta, columns)
        for modality, x in self.tokens.items():
            name, mixed = sites.components(modality), side_by_side(structure, shares, modality)
            odds = probabilities(x.indptr, x.indices, columns[name], mixed)
            phi, prior = columns[name].T.copy(), self.model.concentrations[name]
            for own, by_row, used in zip(phi, mixed.T.copy(), usage[name].T, strict=True):
                # The category's commonest feature gives and takes, as it feels that least.
                trade = own, used.argmax(), self.widths[modality] / (used.sum() + 1), prior
                transfer(x.indptr, x.indices, x.data, odds, by_row, *trade, rng)
            columns[name] = phi.T.copy()
        return state._replace(columns=columns)
