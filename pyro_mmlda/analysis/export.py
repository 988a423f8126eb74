"""Draws of any model, as ArviZ data."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
import torch
from pyro import poutine
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from pyro_mmlda.analysis.export_plan import MAX_BYTES, Footprint, Plan
from pyro_mmlda.data.batch import Batch
from pyro_mmlda.data.checks import check_name
from pyro_mmlda.mcmc.sampling import Draws
from pyro_mmlda.models.traces import Program, Sites, is_per_row
from pyro_mmlda.runtime.isolation import in_turn

Group: TypeAlias = dict[str, Tensor]


@dataclass(frozen=True)
class Labels:
    """Names for the dimensions that follow chain, draw and row, and the labels along each."""

    dims: Mapping[str, Sequence[str]] = field(default_factory=dict)
    coords: Mapping[str, Any] = field(default_factory=dict)


def footprint_of(model: Program, probe: Batch, n_rows: int) -> Footprint:
    """That of `n_rows` rows, judging from a run on the few of `probe`."""
    itemsize = next(iter(probe.totals.values())).element_size()

    def n_bytes(site: Any) -> float:
        copies = n_rows / len(probe) if is_per_row(site) else 1
        return site["fn"].shape().numel() * copies * itemsize

    return Footprint(*(sum(map(n_bytes, found.values())) for found in _sites(model, probe)))


@in_turn()
def to_arviz(
    model: Program,
    batch: Batch,
    draws: Draws,
    groups: Iterable[str] | None = None,
    *,
    labels: Labels | None = None,
    row_log_likelihood: Tensor | None = None,
    max_bytes: int = MAX_BYTES,
) -> Any:
    """Export `draws` of your own Pyro `model`, which is called with `batch`, to ArviZ.

    The result is `InferenceData` under ArviZ 0.23, and a `DataTree` under ArviZ 1. It has the named
    `groups` or, by default, all that fit within `max_bytes`. `labels` names the dimensions.

    There is a log_likelihood group only if `row_log_likelihood` gives it, as (chains, draws, rows).
    The sites' own log-probabilities condition on each row's latents, and would mislead `az.loo`.
    Naming a group for which there is nothing to export, or no room, raises.

    >>> to_arviz(model, batch, run_nuts(model, batch)).posterior  # doctest: +SKIP
    """
    footprint = footprint_of(model, batch, len(batch))
    plan = Plan.of(groups).within(footprint, math.prod(draws.shape), max_bytes)
    if row_log_likelihood is None and not plan.groups_are_named:
        plan = plan.without("log_likelihood", "No row_log_likelihood was given.")
    return export(model, batch, draws, plan, labels or Labels(), row_log_likelihood)


@in_turn()
@torch.no_grad()
def export(
    model: Program,
    batch: Batch,
    draws: Draws,
    plan: Plan,
    labels: Labels,
    row_log_likelihood: Tensor | None,
) -> Any:
    """The groups of a plan whose size has been checked."""
    chosen, each = plan.groups, draws.each(batch.rows.device)
    unobserved, observed = _sites(model, batch)
    _check_draws(draws, unobserved)
    if row_log_likelihood is not None:
        _check_log_likelihood(row_log_likelihood, (*draws.shape, len(batch)), chosen)
    found: dict[str, Group] = {}
    if "posterior" in chosen:
        runs = (poutine.condition(model, values) for values in each)
        found["posterior"] = _collect(runs, batch, unobserved, draws.shape)
    if "prior" in chosen:
        found["prior"] = _collect([model] * len(each), batch, unobserved, (1, len(each)))
    if "posterior_predictive" in chosen:
        runs = (poutine.condition(poutine.uncondition(model), values) for values in each)
        found["posterior_predictive"] = _collect(runs, batch, observed, draws.shape)
    if "log_likelihood" in chosen and row_log_likelihood is not None:
        found["log_likelihood"] = {"x": row_log_likelihood}
    if "observed_data" in chosen:
        found["observed_data"] = {name: _value(site) for name, site in observed.items()}
    if "sample_stats" in chosen and draws.stats:
        found["sample_stats"] = draws.stats
    if plan.groups_are_named and (empty := [group for group in chosen if not found.get(group)]):
        raise ValueError(
            f"There is nothing to export as {empty}. Leave that out of groups. A log_likelihood "
            "needs row_log_likelihood, and sample_stats need draws that have statistics."
        )
    per_row = {name for name, site in (unobserved | observed).items() if is_per_row(site)}
    per_row |= {"x"} | {name for name, values in draws.stats.items() if values.dim() > 2}
    attributes = {"inference_library": "pyro_mmlda", "inference_method": draws.method}
    return _tree(found, per_row, labels, attributes | dict(plan.notes))


def _check_draws(draws: Draws, sites: Sites) -> None:
    """A site that the draws miss by a wrong name would come from the prior, unnoticed."""
    for name in draws.latents:
        check_name("site in draws", name, sites)


def _check_log_likelihood(values: Tensor, shape: tuple[int, ...], groups: Sequence[str]) -> None:
    if "log_likelihood" not in groups:
        raise ValueError("row_log_likelihood is given, but groups lacks 'log_likelihood'. Add it.")
    if values.shape != shape:
        raise ValueError(
            f"row_log_likelihood must be (chains, draws, rows), which is {shape} here, "
            f"not {tuple(values.shape)}."
        )


@torch.no_grad()
def _sites(model: Program, batch: Batch) -> tuple[Sites, Sites]:
    """The latent and deterministic sites, and the observed ones. Factors are neither."""
    unobserved: Sites = {}
    observed: Sites = {}
    for name, site in poutine.trace(model).get_trace(batch).nodes.items():
        if site["type"] == "sample" and not site_is_subsample(site):
            if not site["is_observed"] or site["infer"].get("_deterministic"):
                unobserved[name] = site
            elif not site["infer"].get("is_auxiliary"):
                observed[name] = site
    return unobserved, observed


def _collect(runs: Iterable[Program], batch: Batch, wanted: Sites, shape: tuple[int, int]) -> Group:
    group: Group = {}
    for position, run in enumerate(runs):
        nodes = poutine.trace(run).get_trace(batch).nodes
        for name in wanted:
            value = _value(nodes[name])
            if name not in group:
                group[name] = torch.empty(*shape, *value.shape, dtype=value.dtype)
            group[name][divmod(position, shape[1])] = value
    return group


def _value(site: Any) -> Tensor:
    """Masked rows are NaN, as ArviZ marks missing data. A missing multinomial row has no tokens."""
    value, mask = site["value"].to_dense(), site["mask"]
    if not isinstance(mask, Tensor):
        return value
    return torch.where(mask.reshape(mask.shape + (1,) * site["fn"].event_dim), value, torch.nan)


def _tree(
    groups: Mapping[str, Group], per_row: set[str], labels: Labels, attributes: dict[str, str]
) -> Any:
    import arviz
    import xarray

    datasets = {}
    for group, variables in groups.items():
        arrays = {}
        for name, values in variables.items():
            dims = [] if group == "observed_data" else ["chain", "draw"]
            dims += ["row"] * (name in per_row)
            n_left = values.dim() - len(dims)
            named = labels.dims.get(name, ())
            dims += named if len(named) == n_left else [f"{name}_dim_{n}" for n in range(n_left)]
            coords = {
                d: labels.coords.get(d, np.arange(n))
                for d, n in zip(dims, values.shape, strict=True)
            }
            safe = {_safe(dim): along for dim, along in coords.items()}
            arrays[_safe(name)] = xarray.DataArray(values.cpu().numpy(), safe, list(safe))
        datasets[group] = xarray.Dataset(arrays, attrs=attributes)
    tree = xarray.DataTree.from_dict(datasets)
    tree.attrs = attributes
    return arviz.from_datatree(tree) if hasattr(arviz, "from_datatree") else tree


def _safe(name: str) -> str:
    """netCDF reads a slash as a path. Its look-alike keeps distinct names distinct."""
    return name.replace("/", "\N{DIVISION SLASH}")
