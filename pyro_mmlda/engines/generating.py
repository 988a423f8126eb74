"""Drawing modalities from a fitted model: for new rows, or for what some rows lack."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

import torch
from pyro import poutine
from torch import Tensor

from pyro_mmlda.data.batch import Batch
from pyro_mmlda.engines.base import Engine
from pyro_mmlda.models import sites


@torch.no_grad()
def draw(
    engine: Engine, blank: Batch, latents: Mapping[str, Tensor], lengths: Mapping[str, float]
) -> dict[str, Tensor]:
    """Every modality, for rows that have no values yet. Other latents come from their priors."""
    totals = {name: length * blank.totals[name] for name, length in lengths.items()}
    model = poutine.condition(engine.model, dict(latents))
    found = poutine.trace(model).get_trace(replace(blank, totals=totals)).nodes
    return {name: found[sites.observation(name)]["value"] for name in engine.schema.kinds}


def complete(
    engine: Engine, batch: Batch, modalities: Iterable[str], lengths: Mapping[str, float]
) -> dict[str, Tensor]:
    """Some modalities, with the values that the rows have, and draws in place of the others."""
    batch = replace(batch, n_total=len(batch))
    blank = replace(engine.blank_batch(len(batch)), covariates=batch.covariates)
    found, completed = draw(engine, blank, engine.draw_latents(batch), lengths), {}
    for name in modalities:
        completed[name] = found[name]
        if name in batch.values:
            known = batch.observed[name][:, None] & ~(x := batch.dense(name)).isnan()
            completed[name] = x.where(known, found[name])
    return completed
