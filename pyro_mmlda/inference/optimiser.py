"""Adam over whatever parameters a model and a guide turn out to have."""

from collections.abc import Iterator, Sequence

import torch
from pyro import poutine
from torch import Tensor, nn

from pyro_mmlda.data.batch import Batch
from pyro_mmlda.inference.elbo import Program, trace_sites


class Optimiser:
    """It finds parameters in `nn.Module`s and at `pyro.param` sites.

    A module's `step_scale` attribute multiplies the learning rate of everything inside it.
    """

    def __init__(self, learning_rate: float, weight_decay: float) -> None:
        self.learning_rate = learning_rate
        self.parameters: list[Tensor] = []
        # PyTorch wants a first group, which may be empty.
        groups = [{"params": [], "scale": 1.0}]
        self.adam = torch.optim.AdamW(
            groups, betas=(0.9, 0.99), weight_decay=weight_decay, fused=True
        )

    def find_parameters(self, model: Program, guide: Program, batch: Batch) -> None:
        """Add those that are new. The others keep their state."""
        with torch.no_grad(), poutine.trace(param_only=True) as tracer:
            trace_sites(model, guide, batch)
        scales = {site["value"].unconstrained(): 1.0 for site in tracer.trace.nodes.values()}
        for program in model, guide:
            if isinstance(program, nn.Module):
                scales.update(_step_scales(program, 1.0))
        known = set(self.parameters)
        new = [p for p in scales if p.requires_grad and p not in known]
        self.parameters += new
        groups = {group["scale"]: group for group in self.adam.param_groups}
        for parameter in new:
            if (scale := scales[parameter]) in groups:
                groups[scale]["params"].append(parameter)
            else:
                self.adam.add_param_group({"params": [parameter], "scale": scale})
                groups[scale] = self.adam.param_groups[-1]
        if not self.parameters:
            raise ValueError("Neither the model nor the guide has a parameter to train.")

    def n_values(self) -> int:
        return sum(parameter.numel() for parameter in self.parameters)

    def step(self, gradients: Sequence[Tensor | None], rate: float) -> None:
        """Move at a share of the full learning rate."""
        for group in self.adam.param_groups:
            group["lr"] = rate * self.learning_rate * group["scale"]
        for parameter, gradient in zip(self.parameters, gradients, strict=True):
            # The fused update reads memory in order, so both must be laid out alike.
            if gradient is not None and gradient.stride() != parameter.stride():
                gradient = torch.empty_like(parameter).copy_(gradient)
            parameter.grad = gradient
        self.adam.step()


def _step_scales(module: nn.Module, scale: float) -> Iterator[tuple[Tensor, float]]:
    scale = getattr(module, "step_scale", scale)
    yield from ((parameter, scale) for parameter in module.parameters(recurse=False))
    for child in module.children():
        yield from _step_scales(child, scale)
