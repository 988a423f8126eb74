"""How well a chain's state explains the raw rows."""

import numpy as np
import torch
from torch import Tensor

from pyro_mmlda.data.batch import Batch, as_scipy
from pyro_mmlda.data.matrices import Array
from pyro_mmlda.data.slices import split_evenly
from pyro_mmlda.distributions.multinomial import log_coefficient
from pyro_mmlda.mcmc.marginal import log_kernel, quickest
from pyro_mmlda.mcmc.sweeps import Sampler, State
from pyro_mmlda.mcmc.threads import in_threads
from pyro_mmlda.mcmc.tree import pass_down, side_by_side
from pyro_mmlda.models import sites
from pyro_mmlda.models.calls import calling
from pyro_mmlda.models.dirichlet import DirichletModel

_BLOCKS_A_PART = 4


class Monitor:
    """It scores counts with the sampler's kernels, since the Pyro program takes a sweep's time."""

    def __init__(self, model: DirichletModel, batch: Batch, sampler: Sampler) -> None:
        self.model, self.batch = model, batch.unweighted()
        counted = {name: x for name, x in batch.values.items() if name not in model.gaussians}
        # Parts that follow from the data alone give the same sums on any number of threads.
        self.n_threads = sampler.n_threads
        self.parts = split_evenly(slice(0, len(batch)), 1 + len(sampler.blocks) // _BLOCKS_A_PART)
        whole = {name: quickest(as_scipy(x)) for name, x in counted.items()}
        self.counts = {name: [x[rows] for rows in self.parts] for name, x in whole.items()}
        self.coefficients = {name: log_coefficient(x) for name, x in counted.items()}

    def log_likelihoods(self, state: State, values: dict[str, Tensor]) -> dict[str, Tensor]:
        """Each modality's, for each row, given a state and its `values`. A missing row has 0."""
        structure, found = self.model.structure, {}
        shares = pass_down(structure, state.theta, state.columns)
        for name, x in self.batch.values.items():
            mixed = side_by_side(structure, shares, name) / len(structure.owners(name))
            if name in self.counts:
                kernel = self._log_kernel(name, mixed, state.columns[sites.components(name)])
                found[name] = torch.from_numpy(kernel) + self.coefficients[name]
                continue
            with calling(self.batch, values):
                mixture = self.model.gaussians[name](
                    torch.from_numpy(mixed).to(self.model.origin), 1
                )
            found[name] = mixture.log_prob(x).where(self.batch.observed[name], 0).double()
        return found

    def _log_kernel(self, modality: str, proportions: Array, by_feature: Array) -> Array:
        def of_part(number: int) -> Array:
            x, rows = self.counts[modality][number], self.parts[number]
            return log_kernel(x, proportions[rows], by_feature)

        return np.concatenate(in_threads(of_part, range(len(self.parts)), self.n_threads))
