"""What the parts of a model can see during one call, beyond the arguments of their hooks."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import pyro
from pyro.distributions import TorchDistribution
from pyro.poutine.plate_messenger import block_plate
from torch import Tensor, nn

from pyro_mmlda.data.batch import Batch
from pyro_mmlda.models.sites import ROWS


@dataclass
class Call:
    batch: Batch
    shared: dict[str, Tensor]
    """The values of the latents that all rows share."""
    plate: pyro.plate | None = None


# Not an attribute of the model, which several threads may be calling.
current_call: ContextVar[Call] = ContextVar("the batch of a model that is being called")


@contextmanager
def calling(batch: Batch, shared: Mapping[str, Tensor] | None = None) -> Iterator[None]:
    token = current_call.set(Call(batch, dict(shared or {})))
    try:
        yield
    finally:
        current_call.reset(token)


def drawn(site: str) -> Tensor | None:
    """The value of a shared site in the present call, unless that goes by point estimates."""
    call = current_call.get(None)
    return None if call is None else call.shared.get(site)


def rows_plate(batch: Batch) -> pyro.plate:
    """The plate over rows, which scales a minibatch up. One call may enter it several times."""
    call = current_call.get(None)
    if call is None or call.batch is not batch:
        call = Call(batch, {})
    if call.plate is None:
        whole, device = len(batch) == batch.n_total, str(batch.rows.device)
        rows = None if whole else batch.rows
        call.plate = pyro.plate(ROWS, batch.n_total, subsample=rows, dim=-1, device=device)
    return call.plate


class _CurrentBatch:
    """Unlike a property, this lets a subclass have an attribute of the same name."""

    def __get__(self, *_: Any) -> Batch:
        return current_call.get().batch


class Part(nn.Module):
    """A model or a likelihood."""

    batch = _CurrentBatch()
    """The rows that the model was called with."""

    def sample_shared(
        self, name: str, prior: TorchDistribution, start: Tensor | None = None
    ) -> Tensor:
        """A latent that all rows share, even if asked for inside their plate or more than once.

        `start` is where its automatic guide begins, in place of the prior's mean.
        """
        shared = current_call.get().shared
        if name not in shared:
            with block_plate(ROWS, strict=False):
                shared[name] = pyro.sample(name, prior, infer={"start": start})
        return shared[name]
