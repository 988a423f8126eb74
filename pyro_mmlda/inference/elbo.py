"""The ELBO of any Pyro model and guide, term by term."""

from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from pyro import poutine
from pyro.distributions import Delta
from pyro.distributions.util import scale_and_mask
from pyro.poutine.util import site_is_subsample
from torch import Tensor
from torch.distributions import kl_divergence

from pyro_mmlda.data.batch import Batch

Program: TypeAlias = Callable[[Batch], Any]
Sites: TypeAlias = dict[str, Any]


def trace_sites(model: Program, guide: Program, batch: Batch) -> tuple[Sites, Sites]:
    """The random sites of the model, run on one draw from the guide, and those of the guide."""
    guide_trace = poutine.trace(guide).get_trace(batch)
    model_trace = poutine.trace(poutine.replay(model, trace=guide_trace)).get_trace(batch)
    return random_sites(model_trace), random_sites(guide_trace)


def random_sites(trace: poutine.Trace) -> Sites:
    return {
        name: site
        for name, site in trace.nodes.items()
        if site["type"] == "sample"
        and not site_is_subsample(site)
        and not site["infer"].get("_deterministic")
    }


def elbo_terms(model: Program, guide: Program, batch: Batch) -> dict[str, Tensor]:
    """A one-draw estimate of the negative ELBO per row, as "loss", and of its parts.

    The parts are per row of the batch, without the modality weights, and carry no gradient.
    Unlike Pyro's estimators, this reads no tensor on the host, so a step can be traced.
    """
    model_sites, guide_sites = trace_sites(model, guide, batch)
    latents = [name for name, site in model_sites.items() if not site["is_observed"]]
    _check_guide(latents, guide_sites)
    # A closed-form KL under a prior that depends on other latents needs the model's order.
    closed_form = latents == list(guide_sites)
    gains, parts = [], {}
    for name, site in model_sites.items():
        if site["is_observed"]:
            gain = site["fn"].log_prob(site["value"])
            role, sign = ("factor" if site["infer"].get("is_auxiliary") else "log_likelihood"), 1
        else:
            gain = -_divergence(guide_sites[name], site, closed_form)
            role, sign = "kl", -1
        gain = scale_and_mask(gain, mask=site["mask"])
        gains.append(scale_and_mask(gain, site["scale"]).sum())
        n_rows = len(batch) if site["cond_indep_stack"] else batch.n_total
        parts[f"{role}/{name}"] = gain.detach().sum() / (sign * n_rows)
    for name, site in guide_sites.items():
        if name not in model_sites:
            log_q = site["fn"].log_prob(site["value"])
            gains.append(-scale_and_mask(log_q, site["scale"], site["mask"]).sum())
    return {"loss": torch.stack(gains).sum() / -batch.n_total} | parts


def _divergence(q: Any, p: Any, closed_form: bool) -> Tensor:
    # Pyro's closed form for a point mass leaves out its log-density.
    if closed_form and not isinstance(q["fn"], Delta):
        try:
            return kl_divergence(q["fn"], p["fn"])
        except NotImplementedError:
            pass
    return q["fn"].log_prob(q["value"]) - p["fn"].log_prob(q["value"])


def _check_guide(latents: list[str], guide_sites: Sites) -> None:
    for name in latents:
        if name not in guide_sites:
            raise ValueError(f"The model samples {name!r}, but the guide does not. Add it there.")
    for name, site in guide_sites.items():
        if not site["is_observed"] and not site["fn"].has_rsample:
            raise ValueError(
                f"The guide's site {name!r} cannot be reparameterised. "
                "Sum it out in the model, or train with pyro.infer.SVI and Trace_ELBO."
            )
