"""Reading a row's proportions off a guide, with a result that owes nothing to other rows."""

from typing import Any

import torch
from pyro import poutine
from pyro.distributions import Independent, Normal, TransformedDistribution
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from pyro_mmlda.data.batch import Batch
from pyro_mmlda.distributions import DiagonalNormal
from pyro_mmlda.models.calls import calling, rows_plate
from pyro_mmlda.models.deep import DeepModel
from pyro_mmlda.models.graph import Proportions
from pyro_mmlda.models.traces import Program


def normal_behind(fn: Any) -> tuple[Any, list[Any]]:
    """The normal of which `fn` is a transform, or None, and the transforms."""
    if isinstance(fn, TransformedDistribution) and isinstance(fn.base_dist, DiagonalNormal):
        return fn.base_dist, fn.transforms
    base = fn.base_dist if isinstance(fn, Independent) else fn
    return fn if isinstance(base, DiagonalNormal | Normal) else None, []


class SharedNoise(Messenger):
    """Sets each latent to its mean or, with `n_draws`, to draws whose noise all rows share."""

    def __init__(self, n_draws: int | None = None) -> None:
        super().__init__()
        self.n_draws = n_draws
        self.only: int | None = None
        """The number of the one draw to make, if not all at once."""
        self._noise: dict[str, Tensor] = {}

    def _pyro_sample(self, msg: Any) -> None:
        if msg["value"] is not None or site_is_subsample(msg):
            return
        normal, transforms = normal_behind(msg["fn"])
        value = (normal or msg["fn"]).mean
        if self.n_draws and normal:
            if msg["name"] not in self._noise:
                half = torch.randn(self.n_draws // 2, 1, *normal.event_shape).to(value)
                self._noise[msg["name"]] = torch.cat([half, -half])
            noise = self._noise[msg["name"]]
            value = value + normal.stddev * (noise if self.only is None else noise[self.only, 0])
        for transform in transforms:
            value = transform(value)
        # A view, since a variant that keeps a parameter in an attribute would adopt it.
        msg["value"] = value.view_as(value)


@torch.no_grad()
def proportions_from(
    model: DeepModel, guide: Program, batch: Batch, noise: SharedNoise | None = None
) -> Proportions:
    """Proportions at the guide's means, or with the latents as `noise` sets them."""
    with noise or SharedNoise():
        trace = poutine.trace(guide).get_trace(batch)
    with poutine.replay(trace=trace), calling(batch), rows_plate(batch):
        return model.sample_proportions()


def draw_proportions(
    model: DeepModel, guide: Program, batch: Batch, n_draws: int, at_once: bool
) -> Proportions:
    """(draws, rows, size). A user's program need not broadcast, so it may take them one by one."""
    noise, draws = SharedNoise(n_draws), []
    if at_once:
        found = proportions_from(model, guide, batch, noise)
        return Proportions({node: x.expand(n_draws, -1, -1) for node, x in found.items()})
    for number in range(n_draws):
        noise.only = number
        draws.append(proportions_from(model, guide, batch, noise))
    return Proportions.stack(draws)
