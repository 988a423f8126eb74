"""Reading the sites of a Pyro program that is called with a batch."""

from collections.abc import Callable
from typing import Any, TypeAlias

from pyro import poutine
from pyro.poutine.util import site_is_subsample

from pyro_mmlda.data.batch import Batch
from pyro_mmlda.models.sites import ROWS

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


def latent_sites(program: Program, batch: Batch) -> Sites:
    found = random_sites(poutine.trace(program).get_trace(batch))
    return {name: site for name, site in found.items() if not site["is_observed"]}


def is_per_row(site: Any) -> bool:
    return any(frame.name == ROWS for frame in site["cond_indep_stack"])
