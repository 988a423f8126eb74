"""Each row's marginal likelihood, by importance sampling."""

import copy
import math
from dataclasses import replace

import pyro
import torch
from pyro import poutine
from pyro.distributions import Delta
from pyro.distributions.util import scale_and_mask
from torch import Tensor, nn
from torch.distributions import biject_to

from pyro_mmlda.data.batch import Batch
from pyro_mmlda.inference.elbo import Program, Sites, is_per_row, trace_sites
from pyro_mmlda.inference.posterior import SharedNoise
from pyro_mmlda.inference.svi import SVILoop
from pyro_mmlda.inference.training import Training
from pyro_mmlda.models import sites
from pyro_mmlda.models.named import Named

_REFINING_STEPS = 80
_REFINING_RATE = 0.15


class _RowNormals(nn.Module):
    """A normal for each row. Every dimension may follow the row's largest, as a softmax needs."""

    leader: Tensor

    def __init__(self, loc: Tensor, scale: Tensor) -> None:
        super().__init__()
        self.loc, self.log_scale = nn.Parameter(loc.clone()), nn.Parameter(scale.log())
        self.following = nn.Parameter(torch.zeros_like(loc))
        self.register_buffer("leader", torch.zeros_like(loc).scatter(1, loc.argmax(1, True), 1))

    def forward(self) -> tuple[Tensor, Tensor]:
        """A draw and its log-density. All rows share the noise, so none depends on another."""
        noise = torch.randn_like(self.loc[0])
        steps = self.log_scale.exp() * noise
        lead = (steps * self.leader).sum(1, keepdim=True)
        draw = self.loc + steps + self.following * (1 - self.leader) * lead
        log_density = -(0.5 * (noise**2 + math.log(2 * math.pi)) + self.log_scale).sum(1)
        return draw, log_density


class RefinedGuide(nn.Module):
    """Free parameters for one batch's rows, which begin at an amortized guide's answer."""

    def __init__(self, model: Program, guide: Program, batch: Batch) -> None:
        super().__init__()
        with torch.no_grad(), SharedNoise():
            model_sites, guide_sites = trace_sites(model, guide, batch)
        latents = {name: site for name, site in model_sites.items() if not site["is_observed"]}
        local = {name: site for name, site in latents.items() if is_per_row(site)}
        self.globals = {name: latents[name]["value"] for name in latents if name not in local}
        self.transforms = {name: biject_to(site["fn"].support) for name, site in local.items()}
        self.shapes, normals = {}, {}
        for name, site in local.items():
            loc = self.transforms[name].inv(site["value"])
            self.shapes[name] = loc.shape
            q = guide_sites[name]["fn"]
            is_real = loc is site["value"] and not isinstance(q, Delta)
            scale = q.stddev if is_real else torch.full_like(loc, 0.3)
            normals[name] = _RowNormals(loc.reshape(len(batch), -1), scale.reshape(len(batch), -1))
        self.normals = Named(normals)

    def forward(self, batch: Batch) -> None:
        for name, value in self.globals.items():
            pyro.sample(name, Delta(value, event_dim=value.dim()))
        with sites.rows_plate(batch):
            for name, normal in self.normals.items():
                draw, log_density = normal()
                draw = draw.reshape(self.shapes[name])
                value = self.transforms[name](draw)
                stretch = self.transforms[name].log_abs_det_jacobian(draw, value)
                log_density = log_density - stretch.reshape(len(batch), -1).sum(1)
                pyro.sample(name, Delta(value, log_density, event_dim=value.dim() - 1))


def refine(model: nn.Module, guide: Program, batch: Batch) -> RefinedGuide:
    """Fit each row's posterior more closely than an encoder, trained on other rows, can."""
    batch = replace(batch, n_total=len(batch))
    fixed = poutine.block(copy.deepcopy(model).requires_grad_(False), hide=["parameter_prior"])
    refined = RefinedGuide(model, guide, batch)
    loop = SVILoop(fixed, refined, Training(learning_rate=_REFINING_RATE))
    for step in range(_REFINING_STEPS):
        loop.step(batch, min(1.0, 1.5 * (1 - step / _REFINING_STEPS)))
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


def log_evidence(model: nn.Module, guide: Program, batch: Batch, n_draws: int = 128) -> Tensor:
    """(rows,): the log marginal likelihood of the raw values. It errs on the low side."""
    batch = batch.unweighted()
    weights = log_weights(model, refine(model, guide, batch), batch, n_draws)
    return weights.logsumexp(0) - math.log(n_draws)


def row_log_density(found: Sites) -> Tensor:
    terms = [
        scale_and_mask(site["fn"].log_prob(site["value"]), site["scale"], site["mask"])
        for site in found.values()
        if is_per_row(site)
    ]
    return torch.stack([term.reshape(-1, term.shape[-1]).double().sum(0) for term in terms]).sum(0)
