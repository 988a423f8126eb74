"""Reading a row's proportions off a guide, with a result that owes nothing to other rows."""

from typing import Any

import torch
from pyro import poutine
from pyro.distributions import Independent, Normal
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample

from pyro_mmlda.data.batch import Batch
from pyro_mmlda.distributions import DiagonalNormal
from pyro_mmlda.models.calls import calling, rows_plate
from pyro_mmlda.models.deep import DeepModel
from pyro_mmlda.models.graph import Proportions
from pyro_mmlda.svi.elbo import Program


def is_normal(fn: Any) -> bool:
    return isinstance(fn.base_dist if isinstance(fn, Independent) else fn, DiagonalNormal | Normal)


class SharedNoise(Messenger):
    """Sets each latent to its mean or, with `n_draws`, to draws whose noise all rows share."""

    def __init__(self, n_draws: int | None = None) -> None:
        super().__init__()
        self.n_draws = n_draws

    def _pyro_sample(self, msg: Any) -> None:
        if msg["value"] is not None or site_is_subsample(msg):
            return
        fn = msg["fn"]
        msg["value"] = fn.mean
        if self.n_draws and is_normal(fn):
            noise = torch.randn(self.n_draws // 2, 1, *fn.event_shape).to(fn.mean)
            msg["value"] = fn.mean + fn.stddev * torch.cat([noise, -noise])


@torch.no_grad()
def proportions_from(
    model: DeepModel, guide: Program, batch: Batch, n_draws: int | None = None
) -> Proportions:
    """Proportions at the guide's means, or (draws, rows, size) draws of them."""
    with SharedNoise(n_draws):
        trace = poutine.trace(guide).get_trace(batch)
    with poutine.replay(trace=trace), calling(batch), rows_plate(batch):
        proportions = model.sample_proportions()
    if n_draws is None:
        return proportions
    return Proportions({node: x.expand(n_draws, -1, -1) for node, x in proportions.items()})
