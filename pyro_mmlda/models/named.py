"""Submodules under users' names."""

from collections.abc import Iterator, Mapping
from typing import Generic, TypeVar

from torch import nn

M = TypeVar("M", bound=nn.Module)


class Named(nn.Module, Generic[M]):
    """Like `nn.ModuleDict`, which refuses such names as "type", "train" or "arm.left"."""

    def __init__(self, modules: Mapping[str, M]) -> None:
        super().__init__()
        self._by_name = dict(modules)
        for position, module in enumerate(modules.values()):
            self.add_module(str(position), module)

    def __getitem__(self, name: str) -> M:
        return self._by_name[name]

    def items(self) -> Iterator[tuple[str, M]]:
        return iter(self._by_name.items())
