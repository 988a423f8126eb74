"""Handing a module to stock Pyro."""

import uuid
from typing import Any

import pyro
from torch import nn


class Registered(nn.Module):
    """A model or guide that puts its parameters in Pyro's store when called, as `SVI` needs.

    The prefix is unique, because a second module under the same names would silently not train.
    """

    def __init__(self, role: str, module: nn.Module) -> None:
        super().__init__()
        self.prefix, self.module = f"{role}_{uuid.uuid4().hex[:8]}", module

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return pyro.module(self.prefix, self.module)(*args, **kwargs)
