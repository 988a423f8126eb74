"""Automatic guides for the latents that a variant adds to the graph.

Each is a normal over the site's unconstrained numbers: free for a latent that all rows share, and
amortized for one that each row has.
"""

import copy
import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch
from pyro.distributions import TorchDistribution, TransformedDistribution
from torch import Tensor, nn
from torch.distributions import biject_to
from torch.distributions.transforms import ReshapeTransform
from torch.nn.functional import hardtanh

from pyro_mmlda.data.batch import Batch
from pyro_mmlda.distributions import DiagonalNormal
from pyro_mmlda.models.named import Named
from pyro_mmlda.models.traces import is_per_row

_FIRST_SCALE = 0.05
_HIDDEN_UNITS = 32


class SharedLatent(nn.Module):
    step_scale = 4.0

    def __init__(self, prior: TorchDistribution, start: Tensor | None) -> None:
        super().__init__()
        self.loc = nn.Parameter(_unconstrained(prior, start).detach().clone())
        self.log_scale = nn.Parameter(torch.full_like(self.loc, math.log(_FIRST_SCALE)))

    def forward(self, prior: TorchDistribution, batch: Batch) -> TorchDistribution:
        return _constrained(prior, self.loc, self.log_scale.exp())


class RowLatent(nn.Module):
    """It begins at the prior, and stays there for a row with nothing observed."""

    step_scale = 2.0
    usual_sizes: Tensor

    def __init__(self, prior: TorchDistribution, encoders: Named[Any], batch: Batch) -> None:
        super().__init__()
        self.encoders = copy.deepcopy(encoders)
        sizes = [batch.totals[m].asinh()[batch.observed[m]].mean() for m, _ in encoders.items()]
        self.register_buffer("usual_sizes", torch.stack(sizes).nan_to_num())
        self.sizes = [encoder(batch).shape[1] + 2 for _, encoder in encoders.items()]
        n_inputs, n_outputs = sum(self.sizes), 2 * _unconstrained(prior).shape[-1]
        self.hidden = nn.Parameter(torch.randn(n_inputs, _HIDDEN_UNITS) / n_inputs**0.5)
        self.head = nn.Parameter(torch.zeros(n_inputs + _HIDDEN_UNITS, n_outputs))
        self.to(self.usual_sizes.device)

    def forward(self, prior: TorchDistribution, batch: Batch) -> TorchDistribution:
        inputs = torch.cat([self._read(n, batch) for n in range(len(self.sizes))], 1)
        outputs = torch.cat([inputs, hardtanh(inputs @ self.hidden)], 1) @ self.head
        shift, log_scale = outputs.chunk(2, 1)
        centre, unit = _unconstrained(prior), _unconstrained_scale(prior)
        return _constrained(prior, centre + unit * shift, unit * log_scale.clamp(-8, 2).exp())

    def _read(self, number: int, batch: Batch) -> Tensor:
        """A modality's votes, the size of its total, and whether it is there."""
        name, encoder = list(self.encoders.items())[number]
        if name not in batch.values:
            return self.head.new_zeros(len(batch), self.sizes[number])
        size = (batch.totals[name].asinh() - self.usual_sizes[number])[:, None]
        inputs = [encoder(batch) / encoder.typical_vote, size, torch.ones_like(size)]
        return torch.cat(inputs, 1) * batch.observed[name][:, None]


def automatic_guide(site: Mapping[str, Any], encoders: Named[Any], batch: Batch) -> nn.Module:
    name, prior = site["name"], site["fn"]
    if prior.support.is_discrete:
        raise ValueError(f"The latent {name!r} is discrete. Sum it out in the model.")
    if not is_per_row(site):
        return SharedLatent(prior, site["infer"].get("start"))
    if len(prior.batch_shape) > 1:
        raise ValueError(
            f"The latent {name!r} has the batch shape {tuple(prior.batch_shape)}, where only the "
            "rows may be. Declare its other dimensions with to_event."
        )
    return RowLatent(prior, encoders, batch)


def centre_of(prior: TorchDistribution) -> Tensor:
    """The mean or, for a distribution that has none, where its unconstrained numbers are 0."""
    if prior.support.is_discrete:
        return prior.sample()
    transform = biject_to(prior.support)
    return transform(_unconstrained(prior).reshape(transform.inverse_shape(prior.shape())))


def _unconstrained(prior: TorchDistribution, value: Tensor | None = None) -> Tensor:
    """(..., numbers) for a value, by default the prior's mean."""
    if value is None:
        try:
            value = prior.mean
        except NotImplementedError:
            value = prior.sample() * math.nan
    free = biject_to(prior.support).inv(value.expand(prior.shape()))
    return free.nan_to_num(0, 0, 0).reshape(*prior.batch_shape, -1)


def _unconstrained_scale(prior: TorchDistribution) -> Tensor | float:
    """Roughly: a standard deviation above the mean, in unconstrained numbers."""
    with suppress(NotImplementedError):
        step = _unconstrained(prior, prior.mean + prior.stddev) - _unconstrained(prior)
        return step.where(step > 0, 1.0)
    return 1.0


def _constrained(prior: TorchDistribution, loc: Tensor, scale: Tensor) -> TorchDistribution:
    transform = biject_to(prior.support)
    reshape = ReshapeTransform(loc.shape[-1:], transform.inverse_shape(prior.event_shape))
    # Cached, since inverting a value near the edge of its support would lose all precision.
    steps = [reshape.with_cache(), transform.with_cache()]
    return TransformedDistribution(DiagonalNormal(loc, scale), steps, validate_args=False)
