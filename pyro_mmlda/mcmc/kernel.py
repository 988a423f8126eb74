"""The Gibbs sampler as a Pyro kernel."""

from collections import OrderedDict

from pyro.infer.mcmc.mcmc_kernel import MCMCKernel
from torch import Tensor

from pyro_mmlda.data.batch import Batch
from pyro_mmlda.data.checks import positive_integer
from pyro_mmlda.mcmc.sweeps import Sampler, dispersed
from pyro_mmlda.models import sites
from pyro_mmlda.models.dirichlet import DirichletModel
from pyro_mmlda.runtime.isolation import numpy_generator


class GibbsKernel(MCMCKernel):
    """The Gibbs sampler as a kernel for `pyro.infer.MCMC`, which must be given `transforms={}`.

    Args:
        model: The model that `GibbsMMLDA.build` gives. A chain begins at its `estimates`.
        thinning: The number of sweeps that each sample takes.
        dispersion: The share of those first values that is replaced by noise, from 0 to 1.
        n_threads: The number of threads, which is PyTorch's by default and changes no result.

    >>> from pyro.infer import MCMC
    >>> from pyro_mmlda import GibbsMMLDA
    >>> model, _, batch = GibbsMMLDA(2).build({"words": [[9, 0, 1], [0, 9, 1]]})
    >>> mcmc = MCMC(GibbsKernel(model), num_samples=5, transforms={}, disable_progbar=True)
    >>> mcmc.run(batch)
    >>> mcmc.get_samples()["phi_words"].shape
    torch.Size([5, 2, 3])
    """

    def __init__(
        self,
        model: DirichletModel,
        *,
        thinning: int = 1,
        dispersion: float = 0.0,
        n_threads: int | None = None,
    ) -> None:
        if not 0 <= dispersion <= 1:
            raise ValueError(f"dispersion must be from 0 to 1, not {dispersion!r}.")
        self.model, self.thinning = model, positive_integer("thinning", thinning)
        self.dispersion, self.n_threads = dispersion, n_threads
        self._initial_params: dict[str, Tensor] | None = None

    def setup(self, warmup_steps: int, batch: Batch) -> None:
        self.rng = numpy_generator()
        self.sampler = Sampler(self.model, batch, self.rng, self.n_threads)
        values = self._initial_params or self.model.estimates.as_dict()
        start = dispersed(self.model, values, self.dispersion)
        self._initial_params = self.sampler.values_of(self.sampler.settled(start, self.rng))

    def sample(self, params: dict[str, Tensor]) -> dict[str, Tensor]:
        theta = params[sites.proportions(self.model.structure.top)].double().numpy()
        state = self.sampler.state_of(theta, params)
        for _ in range(self.thinning):
            state, _ = self.sampler.step(state, self.rng)
        return self.sampler.values_of(state)

    def cleanup(self) -> None:
        self._initial_params = None

    def logging(self) -> OrderedDict[str, str]:
        return OrderedDict()

    @property
    def initial_params(self) -> dict[str, Tensor] | None:
        return self._initial_params

    @initial_params.setter
    def initial_params(self, params: dict[str, Tensor]) -> None:
        self._initial_params = params
