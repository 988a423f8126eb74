"""A topic model's posterior, for ArviZ."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import pandas as pd

from pyro_mmlda.analysis import export
from pyro_mmlda.analysis.labels import topic_labels
from pyro_mmlda.data.batch import Batch, Batcher
from pyro_mmlda.engines.base import Engine
from pyro_mmlda.mcmc.sampling import Draws


def choose_groups(groups: Iterable[str] | None, why_no_loo: str | None) -> list[str]:
    chosen = export.resolve_groups(groups)
    if why_no_loo and groups is not None and "log_likelihood" in chosen:
        raise ValueError(
            f"A log_likelihood would mislead az.loo here, because {why_no_loo}. "
            "Use compare(fits, held_out), or score_samples."
        )
    return [group for group in chosen if group != "log_likelihood" or not why_no_loo]


def export_rows(
    engine: Engine,
    source: Batcher,
    rows: Any,
    draw: Callable[[Batch], Draws],
    n_draws: int,
    groups: list[str],
    max_bytes: int,
) -> Any:
    """Make `n_draws` for some rows, unless their export would be too large."""
    data, model = source.data, engine.model
    if not len(positions := data.positions(rows)):
        raise ValueError("There are no rows to export.")
    export.check_size(model, source.take(positions[:1]), len(positions), n_draws, groups, max_bytes)
    # The rows keep their places in X, but are all that the model is to explain.
    batch = replace(source.take(positions), n_total=len(positions))
    draws = draw(batch)
    scores = engine.row_log_likelihood(draws, batch) if "log_likelihood" in groups else None
    index = (pd.RangeIndex(len(data)) if data.index is None else data.index)[positions]
    labels = topic_labels(model.structure, engine.schema, index)
    return export.to_arviz(
        model, batch, draws, groups, labels=labels, row_log_likelihood=scores, max_bytes=max_bytes
    )
