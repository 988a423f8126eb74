"""A normal over vectors. On small data a step's time is its count of operations."""

import copy
import math
from typing import Any, ClassVar

import torch
from pyro.distributions import TorchDistribution, constraints
from torch import Tensor
from torch.distributions import register_kl


class DiagonalNormal(TorchDistribution):
    """`Normal(loc, scale).to_event(1)` in a third of the operations: nothing is broadcast early."""

    arg_constraints: ClassVar[dict[str, Any]] = {}
    support = constraints.real_vector
    has_rsample = True

    def __init__(self, loc: Tensor, scale: Tensor) -> None:
        """`scale` must broadcast to the shape of `loc`."""
        self.loc, self.scale = loc, scale
        super().__init__(loc.shape[:-1], loc.shape[-1:], validate_args=False)

    @property
    def mean(self) -> Tensor:
        shape = self.batch_shape + self.event_shape
        return self.loc if self.loc.shape == shape else self.loc.expand(shape)

    @property
    def variance(self) -> Tensor:
        return self.scale.square().expand_as(self.mean)

    def expand(self, batch_shape: Any, _instance: Any = None) -> "DiagonalNormal":
        expanded = copy.copy(self)
        expanded._batch_shape = torch.Size(batch_shape)
        return expanded

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        noise = self.loc.new_empty(self._extended_shape(sample_shape)).normal_()
        return torch.addcmul(self.loc, self.scale, noise)

    def log_prob(self, value: Tensor) -> Tensor:
        squares = ((value - self.mean) / self.scale).square()
        return (-0.5 * (squares + math.log(2 * math.pi)) - self.scale.log()).sum(-1)


class PartlyKnownNormal(DiagonalNormal):
    """It integrates out a value that is NaN."""

    def log_prob(self, value: Tensor) -> Tensor:
        gaps = (value.nan_to_num() - self.mean) / self.scale
        terms = -0.5 * (gaps.square() + math.log(2 * math.pi)) - self.scale.log()
        return (terms * ~value.isnan()).sum(-1)


@register_kl(DiagonalNormal, DiagonalNormal)
def _kl(q: DiagonalNormal, p: DiagonalNormal) -> Tensor:
    return _KL.apply(q.mean - p.loc, q.scale, p.scale)


class _KL(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gap: Tensor, q_scale: Tensor, p_scale: Tensor) -> Tensor:
        gap, ratio = gap / p_scale, q_scale / p_scale
        excess = torch.addcmul(ratio * ratio, gap, gap).sub_(1)
        ctx.save_for_backward(gap, ratio, excess, p_scale)
        return torch.add(-ratio.log(), excess, alpha=0.5).sum(-1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        gap, ratio, excess, p_scale = ctx.saved_tensors
        unit = gradient[..., None] / p_scale
        return unit * gap, unit * (ratio - ratio.reciprocal()), -unit * excess


class Shifted(TorchDistribution):
    """Any distribution over vectors, moved by `shift`."""

    arg_constraints: ClassVar[dict[str, Any]] = {}
    support = constraints.real_vector
    has_rsample = True

    def __init__(self, base: TorchDistribution, shift: Tensor) -> None:
        shape = torch.broadcast_shapes(base.batch_shape, shift.shape[:-1])
        self.base, self.shift = base.expand(shape), shift
        super().__init__(shape, base.event_shape, validate_args=False)

    @property
    def mean(self) -> Tensor:
        return self.base.mean + self.shift

    @property
    def variance(self) -> Tensor:
        return self.base.variance

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        return self.base(sample_shape) + self.shift

    def log_prob(self, value: Tensor) -> Tensor:
        return self.base.log_prob(value - self.shift)


def shifted(base: TorchDistribution, shift: Tensor) -> TorchDistribution:
    if isinstance(base, DiagonalNormal):
        return DiagonalNormal(base.loc + shift, base.scale)  # This keeps the KL in closed form.
    return Shifted(base, shift)
