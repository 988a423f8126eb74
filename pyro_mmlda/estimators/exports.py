"""A topic model's posterior, for ArviZ."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import pandas as pd

from pyro_mmlda.analysis import export
from pyro_mmlda.analysis.export_plan import Plan
from pyro_mmlda.analysis.labels import topic_labels
from pyro_mmlda.data.batch import Batch, Batcher
from pyro_mmlda.engines.base import Engine
from pyro_mmlda.mcmc.sampling import Draws, Sampling
from pyro_mmlda.models.traces import Program
from pyro_mmlda.posterior.information import Experience


def choose_groups(groups: Iterable[str] | None, why_no_loo: str | None) -> Plan:
    plan = Plan.of(groups)
    if not why_no_loo:
        return plan
    reason = (
        f"A log_likelihood would mislead az.loo here, because {why_no_loo}. "
        "Use compare(fits, held_out), or score_samples."
    )
    if plan.groups_are_named and "log_likelihood" in plan.groups:
        raise ValueError(reason)
    return plan.without("log_likelihood", reason)


def export_posterior(
    engine: Engine,
    experience: Experience,
    source: Batcher,
    rows: Any,
    groups: Iterable[str] | None,
    n_draws: int | None,
    max_bytes: int,
) -> Any:
    """The engine's own draws for some rows. Unless `n_draws` is given, they may be fewer."""
    plan = choose_groups(groups, engine.why_no_loo(source, refitted=False))
    if not len(positions := source.data.positions(rows)):
        raise ValueError("There are no rows to export.")
    model = engine.exported_model(shared=True)
    footprint = export.footprint_of(model, source.take(positions[:1]), len(positions))
    if n_draws is None:
        usual, n_chains = engine.n_exported_draws(None), engine.n_exported_draws(1)
        if (affordable := plan.affordable_draws(footprint, usual, max_bytes)) < usual:
            n_draws = max(1, affordable // n_chains)
            plan = plan.noting(
                fewer_draws=f"There are {engine.n_exported_draws(n_draws)} draws in place of "
                f"{usual}, to stay within max_bytes={max_bytes}. For more, pass n_draws."
            )
    plan = plan.within(footprint, engine.n_exported_draws(n_draws), max_bytes)
    # The rows keep their places in X, but are all that the model is to explain.
    batch = replace(source.take(positions), n_total=len(positions))
    draws = engine.posterior(batch, n_draws, "sample_stats" in plan.groups, experience)
    return _labelled(engine, model, source, batch, draws, plan)


def export_nuts(
    engine: Engine,
    source: Batcher,
    sampling: Sampling,
    shared: bool,
    groups: Iterable[str] | None,
    max_bytes: int,
) -> Any:
    """Run NUTS, unless its export would be too large."""
    plan = choose_groups(groups, engine.why_no_loo(source, refitted=shared))
    model = engine.exported_model(shared)
    footprint = export.footprint_of(model, source.take(slice(0, 1)), len(source))
    plan = plan.within(footprint, sampling.chains * sampling.lengths.draws, max_bytes)
    return _labelled(
        engine, model, source, source.whole(), engine.nuts(source, sampling, shared), plan
    )


def _labelled(
    engine: Engine, model: Program, source: Batcher, batch: Batch, draws: Draws, plan: Plan
) -> Any:
    data = source.data
    scores = engine.row_log_likelihood(draws, batch) if "log_likelihood" in plan.groups else None
    index = pd.RangeIndex(len(data)) if data.index is None else data.index
    labels = topic_labels(
        engine.model.structure, engine.schema, index[batch.rows.numpy(force=True)]
    )
    return export.export(model, batch, draws, plan, labels, scores)
