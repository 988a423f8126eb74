"""NUTS for any model that is called with a batch."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from pyro import poutine
from pyro.distributions import Delta, TorchDistribution
from pyro.infer import MCMC, NUTS
from pyro.infer.autoguide import init_to_value
from pyro.poutine.messenger import Messenger
from torch import Tensor

from pyro_mmlda.data.batch import Batch, Batcher
from pyro_mmlda.mcmc.sampling import Draws, Sampling
from pyro_mmlda.models.traces import Program
from pyro_mmlda.runtime.isolation import in_turn
from pyro_mmlda.runtime.progress import progress_bar


@in_turn()
def run_nuts(
    model: Program,
    batch: Batch,
    sampling: Sampling = Sampling(),
    starts: Sequence[Mapping[str, Tensor]] = ({},),
) -> Draws:
    """Run NUTS on a Pyro model of your own, one chain after another.

    Args:
        model: A Pyro model that is called with a batch.
        batch: The data, as `as_batch` gives it.
        sampling: The number and the lengths of the chains.
        starts: Dicts of first values by site, which the chains take in turn. Any other site starts
            at random.

    Returns:
        The draws, for `to_arviz`. Their `latents` are (chains, draws, ...) tensors by site.

    >>> import pyro
    >>> from pyro.distributions import Normal
    >>> from pyro_mmlda import as_batch
    >>> def model(batch):
    ...     mean = pyro.sample("mean", Normal(0.0, 1.0))
    ...     pyro.sample("x", Normal(mean, 1.0), obs=batch.dense("x"))
    >>> run_nuts(model, as_batch([[0.5]]), Sampling(warmup=2, draws=3)).latents["mean"].shape
    torch.Size([2, 3])
    """
    sampling.check_for_nuts()
    warmup, n_draws, thinning = sampling.lengths
    n_kept = n_draws * thinning
    kept = slice(thinning - 1, None, thinning)
    chains, divergences = [], torch.zeros(sampling.chains, n_kept, dtype=torch.bool)
    total = sampling.chains * (warmup + n_kept)
    with progress_bar("NUTS", sampling.progress, "steps", total) as bar:
        for chain in range(sampling.chains):
            start = init_to_value(values=dict(starts[chain % len(starts)]))

            def note(kernel: NUTS, _: Any, stage: str, step: int, chain: int = chain) -> None:
                bar.update()
                if stage.startswith("Sample"):
                    divergences[chain, step] = step in kernel.diagnostics()["divergences"]

            kernel = NUTS(model, init_strategy=start)
            mcmc = MCMC(kernel, n_kept, warmup, hook_fn=note, disable_progbar=True)
            mcmc.run(batch)
            chains.append({name: x[kept].detach().cpu() for name, x in mcmc.get_samples().items()})
    latents = {name: torch.stack([chain[name] for chain in chains]) for name in chains[0]}
    diverging = divergences.unflatten(1, (n_draws, thinning)).any(2)
    return Draws("NUTS", latents, {"diverging": diverging})


def run_precise_nuts(
    model: Program,
    rows: Batcher,
    sampling: Sampling,
    starts: Sequence[Mapping[str, Tensor]],
    priors: Mapping[str, TorchDistribution] | None = None,
) -> Draws:
    """For a model in float64. The integrator's energy is a sum over rows, too coarse in float32.

    `priors` replace those of some sites, and a point mass holds its site fixed.
    """
    batch, priors = replace(rows, dtype=torch.float64, sparse=False).whole(), priors or {}
    fixed = {name: prior.v for name, prior in priors.items() if isinstance(prior, Delta)}
    starts = [{name: value.double() for name, value in start.items()} for start in starts]
    draws = run_nuts(poutine.condition(_WithPriors(priors)(model), fixed), batch, sampling, starts)
    latents = draws.latents | {
        name: x.cpu().expand(*draws.shape, *x.shape) for name, x in fixed.items()
    }
    return replace(draws, latents={name: x.float() for name, x in latents.items()})


class _WithPriors(Messenger):
    def __init__(self, priors: Mapping[str, TorchDistribution]) -> None:
        super().__init__()
        self.priors = priors

    def _pyro_sample(self, msg: Any) -> None:
        msg["fn"] = self.priors.get(msg["name"], msg["fn"])
