"""Draws from a guide, and how far they can be trusted."""

import math

import torch
from pyro.ops.stats import fit_generalized_pareto
from torch import Tensor

from pyro_mmlda.data.batch import Batch
from pyro_mmlda.mcmc.sampling import Draws
from pyro_mmlda.models.traces import Program, trace_sites
from pyro_mmlda.posterior.importance import log_weights
from pyro_mmlda.runtime.isolation import in_turn

GUIDE = "independent draws from a variational guide, not a Markov chain"
_PARETO_DRAWS = 400


@in_turn()
@torch.no_grad()
def draw_from_guide(model: Program, guide: Program, batch: Batch, n_draws: int = 200) -> Draws:
    """One "chain" of independent draws, so that nothing can pass for a sign of convergence."""
    draws = []
    for _ in range(n_draws):
        found, _ = trace_sites(model, guide, batch)
        draws.append({name: s["value"].cpu() for name, s in found.items() if not s["is_observed"]})
    return Draws(GUIDE, {name: torch.stack([d[name] for d in draws])[None] for name in draws[0]})


def pareto_k(model: Program, guide: Program, batch: Batch) -> Tensor:
    """(rows,): the tail shape of `p(x, z) / q(z)`."""
    n_tail = int(3 * math.sqrt(_PARETO_DRAWS))
    largest = log_weights(model, guide, batch, _PARETO_DRAWS).cpu().topk(n_tail + 1, dim=0).values
    # The floor keeps a tail whose weights span hundreds of nats from underflowing to all zeros.
    ratios = (largest - largest[0]).clamp_min(-300).exp()
    shapes = [
        # Weights that are all equal, as when the guide is exact, have no tail at all.
        fit_generalized_pareto(row[:-1] - row[-1] + 1e-140)[0] if row[-1] < 0.999 else -1.0
        for row in ratios.T
    ]
    return torch.tensor(shapes)
