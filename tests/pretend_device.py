"""A second device that computes on the CPU, but refuses what a GPU would.

Its tensors cannot meet the CPU's in one operation, and cannot become NumPy arrays. Unlike meta
tensors they have values, so a whole fit can run. Importing this changes PyTorch for the process.
"""

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("pretend")
torch.pretend.get_amp_supported_dtype = lambda: [torch.float16]
torch.autograd.set_multithreading_enabled(False)
# Wrapped tensors cannot be viewed in inference mode.
torch.inference_mode = lambda mode=True: torch.set_grad_enabled(not mode)

DEVICE = torch.device("pretend", 0)
FACTORIES = torch.tensor, torch.as_tensor, torch.arange, torch.eye
aten = torch.ops.aten
INDEXING = aten.index, aten.index_put_, aten.index_put, aten._index_put_impl_


class Elsewhere(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, held):
        self = cls._make_wrapper_subclass(
            cls, held.shape, held.stride(), held.storage_offset(), dtype=held.dtype, device=DEVICE
        )
        self.held = held
        return self

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return run(func, *args, **kwargs or {})

    def __setattr__(self, name, value):
        super().__setattr__(name, value)
        if name == "data":
            self.held = value.held

    def __deepcopy__(self, memo):
        twin = Elsewhere(self.held.clone())
        is_parameter = isinstance(self, torch.nn.Parameter)
        return torch.nn.Parameter(twin, self.requires_grad) if is_parameter else twin

    def __reduce_ex__(self, protocol):
        return self.held.__reduce_ex__(protocol)

    def tolist(self):
        return self.held.tolist()

    def numpy(self, force=False):
        assert force, "A device's tensor must be copied to the CPU first."
        return self.held.numpy().copy()


def run(func, *args, **kwargs):
    tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    there = any(isinstance(x, Elsewhere) for x in tensors)
    here = any(x.dim() and not isinstance(x, Elsewhere) for x in tensors)
    operation = func.overloadpacket
    may_mix = operation is aten.copy_ or (operation in INDEXING and isinstance(args[0], Elsewhere))
    if there and here and not may_mix:
        raise RuntimeError(f"{func} was given tensors on two devices.")
    if target := kwargs.get("device"):
        there, kwargs["device"] = target.type == DEVICE.type, torch.device("cpu")
    plain_args, plain_kwargs = tree_map_only(Elsewhere, lambda x: x.held, (args, kwargs))
    result = func(*plain_args, **plain_kwargs)
    if func._schema.is_mutable and isinstance(result, torch.Tensor):
        return kwargs.get("out", args[0])
    return tree_map_only(torch.Tensor, Elsewhere, result) if there else result


class Placing(TorchFunctionMode):
    """Some new tensors reach a device by a route that no subclass sees."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func is torch.Tensor.new_tensor:
            return torch.tensor(args[1], **{"dtype": args[0].dtype} | kwargs).to(args[0].device)
        if func in FACTORIES and kwargs.get("device"):
            return func(*args, **kwargs | {"device": "cpu"}).to(kwargs["device"])
        if func is torch.Tensor.__getitem__ and isinstance(args[1], tuple):
            return args[0][tuple(torch.tensor(i) if isinstance(i, list) else i for i in args[1])]
        return func(*args, **kwargs)


kernels = torch.library.Library("_", "IMPL")
kernels.fallback(run, "PrivateUse1")
