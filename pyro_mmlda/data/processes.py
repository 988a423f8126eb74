"""The other processes of a run that `torchrun` started. With one process, nothing here acts."""

import atexit
import importlib
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor

from pyro_mmlda.data.slices import split_evenly

T = TypeVar("T")

_RUNS_EACH = 64
_together = ContextVar("together", default=False)


def were_launched() -> bool:
    return int(os.environ.get("WORLD_SIZE", 1)) > 1


def join(device: torch.device) -> None:
    """Connect to the other processes, unless the user's script already has."""
    if were_launched() and not dist.is_initialized():
        if device.type == "cuda":
            torch.cuda.set_device(device)
        # Imported later, as the compiler would, it keeps the group alive in default arguments.
        # The group's threads then outlive Python, which now and then aborts the exit.
        importlib.import_module("torch.distributed.nn")
        use_nccl = device.type == "cuda" and dist.is_nccl_available()
        dist.init_process_group("nccl" if use_nccl else "gloo")
        atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())


def count() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def rank() -> int:
    return dist.get_rank() if count() > 1 else 0


def gather(value: Any) -> list[Any]:
    """Every process's value, in the order of their ranks."""
    values = [value] * count()
    if count() > 1:
        dist.all_gather_object(values, value)
    return values


def own_rows(n_rows: int) -> NDArray[np.bool_]:
    """A mask of this process's share."""
    mask = np.zeros(n_rows, bool)
    for run in _runs(n_rows)[rank() :: count()]:
        mask[run] = True
    return mask


def _runs(n_rows: int) -> list[slice]:
    """The processes own these in turn.

    Consecutive rows let each leave most of a mapped file unread, and many runs give it a fair
    part of every class, even if the rows are sorted.
    """
    return split_evenly(slice(0, n_rows), max(1, min(n_rows, _RUNS_EACH * count())))


@contextmanager
def together(active: bool = True) -> Iterator[None]:
    """Mark code that every process runs on the same data, so that `read_rows` can be shared out."""
    token = _together.set(active and count() > 1)
    try:
        yield
    finally:
        _together.reset(token)


def are_together() -> bool:
    return _together.get()


def read_rows(n_rows: int, read: Callable[[slice], T]) -> list[T]:
    """The results of `read` on runs of rows that cover all of them, in order."""
    if not are_together():
        return [read(slice(0, n_rows))]
    runs = _runs(n_rows)
    own: list[T] | Exception
    try:
        with together(False):
            own = [read(run) for run in runs[rank() :: count()]]
    except Exception as error:
        own = error  # Raised below by all, so that none is left waiting.
    require_same(n_rows)
    shares = gather(own)
    for share in shares:
        if isinstance(share, Exception):
            raise share
    return [shares[number % count()][number // count()] for number in range(len(runs))]


def require_same(fact_of_data: Any) -> None:
    if len(set(gather(fact_of_data))) > 1:
        raise ValueError(
            "The processes were given different data. Give each the whole of X, in the same "
            "order. It then reads its own share."
        )


def add_up(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """Each tensor summed over the processes, in one message."""
    if count() == 1 or not tensors:
        return tensors
    joined = torch.cat([tensor.reshape(-1) for tensor in tensors])
    dist.all_reduce(joined)
    parts = joined.split([tensor.numel() for tensor in tensors])
    return [part.view(like.shape).to(like) for part, like in zip(parts, tensors, strict=True)]


def average(tensors: Sequence[Tensor]) -> None:
    """Replace each tensor, in place, by its mean over the processes."""
    if count() > 1:
        for tensor, total in zip(tensors, add_up(tensors), strict=True):
            tensor.copy_(total / count())


def pool_rows(rows: Tensor) -> Tensor:
    """Every process's rows, in the order of their ranks. Gradients reach this one's own.

    A process weighs its loss by its own number of rows, so they are scaled up to that of all.
    """
    if count() == 1:
        return rows
    sizes = gather(len(rows))
    blocks = [rows.new_zeros(size, *rows.shape[1:]) for size in sizes]
    blocks[rank()] = rows.detach()
    blocks = list(add_up(blocks))
    blocks[rank()] = rows.detach() + (rows - rows.detach()) * (sum(sizes) / len(rows))
    return torch.cat(blocks)
