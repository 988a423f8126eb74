"""What `device="auto"` means: a GPU, if there is one and the work is enough to repay it."""

from collections.abc import Iterable, Mapping
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from pyro_mmlda.data import processes
from pyro_mmlda.data.multimodal import as_multimodal

_LEAST_PRODUCTS = 50_000_000
"""Entries times categories or components. A CPU ends a smaller fit before a GPU has warmed up."""
_LEAST_EPOCHS = 1000
_LEAST_SAVED_VALUES = 1_000_000
_USUAL_SIZE = 20


def device_for_fit(parameters: Mapping[str, Any], X: Any) -> Any:
    if not _is_open(parameters):
        return parameters.get("device", "cpu")
    entries = sum(x.size for x in as_multimodal(X).matrices.values())
    training = parameters["training"]
    is_long = not training.early_stopping and (training.max_epochs or 0) >= _LEAST_EPOCHS
    return "auto" if is_long or entries * _largest_size(parameters) >= _LEAST_PRODUCTS else "cpu"


def device_for_saved(parameters: Mapping[str, Any], tensors: Iterable[Tensor]) -> Any:
    is_small = sum(tensor.numel() for tensor in tensors) < _LEAST_SAVED_VALUES
    return "cpu" if is_small and _is_open(parameters) else parameters.get("device", "cpu")


def _is_open(parameters: Mapping[str, Any]) -> bool:
    """The work in users' networks is unknown, and several processes have a GPU each."""
    is_free = parameters.get("device") == "auto" and not parameters.get("encoders")
    return is_free and not processes.were_launched() and torch.cuda.is_available()


def _largest_size(parameters: Mapping[str, Any]) -> int:
    given = parameters.get("concepts", parameters.get("n_components"))
    sizes = given.values() if isinstance(given, Mapping) else [given]
    numbers = (getattr(size, "n_categories", size) for size in sizes)
    return max((int(n) if isinstance(n, Integral) else _USUAL_SIZE for n in numbers), default=1)
