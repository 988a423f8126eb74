"""What a network says about a normal latent, and how that meets the latent's prior."""

from typing import NamedTuple

import pyro.distributions as dist
import torch
from pyro.distributions import TorchDistribution
from torch import Tensor, nn

_HIDDEN_UNITS = 64


class Evidence(NamedTuple):
    """A normal factor on (rows, latents). A precision of 0 says nothing."""

    mean: Tensor
    precision: Tensor

    def posterior(self, prior: TorchDistribution) -> TorchDistribution:
        """The product of this factor and the normal with the prior's mean and variance."""
        variance = (self.precision + prior.variance.reciprocal()).reciprocal()
        mean = torch.lerp(prior.mean, self.mean, self.precision * variance)
        return dist.Normal(mean, variance.sqrt()).to_event(1)


class EvidenceNetwork(nn.Module):
    """A linear map, which the start sets, plus a hidden layer that learns to correct it."""

    def __init__(self, n_inputs: int, n_latents: int) -> None:
        super().__init__()
        # One matrix gives the direct mean, the direct log-precision and the hidden layer's input.
        self.first = nn.Linear(n_inputs, 2 * n_latents + _HIDDEN_UNITS)
        self.second = nn.Parameter(torch.zeros(_HIDDEN_UNITS, 2 * n_latents))
        with torch.no_grad():
            self.first.weight[: 2 * n_latents] = self.first.bias[: 2 * n_latents] = 0

    def start_as(self, weight: Tensor) -> None:
        """Make the mean `weight` times the leading inputs."""
        with torch.no_grad():
            self.first.weight[: weight.shape[0], : weight.shape[1]] = weight

    def forward(self, inputs: Tensor, seen: Tensor) -> Evidence:
        """`seen` is (rows, 1): 1 where there is any input, and 0 elsewhere."""
        direct, hidden = self.first(inputs).split([self.second.shape[1], _HIDDEN_UNITS], -1)
        mean, log_precision = torch.addmm(direct, hidden.contiguous().tanh(), self.second).chunk(
            2, -1
        )
        return Evidence(mean, log_precision.clamp(-10, 12).exp() * seen)
