"""What a fit keeps of its rows so that it can go on learning, as part of its saved state."""

from collections.abc import Callable, Mapping
from dataclasses import fields, is_dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import nn

from pyro_mmlda.data.matrices import Array
from pyro_mmlda.online.tally import Tally


class Memory(nn.Module):
    """It is replaced and never changed, so copies of an engine share it.

    Like the start it works on the CPU, whatever the model's device.
    """

    def __init__(self, tallies: Mapping[str, Tally], amounts: Mapping[str, Array]) -> None:
        super().__init__()
        self.tallies = dict(tallies)
        """By node, children first."""
        self.amounts = dict(amounts)
        """By modality, the weighted tokens or real vectors behind each category's decoder."""

    def __deepcopy__(self, memo: dict[int, Any]) -> "Memory":
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        def save(name: str, array: Array) -> Array:
            if np.size(array):
                destination[name] = torch.from_numpy(np.array(array, order="C"))
            return array

        _mapped({"tallies": self.tallies, "amounts": self.amounts}, prefix, save)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *reports: Any) -> None:
        def load(name: str, blank: Array) -> Array:
            if not np.size(blank):
                return blank
            if name not in state_dict or state_dict[name].shape != np.shape(blank):
                raise RuntimeError(f"{name} is missing, or has another shape.")
            return state_dict[name].numpy(force=True).copy()

        found = _mapped({"tallies": self.tallies, "amounts": self.amounts}, prefix, load)
        self.tallies, self.amounts = found.values()


def _mapped(value: Any, prefix: str, change: Callable[[str, Array], Array]) -> Any:
    """Nested records with each array changed. Users' names give way to their positions."""
    if isinstance(value, dict):
        parts = enumerate(value.items())
        return {key: _mapped(part, f"{prefix}{n}.", change) for n, (key, part) in parts}
    if is_dataclass(value) and not isinstance(value, type):
        names = [field.name for field in fields(value)]
        return replace(
            value, **{n: _mapped(getattr(value, n), f"{prefix}{n}.", change) for n in names}
        )
    return change(prefix.removesuffix("."), value)
