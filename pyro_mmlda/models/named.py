"""Submodules and buffers under users' names."""

from collections.abc import Iterator, Mapping
from typing import Generic, TypeVar

from torch import Tensor, nn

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


class NamedTensors(nn.Module):
    """Buffers under users' names."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        super().__init__()
        self._keys = {name: str(position) for position, name in enumerate(tensors)}
        for name, tensor in tensors.items():
            self.register_buffer(self._keys[name], tensor)

    def __getitem__(self, name: str) -> Tensor:
        return self.get_buffer(self._keys[name])

    def __setitem__(self, name: str, tensor: Tensor) -> None:
        self[name].copy_(tensor)

    def as_dict(self) -> dict[str, Tensor]:
        return {name: self[name] for name in self._keys}
