"""Keeping a fit apart from the global state of Pyro and PyTorch."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import pyro
import torch

_NO_VALIDATION = {
    "validate_distributions_pyro": False,
    "validate_distributions_torch": False,
    "validate_infer": False,
    "validate_poutine": False,
}


def resolve_seed(random_state: Any) -> int:
    """An integer seed from None, an integer or a NumPy generator. Global ones are not touched."""
    return int(np.random.default_rng(random_state).integers(2**62))


def numpy_generator() -> np.random.Generator:
    """A NumPy generator seeded from PyTorch's, so that one seed governs both."""
    return np.random.default_rng(int(torch.randint(2**62, ())))


def resolve_device(device: str | torch.device) -> torch.device:
    if device == "auto":
        device = f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if torch.cuda.is_available() else "cpu"
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"device={device!r} is not available: {error}. Use 'auto'.") from None


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Run with PyTorch's generators seeded, then restore them."""
    gpus = [device] if device.type == "cuda" else []
    with torch.random.fork_rng(gpus):
        torch.default_generator.manual_seed(seed)
        for gpu in gpus:
            torch.cuda.default_generators[gpu.index].manual_seed(seed)
        yield


@contextmanager
def one_thread() -> Iterator[None]:
    n_threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(n_threads)


@contextmanager
def isolated(seed: int, device: torch.device) -> Iterator[None]:
    """Run seeded, with an empty parameter store and no validation, then restore everything."""
    default_dtype = torch.get_default_dtype()
    with (
        seeded(seed, device),
        pyro.get_param_store().scope(),
        pyro.settings.context(**_NO_VALIDATION),
        torch.inference_mode(False),
        torch.enable_grad(),
        # Entered only if needed, since it slows every operation.
        nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu"),
    ):
        torch.set_default_dtype(torch.float32)
        try:
            yield
        finally:
            torch.set_default_dtype(default_dtype)
