"""How well a chain's state explains the raw rows."""

import torch
from torch import Tensor

from pyro_mmlda.data.batch import Batch, as_scipy
from pyro_mmlda.distributions.multinomial import log_coefficient
from pyro_mmlda.mcmc.marginal import log_kernel, quickest
from pyro_mmlda.mcmc.sweeps import State
from pyro_mmlda.mcmc.tree import pass_down, side_by_side
from pyro_mmlda.models import sites
from pyro_mmlda.models.calls import calling
from pyro_mmlda.models.dirichlet import DirichletModel


class Monitor:
    """It scores counts with the sampler's kernels, since the Pyro program takes a sweep's time."""

    def __init__(self, model: DirichletModel, batch: Batch) -> None:
        self.model, self.batch = model, batch.unweighted()
        counted = {name: x for name, x in batch.values.items() if name not in model.gaussians}
        self.counts = {name: quickest(as_scipy(x)) for name, x in counted.items()}
        self.coefficients = {name: log_coefficient(x) for name, x in counted.items()}

    def log_likelihoods(self, state: State, values: dict[str, Tensor]) -> dict[str, Tensor]:
        """Each modality's, for each row, given a state and its `values`. A missing row has 0."""
        structure, found = self.model.structure, {}
        shares = pass_down(structure, state.theta, state.columns)
        for name, x in self.batch.values.items():
            mixed = side_by_side(structure, shares, name) / len(structure.owners(name))
            if name in self.counts:
                kernel = log_kernel(self.counts[name], mixed, state.columns[sites.components(name)])
                found[name] = torch.from_numpy(kernel) + self.coefficients[name]
                continue
            with calling(self.batch, values):
                mixture = self.model.gaussians[name](
                    torch.from_numpy(mixed).to(self.model.origin), 1
                )
            found[name] = mixture.log_prob(x).where(self.batch.observed[name], 0).double()
        return found
