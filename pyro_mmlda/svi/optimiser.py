"""Adam over whatever parameters a model and a guide turn out to have."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from pyro import poutine
from torch import Tensor, nn
from torch.optim.adamw import adamw

from pyro_mmlda.data.batch import Batch
from pyro_mmlda.models.traces import Program, trace_sites

_SETTINGS: Any = {"beta1": 0.9, "beta2": 0.99, "eps": 1e-8, "amsgrad": False, "maximize": False}


class Optimiser:
    """It finds parameters in `nn.Module`s and at `pyro.param` sites.

    A module's `step_scale` attribute multiplies the learning rate of everything inside it. The
    update is PyTorch's function, since its class takes a second to import the compiler.
    """

    def __init__(self, learning_rate: float, weight_decay: float) -> None:
        self.learning_rate, self.weight_decay = learning_rate, weight_decay
        self.parameters: list[Tensor] = []
        self.state: list[tuple[Tensor, Tensor, Tensor]] = []
        """Each parameter's mean gradient, mean squared gradient and number of steps."""
        self.in_store: list[str] = []
        """The names of the parameters that only Pyro's store holds."""
        self._scales: list[float] = []
        self.rate = torch.ones(())
        """The share of the full learning rate, as a tensor so that a captured step follows it."""

    def find_parameters(self, model: Program, guide: Program, batch: Batch) -> None:
        """Add those that are new, and drop those that are frozen. The others keep their state."""
        kept = [n for n, parameter in enumerate(self.parameters) if parameter.requires_grad]
        self.parameters = [self.parameters[n] for n in kept]
        self.state, self._scales = [self.state[n] for n in kept], [self._scales[n] for n in kept]
        with torch.no_grad(), poutine.trace(param_only=True) as tracer:
            trace_sites(model, guide, batch)
        stored = {name: site["value"].unconstrained() for name, site in tracer.trace.nodes.items()}
        modules = [program for program in (model, guide) if isinstance(program, nn.Module)]
        owned = dict(pair for module in modules for pair in _step_scales(module, 1.0))
        self.in_store = [name for name, value in stored.items() if value not in owned]
        scales = dict.fromkeys(stored.values(), 1.0) | owned
        known = set(self.parameters)
        for new in (p for p in scales if p.requires_grad and p not in known):
            n_steps = new.new_zeros((), dtype=torch.float32)
            self.parameters.append(new)
            self.state.append((torch.zeros_like(new), torch.zeros_like(new), n_steps))
            self._scales.append(scales[new])
        if not self.parameters:
            raise ValueError("Neither the model nor the guide has a parameter to train.")
        self.rate = self.rate.to(self.parameters[0].device)

    def n_values(self) -> int:
        return sum(parameter.numel() for parameter in self.parameters)

    @torch.no_grad()
    def step(self, gradients: Sequence[Tensor | None]) -> None:
        groups = defaultdict(list)
        for parameter, gradient, state, scale in zip(
            self.parameters, gradients, self.state, self._scales, strict=True
        ):
            if gradient is None:
                continue
            # The fused update reads memory in order, so both must be laid out alike.
            if gradient.stride() != parameter.stride():
                gradient = torch.empty_like(parameter).copy_(gradient)
            groups[scale].append((parameter, gradient, *state))
        for scale, group in groups.items():
            values, slopes, means, squares, n_steps = map(list, zip(*group, strict=True))
            rates = {
                "lr": self.rate * (self.learning_rate * scale),
                "weight_decay": self.weight_decay,
            }
            adamw(values, slopes, means, squares, [], n_steps, fused=True, **rates | _SETTINGS)


def _step_scales(module: nn.Module, scale: float) -> Iterator[tuple[Tensor, float]]:
    scale = getattr(module, "step_scale", scale)
    yield from ((parameter, scale) for parameter in module.parameters(recurse=False))
    for child in module.children():
        yield from _step_scales(child, scale)
