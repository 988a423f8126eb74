"""Each row's marginal likelihood, by importance sampling."""

import copy
import math
from collections.abc import Container
from dataclasses import replace
from typing import Any

import torch
from pyro import poutine
from pyro.distributions import Delta, TorchDistribution, TransformedDistribution
from pyro.distributions.util import scale_and_mask
from pyro.poutine.messenger import Messenger
from torch import Tensor, nn
from torch.nn.functional import one_hot

from pyro_mmlda.data.batch import Batch
from pyro_mmlda.distributions import DiagonalNormal
from pyro_mmlda.models import sites
from pyro_mmlda.models.named import Named
from pyro_mmlda.models.traces import (
    Program,
    Sites,
    is_per_row,
    latent_sites,
    random_sites,
    trace_sites,
)
from pyro_mmlda.posterior.proportions import SharedNoise, normal_behind
from pyro_mmlda.svi.gradients import gradients
from pyro_mmlda.svi.optimiser import Optimiser

_REFINING_STEPS = 80
_REFINING_RATE = 0.12


class _RowNormals(nn.Module):
    """A normal for each row, over one site."""

    first: Tensor
    leader: Tensor

    def __init__(self, q: TorchDistribution) -> None:
        super().__init__()
        self.loc, self.log_scale = nn.Parameter(q.mean.clone()), nn.Parameter(q.stddev.log())
        # How far it follows the guide's mean, as that moves with the latents above.
        self.following = nn.Parameter(torch.ones_like(q.mean))
        # How far each dimension moves with the largest, since a softmax fixes only differences.
        self.coupling = nn.Parameter(torch.zeros_like(q.mean))
        self.register_buffer("first", q.mean)
        self.register_buffer("leader", one_hot(q.mean.argmax(1), q.mean.shape[1]).to(q.mean))

    def forward(self, q: TorchDistribution) -> Delta:
        """A draw, with its log-density."""
        shift, others = q.mean - self.first, 1 - self.leader
        steps = self.log_scale.exp() * torch.randn_like(self.loc)
        steps = steps + self.coupling * others * (steps * self.leader).sum(1, True)
        draw = self.loc + self.following * shift + steps
        # With the parameters detached here, the gradient's noise dies away near the posterior.
        steps = draw - self.loc.detach() - self.following.detach() * shift
        steps = steps - self.coupling.detach() * others * (steps * self.leader).sum(1, True)
        normal = DiagonalNormal(torch.zeros_like(steps), self.log_scale.detach().exp())
        return Delta(draw, normal.log_prob(steps), event_dim=1)


class _Substitute(Messenger):
    def __init__(self, normals: Named[_RowNormals]) -> None:
        super().__init__()
        self.normals = dict(normals.items())

    def _pyro_sample(self, msg: Any) -> None:
        if msg["name"] in self.normals:
            normal, transforms = normal_behind(msg["fn"])
            draw = self.normals[msg["name"]](normal)
            msg["fn"] = TransformedDistribution(draw, transforms) if transforms else draw


class RefinedGuide(nn.Module):
    """An amortized guide whose normal sites have free parameters for each of one batch's rows."""

    def __init__(self, guide: Program, batch: Batch) -> None:
        super().__init__()
        with torch.no_grad(), SharedNoise():
            found = latent_sites(guide, batch)
        normals = {n: normal_behind(site["fn"])[0] for n, site in found.items() if is_per_row(site)}
        self.normals = Named(
            {n: _RowNormals(q) for n, q in normals.items() if q and q.event_dim == 1}
        )
        # Wrapped, so that it is no submodule and stays as it is.
        self.guide = _Substitute(self.normals)(guide)

    def forward(self, batch: Batch) -> None:
        self.guide(batch)


def refine(model: nn.Module, guide: nn.Module, batch: Batch) -> RefinedGuide:
    """Fit each row's posterior more closely than an encoder, trained on other rows, can."""
    batch = replace(batch, n_total=len(batch))
    model, guide = copy.deepcopy(nn.ModuleList([model, guide])).requires_grad_(False)
    refined = RefinedGuide(guide, batch)
    fixed = poutine.block(model, hide=[sites.PARAMETER_PRIOR])
    optimiser = Optimiser(_REFINING_RATE, weight_decay=0.0)
    optimiser.find_parameters(fixed, refined, batch)
    for step in range(_REFINING_STEPS):
        found = gradients(fixed, refined, batch, optimiser.parameters)
        optimiser.step(found.of_parameters, min(1.0, 1.5 * (1 - step / _REFINING_STEPS)))
    return refined


@torch.no_grad()
def log_weights(model: Program, guide: Program, batch: Batch, n_draws: int) -> Tensor:
    """(draws, rows): `log p(x, z) - log q(z)` of each row."""
    batch = replace(batch, n_total=len(batch))
    draws = []
    for _ in range(n_draws):
        model_sites, guide_sites = trace_sites(model, guide, batch)
        draws.append(row_log_density(model_sites) - row_log_density(guide_sites))
    return torch.stack(draws)


def log_evidence(model: nn.Module, guide: nn.Module, batch: Batch, n_draws: int = 128) -> Tensor:
    """(rows,): the log marginal likelihood of the raw values. It errs on the low side."""
    batch = batch.unweighted()
    weights = log_weights(model, refine(model, guide, batch), batch, n_draws)
    return weights.logsumexp(0) - math.log(n_draws)


@torch.no_grad()
def row_log_likelihood(model: Program, batch: Batch, latents: Container[str]) -> Tensor:
    """(rows,): the raw log-likelihood under a model that is conditioned on its `latents`."""
    found = random_sites(poutine.trace(model).get_trace(batch.unweighted()))
    return row_log_density({name: site for name, site in found.items() if name not in latents})


def row_log_density(found: Sites) -> Tensor:
    terms = [
        scale_and_mask(site["fn"].log_prob(site["value"]), site["scale"], site["mask"])
        for site in found.values()
        if is_per_row(site)
    ]
    return torch.stack([term.reshape(-1, term.shape[-1]).double().sum(0) for term in terms]).sum(0)
