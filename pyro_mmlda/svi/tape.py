"""The CPU's counterpart of a CUDA graph: a function's tensor operations, recorded and run again.

A replay has no Pyro, no autograd and no views of views. It also leaves out whatever depends on
nothing that changes, such as the votes of a frozen encoder.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tag, Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

Results: TypeAlias = Sequence[Tensor | None]


class _Operation(NamedTuple):
    function: Any
    arguments: Sequence[Any]
    options: dict[str, Any]
    result: Any
    read: set[int]
    created: set[int]
    overwritten: set[int]
    """Each is a set of storages, so that all views of a tensor count as one."""


class _Exports(TorchFunctionMode):
    """Notes the tensors whose values are read by a route that is not an operation."""

    def __init__(self) -> None:
        super().__init__()
        self.tensors: list[Tensor] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.tolist, Tensor.numpy, Tensor.__array__):
            self.tensors.append(args[0])
        return func(*args, **kwargs or {})


class Tape(TorchDispatchMode):
    """Records the operations that are run within it."""

    def __init__(self) -> None:
        super().__init__()
        self.operations: list[_Operation] = []
        self._exports = _Exports()
        self._has_other_layouts = False

    def __enter__(self) -> "Tape":
        self._exports.__enter__()
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        self._exports.__exit__(*error)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # PyTorch would import its compiler, which takes longer than a small fit.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        options = kwargs or {}
        if func is torch.ops.aten.lift_fresh.default:
            func = torch.ops.aten.clone.default  # Or a replay could overwrite a literal for good.
        result = func(*args, **options)
        if any(x.layout != torch.strided for x in _tensors([args, result, *options.values()])):
            self._has_other_layouts = True
        if self._has_other_layouts or func.is_view or Tag.inplace_view in func.tags:
            return result
        read, overwritten = _storages([args, *options.values()]), set()
        if (schema := func._schema).is_mutable:
            given = dict(zip((x.name for x in schema.arguments), args, strict=False)) | options
            changed = (x.name for x in schema.arguments if x.alias_info and x.alias_info.is_write)
            overwritten = _storages([given.get(name) for name in changed])
        # Copies of the views, which keep their shapes and stop any storage from being reused.
        kept = _detached(args), {name: _detached(x) for name, x in options.items()}
        created = _storages(result) - read
        self.operations.append(
            _Operation(func, *kept, _detached(result), read, created, overwritten)
        )
        return result

    def replay(self, variables: Iterable[Tensor], results: Results) -> Callable[[], Results]:
        """A function that computes `results` anew, from the present values of `variables`."""
        if self._has_other_layouts:
            raise RuntimeError("PyTorch's sparse tensors cannot be recorded.")
        changing = _storages(list(variables))
        operations = self._changing(changing)
        if _storages(self._exports.tensors) & changing:
            raise RuntimeError("A tensor's values leave PyTorch, as for a list or for NumPy.")
        for operation in filter(_reads_on_the_host, operations):
            raise RuntimeError(f"{operation.function} makes the path depend on the values.")
        operations = _needed(operations, _storages(results))
        # Autograd is left out, but an RNN keeps its workspace only if gradients seem to be on.
        return torch.inference_mode()(torch.enable_grad()(_Source(operations, results).compiled()))

    def _changing(self, changing: set[int]) -> list[_Operation]:
        """The operations whose results may differ between replays. Adds them to `changing`."""
        temporary = set().union(*(x.created for x in self.operations))
        changing.update(*(x.overwritten - temporary for x in self.operations))
        # What is overwritten must be made anew, so a pass may bring in earlier operations.
        while True:
            n_known, read, found = len(changing), set[int](), []
            for x in self.operations:
                if _is_random(x) or changing & (x.read | x.created) or read & x.overwritten:
                    changing |= x.created | x.overwritten
                    read |= x.read
                    found.append(x)
            if len(changing) == n_known:
                return found


def _needed(operations: list[_Operation], wanted: set[int]) -> list[_Operation]:
    """Those that lead to what is wanted, or that have an effect which outlasts the replay."""
    temporary, found = set().union(*(x.created for x in operations)), []
    for x in reversed(operations):
        if _is_random(x) or x.overwritten - temporary or wanted & (x.created | x.overwritten):
            wanted |= x.read
            found.append(x)
    return found[::-1]


class _Source:
    """Operations as a straight-line Python function, which frees each tensor after its last use."""

    def __init__(self, operations: list[_Operation], results: Results) -> None:
        self.constants: dict[str, Any] = {}
        self.temporaries: dict[int, tuple[str, Tensor]] = {}
        self.lines = ["def replay():"]
        last_uses = {s: n for n, x in enumerate(operations) for s in x.read | x.created}
        last_uses |= dict.fromkeys(_storages(results), -1)
        for number, x in enumerate(operations):
            named = (f"{name}={self._spelled(value)}" for name, value in x.options.items())
            inputs = ", ".join([*map(self._spelled, x.arguments), *named])
            call = f"{self._spelled(x.function._op)}({inputs})"
            self.lines.append(f"{self._targets(x.result, x.created)} = {call}")
            done = (s for s in x.read | x.created if last_uses[s] == number)
            self.lines += [f"del {self.temporaries[s][0]}" for s in done if s in self.temporaries]
        self.lines.append(f"return {self._spelled(list(results))}")

    def compiled(self) -> Callable[[], Results]:
        exec("\n ".join(self.lines), self.constants)
        return self.constants.pop("replay")

    def _targets(self, result: Any, created: set[int]) -> str:
        if isinstance(result, list | tuple):
            return f"[{', '.join(self._targets(part, created) for part in result)}]"
        if not isinstance(result, Tensor) or _storage(result) not in created:
            return "_"
        self.temporaries[_storage(result)] = (name := f"t{len(self.temporaries)}"), result
        return name

    def _spelled(self, value: Any) -> str:
        if isinstance(value, list | tuple):
            return f"[{', '.join(map(self._spelled, value))}]"
        if isinstance(value, Tensor) and _storage(value) in self.temporaries:
            name, whole = self.temporaries[_storage(value)]
            if value.dtype != whole.dtype:
                raise RuntimeError("A tensor's memory is viewed as another type.")
            is_whole = _layout(value) == _layout(whole)
            return name if is_whole else f"{name}.as_strided{_layout(value)}"
        self.constants[name := f"c{len(self.constants)}"] = value
        return name


def _is_random(operation: _Operation) -> bool:
    return Tag.nondeterministic_seeded in operation.function.tags


def _reads_on_the_host(operation: _Operation) -> bool:
    """Whether its result is a Python number, or has a shape that depends on the values."""
    function = operation.function
    if function is torch.ops.aten.index.Tensor:
        return any(index.dtype == torch.bool for index in _tensors(operation.arguments[1]))
    has_any_shape = Tag.dynamic_output_shape in function.tags
    return Tag.data_dependent_output in function.tags or (
        has_any_shape and operation.options.get("output_size") is None
    )


def _layout(tensor: Tensor) -> tuple[Any, ...]:
    return tuple(tensor.shape), tensor.stride(), tensor.storage_offset()


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


def _storages(value: Any) -> set[int]:
    return set(map(_storage, _tensors(value)))


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for part in value:
            yield from _tensors(part)


def _detached(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_detached(part) for part in value]
    return value.detach() if isinstance(value, Tensor) else value
