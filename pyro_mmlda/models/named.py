"""Submodules and buffers under users' names."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Generic, TypeVar

from torch import Tensor, nn

from pyro_mmlda.data.checks import check_name

M = TypeVar("M", bound=nn.Module)


class Named(nn.Module, Generic[M]):
    """Like `nn.ModuleDict`, which refuses such names as "type", "train" or "arm.left"."""

    def __init__(self, modules: Mapping[str, M]) -> None:
        super().__init__()
        self._by_name: dict[str, M] = {}
        for name, module in modules.items():
            self[name] = module

    def __getitem__(self, name: str) -> M:
        return self._by_name[name]

    def __setitem__(self, name: str, module: M) -> None:
        self._by_name[name] = module
        self.add_module(str(list(self._by_name).index(name)), module)

    def __contains__(self, name: str) -> bool:
        return name in self._by_name

    def get(self, name: str) -> M | None:
        return self._by_name.get(name)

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


def check_encoders(encoders: Mapping[str, Any] | None, role: str, names: Iterable[str]) -> None:
    for name, encoder in (encoders or {}).items():
        check_name(f"{role} in encoders", name, names)
        if not isinstance(encoder, nn.Module):
            raise TypeError(f"The encoder of {name!r} must be an nn.Module, not {encoder!r}.")
