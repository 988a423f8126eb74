"""Draws from a guide, and how far they can be trusted."""

import math
from collections.abc import Container
from dataclasses import replace
from typing import Any

import torch
from pyro import poutine
from pyro.ops.stats import fit_generalized_pareto
from torch import Tensor

from pyro_mmlda.data.batch import Batch
from pyro_mmlda.mcmc.sampling import Draws
from pyro_mmlda.models.traces import Program, Sites, is_per_row, random_sites, trace_sites
from pyro_mmlda.posterior.proportions import SharedNoise, normal_behind
from pyro_mmlda.posterior.row_density import site_log_density, sum_by_row
from pyro_mmlda.runtime.isolation import in_turn

GUIDE = "independent draws from a variational guide, not a Markov chain"
_PARETO_DRAWS = 400


@in_turn()
@torch.no_grad()
def draw_from_guide(model: Program, guide: Program, batch: Batch, n_draws: int = 200) -> Draws:
    """Draw the latents of a Pyro model of your own from its guide.

    Args:
        model: A Pyro model that is called with a batch.
        guide: Its guide, usually after `fit_svi`.
        batch: The data, as `as_batch` gives it.
        n_draws: The number of independent draws.

    Returns:
        The draws, for `to_arviz`. Their `latents` are (1, draws, ...) tensors by site. They make
        only one "chain", so that nothing can pass for a sign of convergence.

    >>> import pyro
    >>> from pyro.infer.autoguide import AutoNormal
    >>> from pyro_mmlda import as_batch
    >>> def model(batch):
    ...     pyro.sample("mean", pyro.distributions.Normal(0.0, 1.0))
    >>> draw_from_guide(model, AutoNormal(model), as_batch([[0.5]]), 5).latents["mean"].shape
    torch.Size([1, 5])
    """
    draws = []
    for _ in range(n_draws):
        found, _ = trace_sites(model, guide, batch)
        draws.append({name: s["value"].cpu() for name, s in found.items() if not s["is_observed"]})
    return Draws(GUIDE, {name: torch.stack([d[name] for d in draws])[None] for name in draws[0]})


@torch.no_grad()
def row_log_likelihood(model: Program, batch: Batch, latents: Container[str]) -> Tensor:
    """(rows,): the raw log-likelihood under a model that is conditioned on its `latents`."""
    found = random_sites(poutine.trace(model).get_trace(batch.unweighted()))
    return _row_log_density({name: site for name, site in found.items() if name not in latents})


class _SharedWhereNormal(SharedNoise):
    """Any other site is drawn as usual, since its mean would hide the tail of its weights."""

    def _pyro_sample(self, msg: Any) -> None:
        if normal_behind(msg["fn"])[0]:
            super()._pyro_sample(msg)


@torch.no_grad()
def pareto_k(model: Program, guide: Program, batch: Batch) -> Tensor:
    """(rows,): the tail shape of `p(x, z) / q(z)`."""
    batch, noise, log_weights = (
        replace(batch, n_total=len(batch)),
        _SharedWhereNormal(_PARETO_DRAWS),
        [],
    )
    for noise.only in range(_PARETO_DRAWS):
        with noise:
            model_sites, guide_sites = trace_sites(model, guide, batch)
        log_weights.append(_row_log_density(model_sites) - _row_log_density(guide_sites))
    n_tail = int(3 * math.sqrt(_PARETO_DRAWS))
    largest = torch.stack(log_weights).cpu().topk(n_tail + 1, dim=0).values
    # The floor keeps a tail whose weights span hundreds of nats from underflowing to all zeros.
    ratios = (largest - largest[0]).clamp_min(-300).exp()
    shapes = [
        # Weights that are all equal, as when the guide is exact, have no tail at all.
        fit_generalized_pareto(row[:-1] - row[-1] + 1e-140)[0] if row[-1] < 0.999 else -1.0
        for row in ratios.T
    ]
    return torch.tensor(shapes)


def _row_log_density(found: Sites) -> Tensor:
    terms = [sum_by_row(site_log_density(x).double()) for x in found.values() if is_per_row(x)]
    return torch.stack(terms).sum(0)
