"""Running Gibbs chains, and keeping their shared sites in bounded memory."""

import math
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from pyro_mmlda.data.batch import Batch
from pyro_mmlda.mcmc.sampling import Draws, Sampling
from pyro_mmlda.mcmc.sweeps import Sampler, dispersed
from pyro_mmlda.models import sites
from pyro_mmlda.models.calls import calling
from pyro_mmlda.models.dirichlet import DirichletModel
from pyro_mmlda.runtime import interrupts
from pyro_mmlda.runtime.isolation import numpy_generator
from pyro_mmlda.runtime.progress import progress_bar
from pyro_mmlda.svi.training import Record

MAX_DRAW_BYTES = 128 << 20
_DISPERSION = 0.5
_WARMUP_THINNING = 5


FIT = "data_log_likelihood"
"""The statistic of each draw: the weighted log-likelihood of all rows, given theta."""


def run_chains(
    model: DirichletModel, batch: Batch, sampling: Sampling
) -> tuple[Draws, list[Record]]:
    """Draws and a history. Thinning rises if the draws would take over `MAX_DRAW_BYTES`."""
    start = model.estimates.as_dict() | {FIT: torch.zeros((), dtype=torch.float64)}
    room = MAX_DRAW_BYTES // (sampling.chains * sum(x.nbytes for x in start.values()))
    n_sweeps = sampling.draws * sampling.thinning
    thinning = max(sampling.thinning, math.ceil(n_sweeps / max(room, 1)))
    n_draws = n_sweeps // thinning
    # Filled with the start, which is what an early Ctrl-C leaves.
    stored = {
        name: x.expand(sampling.chains, n_draws, *x.shape).clone() for name, x in start.items()
    }
    history: list[Record] = []
    n_kept = 0
    try:
        for record, state in _states(
            model, batch, replace(sampling, draws=n_draws, thinning=thinning)
        ):
            terms = _log_likelihoods(model, state, batch)
            history.append(
                record
                | {
                    f"log_likelihood/{sites.observation(m)}": t.mean().item()
                    for m, t in terms.items()
                }
            )
            if record["stage"] == "sampling":
                state[FIT] = torch.stack(
                    [t.double() * batch.weights[m] for m, t in terms.items()]
                ).sum()
                for name, values in stored.items():
                    values[divmod(n_kept, n_draws)] = state[name]
                n_kept += 1
    except KeyboardInterrupt:
        interrupts.answer(f"after {n_kept} draws")
    # Chains must be equally long: keep the whole ones, or else the part of the first.
    kept = {name: x[: max(1, n_kept // n_draws), : max(1, n_kept)] for name, x in stored.items()}
    fit = kept.pop(FIT)
    return Draws("Gibbs", kept, {FIT: fit}), history


def _log_likelihoods(
    model: DirichletModel, values: dict[str, Tensor], batch: Batch
) -> dict[str, Tensor]:
    """Each modality's unweighted log-likelihood of each row, which is 0 where it is missing."""
    top = model.structure.top
    with calling(batch.unweighted(), values):
        proportions = model.spread({top: values[sites.proportions(top)]})
        return {
            name: model.likelihoods[name](model.mix(name, proportions), 1)
            .log_prob(x)
            .where(batch.observed[name], 0)
            for name, x in batch.values.items()
        }


def _states(
    model: DirichletModel, batch: Batch, sampling: Sampling
) -> Iterator[tuple[Record, dict[str, Tensor]]]:
    """Every draw, and now and then a state from the warm-up."""
    n_sweeps = sampling.warmup + sampling.draws * sampling.thinning
    with progress_bar("sampling", sampling.progress, "sweeps", sampling.chains * n_sweeps) as bar:
        for chain in range(sampling.chains):
            sampler = Sampler(model, batch, rng := numpy_generator(), sampling.threads)
            start = dispersed(model, model.estimates.as_dict(), _DISPERSION if chain else 0.0)
            state = sampler.settled(start, rng)
            for step in range(1, n_sweeps + 1):
                if interrupts.is_requested():
                    raise KeyboardInterrupt
                state, _ = sampler.step(state, rng)
                bar.update()
                warming = step <= sampling.warmup
                if (step - sampling.warmup) % (
                    _WARMUP_THINNING if warming else sampling.thinning
                ) == 0:
                    stage = "warmup" if warming else "sampling"
                    yield {"stage": stage, "chain": chain, "step": step}, sampler.values_of(state)
