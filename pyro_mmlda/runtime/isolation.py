"""Keeping a call apart from other threads, and from the global state of Pyro and PyTorch."""

import functools
import os
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np
import pyro
import torch
from pyro.poutine import runtime
from threadpoolctl import ThreadpoolController

_NO_VALIDATION = {
    "validate_distributions_pyro": False,
    "validate_distributions_torch": False,
    "validate_infer": False,
    "validate_poutine": False,
}
WORK_FOR_A_THREAD = 100_000
_turn = threading.RLock()


def _free_turn() -> None:
    """A forked child lacks the thread whose turn it was, and would wait for it for ever."""
    global _turn
    _turn = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_free_turn)


def resolve_seed(random_state: Any) -> int:
    """An integer seed from None, an integer or a NumPy generator. Global ones are not touched."""
    return int(np.random.default_rng(random_state).integers(2**62))


def torch_generator() -> torch.Generator:
    """One of its own, seeded from PyTorch's."""
    return torch.Generator().manual_seed(int(torch.randint(2**62, ())))


def numpy_generator() -> np.random.Generator:
    """A NumPy generator seeded from PyTorch's, so that one seed governs both."""
    return np.random.default_rng(int(torch.randint(2**62, ())))


def resolve_device(device: str | torch.device) -> torch.device:
    if device == "auto":
        device = f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if torch.cuda.is_available() else "cpu"
    try:
        probe = torch.zeros(1, dtype=torch.float64, device=device)
        probe.item()
    except (RuntimeError, AssertionError, TypeError) as error:
        raise ValueError(
            f"device={device!r} is not available, or cannot compute in float64, as Apple's MPS "
            "cannot. Use 'auto', 'cpu' or a CUDA device."
        ) from error
    return probe.device


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Run with PyTorch's generators seeded, then restore them."""
    gpus = [device] if device.type == "cuda" else []
    with torch.random.fork_rng(gpus):
        torch.default_generator.manual_seed(seed)
        for gpu in gpus:
            torch.cuda.default_generators[gpu.index].manual_seed(seed)
        yield


def threads_for(work: float) -> AbstractContextManager[Any]:
    """No more threads than can share so many numbers with profit, since each one must be woken.

    It holds for this thread alone. `torch.set_num_threads` would stick to any that began meanwhile.
    """
    available = torch.get_num_threads()  # This first call also sets the thread's own number.
    wanted = max(1, int(work // WORK_FOR_A_THREAD))
    return _thread_pools().limit(limits=min(wanted, available), user_api="openmp")


_thread_pools = functools.cache(ThreadpoolController)


@contextmanager
def without_autocast() -> Iterator[None]:
    with _autocast_off("cpu"), _autocast_off("cuda"):
        yield


def _autocast_off(kind: str) -> AbstractContextManager[Any]:
    # Entered only if needed, since it would show in the time of transforming one row.
    return torch.autocast(kind, enabled=False) if torch.is_autocast_enabled(kind) else nullcontext()


@contextmanager
def in_turn() -> Iterator[None]:
    """Wait until no other thread of ours uses process-wide state, then run in full precision.

    That state is Pyro's handlers and store, PyTorch's generator, and Matplotlib's settings. One
    lock serves them all, since with two a callback that plots could deadlock with a report.
    """
    with _turn, without_autocast():
        yield


@contextmanager
def isolated(seed: int, device: torch.device) -> Iterator[None]:
    """Run seeded, as if Pyro and PyTorch had just been imported, then restore everything."""
    with (
        in_turn(),
        seeded(seed, device),
        pyro.get_param_store().scope(),
        pyro.settings.context(**_NO_VALIDATION),
        # Pyro has no public way to set the caller's handlers and plates aside, or to drop those
        # that an interrupt has left half entered.
        _emptied(runtime._PYRO_STACK),
        _emptied(runtime._DIM_ALLOCATOR._stack),
        torch.inference_mode(False),
        torch.enable_grad(),
        _default_dtype(torch.float32),
        # Entered only if needed, since it slows every operation.
        nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu"),
    ):
        yield


@contextmanager
def _emptied(stack: list[Any]) -> Iterator[None]:
    earlier = stack.copy()
    try:
        stack.clear()
        yield
    finally:
        stack[:] = earlier


@contextmanager
def _default_dtype(dtype: torch.dtype) -> Iterator[None]:
    earlier = torch.get_default_dtype()
    try:
        torch.set_default_dtype(dtype)
        yield
    finally:
        torch.set_default_dtype(earlier)
