"""The ELBO of any Pyro model and guide, term by term."""

from typing import Any

import torch
from pyro.distributions import Delta
from pyro.distributions.util import scale_and_mask
from torch import Tensor
from torch.distributions import kl_divergence

from pyro_mmlda.data.batch import Batch
from pyro_mmlda.models.sites import PARAMETER_PRIOR
from pyro_mmlda.models.traces import Program, Sites, is_per_row, trace_sites


def elbo_terms(
    model: Program, guide: Program, batch: Batch, held_out: bool = False
) -> dict[str, Tensor]:
    """A one-draw estimate of the batch's share of the negative ELBO, as "loss", and of its parts.

    The parts leave out the modality weights, and carry no gradient. Unlike Pyro's estimators,
    this reads no tensor on the host, so a GPU never waits. The loss of `held_out` rows leaves out
    the cost of what all rows share, which training has paid.
    """
    model_sites, guide_sites = trace_sites(model, guide, batch)
    latents = [name for name, site in model_sites.items() if not site["is_observed"]]
    _check_guide(latents, guide_sites)
    # A closed-form KL under a prior that depends on other latents needs the model's order.
    closed_form = latents == [name for name, s in guide_sites.items() if not s["is_observed"]]
    share = len(batch) / batch.n_total
    loss, parts = batch.rows.new_zeros((), dtype=torch.float32), {}
    for name, site in (guide_sites | model_sites).items():
        if held_out and (name == PARAMETER_PRIOR or (name in latents and not is_per_row(site))):
            continue
        if name in latents:
            role, sign, terms = "kl", 1, _divergence(guide_sites[name], site, closed_form)
        elif name in model_sites:
            role = "factor" if site["infer"].get("is_auxiliary") else "log_likelihood"
            sign, terms = -1, site["fn"].log_prob(site["value"])
        else:
            role, sign, terms = "log_q", 1, site["fn"].log_prob(site["value"])
        if site["mask"] is not None:
            terms = scale_and_mask(terms, mask=site["mask"])
        total = terms.sum()
        if isinstance(site["scale"], Tensor):
            loss = loss.add((terms * site["scale"]).sum(), alpha=sign * share)
        else:
            loss = loss.add(total, alpha=sign * share * site["scale"])
        parts[f"{role}/{name}"] = total.detach() if is_per_row(site) else share * total.detach()
    return {"loss": loss} | parts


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
