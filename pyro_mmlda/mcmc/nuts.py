"""NUTS for any model that is called with a batch."""

from collections.abc import Mapping, Sequence

import torch
from pyro.infer import MCMC, NUTS
from pyro.infer.autoguide import init_to_value
from torch import Tensor

from pyro_mmlda.data.batch import Batch
from pyro_mmlda.mcmc.sampling import Draws, Sampling
from pyro_mmlda.runtime.isolation import in_turn
from pyro_mmlda.runtime.progress import progress_bar
from pyro_mmlda.svi.elbo import Program


@in_turn()
def run_nuts(
    model: Program,
    batch: Batch,
    sampling: Sampling = Sampling(),
    starts: Sequence[Mapping[str, Tensor]] = ({},),
) -> Draws:
    """Run the chains one after another. They take `starts` in turn; other sites start at random."""
    sampling.check_for_nuts()
    n_kept = sampling.draws * sampling.thinning
    kept = slice(sampling.thinning - 1, None, sampling.thinning)
    chains, divergences = [], torch.zeros(sampling.chains, n_kept, dtype=torch.bool)
    total = sampling.chains * (sampling.warmup + n_kept)
    with progress_bar("NUTS", sampling.progress, "steps", total) as bar:
        for chain in range(sampling.chains):
            start = init_to_value(values=dict(starts[chain % len(starts)]))
            mcmc = MCMC(
                NUTS(model, init_strategy=start),
                n_kept,
                sampling.warmup,
                hook_fn=lambda *_: bar.update(),
                disable_progbar=True,
            )
            mcmc.run(batch)
            chains.append({name: x[kept].detach().cpu() for name, x in mcmc.get_samples().items()})
            # The public `diagnostics` would also compute every R-hat, and fail on a short chain.
            for step in mcmc._diagnostics[0]["divergences"]:
                divergences[chain, step] = True
    latents = {name: torch.stack([chain[name] for chain in chains]) for name in chains[0]}
    diverging = divergences.unflatten(1, (sampling.draws, sampling.thinning)).any(2)
    return Draws("NUTS", latents, {"diverging": diverging})
