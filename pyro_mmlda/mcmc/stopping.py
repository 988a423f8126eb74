"""How long Gibbs chains run: as the user says, or else until they have converged."""

import math
import warnings
from collections.abc import Iterator

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from pyro_mmlda.data.batch import Batch
from pyro_mmlda.mcmc.chains import FIT, Chains, one_draw
from pyro_mmlda.mcmc.diagnostics import describe_failure, diagnose, ess_reached
from pyro_mmlda.mcmc.matching import match_draws
from pyro_mmlda.mcmc.sampling import Draws, Lengths, Sampling
from pyro_mmlda.models.dirichlet import DirichletModel
from pyro_mmlda.runtime import interrupts
from pyro_mmlda.runtime.isolation import threads_for
from pyro_mmlda.runtime.progress import progress_bar
from pyro_mmlda.svi.training import Record

MAX_DRAWS = 250
MAX_DRAW_BYTES = 128 << 20
MAX_STEPS = 10_000
MAX_WORK = 1.5e10
"""Of all chains together, in the units of `mcmc.effort`."""
_FIRST = Lengths()
_WARMUP_SHARE = 0.25
_GROWTH = 1.3, 2.0
"""The least and the most by which a round lengthens the chains."""


def run_chains(
    model: DirichletModel, batch: Batch, sampling: Sampling
) -> tuple[Draws, list[Record]]:
    """Draws that are numbered alike, and a history."""
    capacity = _room(model, sampling.chains) if sampling.is_automatic else sampling.lengths.draws
    chains = Chains(model, batch, sampling, capacity)
    rounds = _until_converged(chains, capacity) if sampling.is_automatic else [sampling.lengths]
    try:
        # PyTorch's threads would spin after each small operation, and take the sampler's cores.
        with threads_for(0), progress_bar("sampling", sampling.progress, "sweeps") as bar:
            for lengths in rounds:
                bar.total = sampling.chains * lengths.n_steps
                chains.run_to(lengths, bar.update)
    except KeyboardInterrupt:
        interrupts.answer(f"after {sum(chains.n_kept)} draws")
    return _matched(chains), chains.history()


def best_chain(draws: Draws) -> int:
    return int(draws.stats[FIT].mean(1).argmax())


def _until_converged(chains: Chains, capacity: int) -> Iterator[Lengths]:
    """The lengths of each round, which the caller runs before it asks for the next."""
    affordable = MAX_WORK / (len(chains.rngs) * chains.moves.work_per_step)
    n_steps, bound = float(_FIRST.n_steps), min(MAX_STEPS, affordable)
    while True:
        yield (lengths := _lengths(n_steps, capacity, chains.lengths.thinning))
        table = diagnose(_matched(chains), chains.model)
        if table["converged"].all():
            return
        if n_steps * _GROWTH[0] > bound:
            break
        growth = np.clip(1 / (ess_reached(table).min() + 1e-9), *_GROWTH)
        n_steps = min(bound, n_steps * float(growth))
    warnings.warn(
        f"Gibbs sampling reached its bound of effort at {lengths.n_steps:,} sweeps a chain, and "
        f"has not converged. {describe_failure(table)} Predictions are usable, but intervals may "
        "mislead. See diagnostics_, and give longer lengths in Sampling(warmup, draws, thinning).",
        ConvergenceWarning,
        stacklevel=2,
    )


def _lengths(n_steps: float, capacity: int, thinning: int) -> Lengths:
    """About this many steps, on a grid that is part of the last round's."""
    warmup = max(_FIRST.warmup, _WARMUP_SHARE * n_steps)
    while n_steps - warmup > capacity * thinning:
        thinning *= 2
    n_draws = math.ceil((n_steps - warmup) / thinning)
    return Lengths(math.ceil(warmup / thinning) * thinning, n_draws, thinning)


def _room(model: DirichletModel, n_chains: int) -> int:
    n_bytes = n_chains * sum(x.nbytes for x in one_draw(model).values())
    return max(1, min(MAX_DRAWS, MAX_DRAW_BYTES // n_bytes))


def _matched(chains: Chains) -> Draws:
    draws = chains.draws()
    match_draws(draws, chains.model, best_chain(draws))
    return draws
