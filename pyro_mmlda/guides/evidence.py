"""What a network says about a normal latent, and how that meets the latent's prior."""

from typing import NamedTuple

import torch
from pyro.distributions import TorchDistribution
from torch import Tensor, nn
from torch.nn.functional import hardtanh

from pyro_mmlda.distributions import DiagonalNormal

_HIDDEN_UNITS = 32


class Evidence(NamedTuple):
    """A normal factor on (rows, latents). A precision of 0 says nothing."""

    mean: Tensor
    precision: Tensor

    def posterior(self, prior: TorchDistribution) -> TorchDistribution:
        """The product of this factor and the normal with the prior's mean and variance."""
        scale = prior.scale if isinstance(prior, DiagonalNormal) else prior.stddev
        total = self.precision + scale.pow(-2)
        mean = torch.lerp(prior.mean, self.mean, self.precision / total)
        return DiagonalNormal(mean, total.rsqrt())


class EvidenceNetwork(nn.Module):
    """A linear map, which the start sets, plus a hidden layer that learns to correct it.

    The inputs include flags of what was seen, which serve as biases.
    """

    def __init__(self, n_inputs: int, n_latents: int) -> None:
        super().__init__()
        self.hidden = nn.Parameter(torch.randn(n_inputs, _HIDDEN_UNITS) / (3 * n_inputs) ** 0.5)
        self.direct = nn.Parameter(torch.zeros(n_inputs, n_latents))
        self.correction = nn.Parameter(torch.zeros(_HIDDEN_UNITS, n_latents))
        self.confidence = nn.Parameter(torch.zeros(_HIDDEN_UNITS, n_latents))
        self.base_confidence = nn.Parameter(torch.zeros(n_latents))

    @torch.no_grad()
    def start_as(self, weight: Tensor) -> None:
        """Make the mean the leading inputs times an (inputs, latents) `weight`."""
        self.direct[: len(weight)] = weight

    def forward(self, inputs: Tensor, seen: Tensor) -> Evidence:
        """`seen` is (rows, 1): 1 where there is any input, and 0 elsewhere."""
        hidden = hardtanh(inputs.mm(self.hidden))
        mean = torch.addmm(inputs.mm(self.direct), hidden, self.correction)
        # Bounded hidden units keep the log-precision finite, whatever the input.
        log_precision = torch.addmm(self.base_confidence, hidden, self.confidence)
        return Evidence(mean, log_precision.exp() * seen)
