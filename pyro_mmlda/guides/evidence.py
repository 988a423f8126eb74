"""What a network says about a normal latent, and how that meets the latent's prior."""

from typing import NamedTuple

import torch
from pyro.distributions import TorchDistribution
from torch import Tensor, nn
from torch.nn.functional import hardtanh, pad

from pyro_mmlda.distributions import DiagonalNormal

HIDDEN_UNITS = 32
FIRST_VOTE_SHARE = 0.5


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

    def times(self, other: "Evidence") -> "Evidence":
        total = self.precision + other.precision
        return Evidence(self.mean.lerp(other.mean, other.precision / (total + 1e-12)), total)

    def passed_up(self, amount: Tensor) -> Tensor:
        """How much of this factor's `amount` reaches the parent, again beside a usual row's.

        It levels off, since a logit that is known exactly is still one noisy view of the parent.
        """
        precision = self.precision.detach().mean(1, keepdim=True)
        return (amount + precision) / (1 + precision)


class ConceptEvidence(nn.Module):
    """The sum of the modalities' votes, plus a hidden layer that learns to correct it.

    The inputs are each modality's votes, and then flags of what was seen, which serve as biases.
    """

    def __init__(self, n_modalities: int, n_latents: int) -> None:
        super().__init__()
        n_inputs = n_modalities * (n_latents + 1)
        summing = FIRST_VOTE_SHARE * torch.eye(n_latents).repeat(n_modalities, 1)
        self.hidden = nn.Parameter(torch.randn(n_inputs, HIDDEN_UNITS) / (3 * n_inputs) ** 0.5)
        self.direct = nn.Parameter(pad(summing, (0, 0, 0, n_modalities)))
        self.correction = nn.Parameter(torch.zeros(HIDDEN_UNITS, n_latents))
        self.confidence = nn.Parameter(torch.zeros(HIDDEN_UNITS, n_latents))
        self.base_confidence = nn.Parameter(torch.zeros(n_latents))

    def forward(self, inputs: Tensor, amount: Tensor) -> Evidence:
        """`amount` is (rows, 1): 1 for a usual row, and 0 where there is no input."""
        hidden = hardtanh(inputs.mm(self.hidden))
        mean = torch.addmm(inputs.mm(self.direct), hidden, self.correction)
        # Bounded hidden units keep the log-precision finite, whatever the input.
        log_precision = torch.addmm(self.base_confidence, hidden, self.confidence)
        return Evidence(mean, log_precision.exp() * amount)


class HeldEvidence(nn.Module):
    """The sum of the modalities' votes. It learns how far to trust them, but keeps their order.

    The inputs are those of `ConceptEvidence`.
    """

    step_scale = 2.0

    def __init__(self, n_modalities: int, n_latents: int) -> None:
        super().__init__()
        self.shape, n_inputs = (n_modalities, n_latents), n_modalities * (n_latents + 1)
        self.hidden = nn.Parameter(torch.randn(n_inputs, HIDDEN_UNITS) / (3 * n_inputs) ** 0.5)
        self.trust = nn.Parameter(torch.zeros(HIDDEN_UNITS + n_modalities + 1, 3))

    @torch.no_grad()
    def inherit(self, smaller: "HeldEvidence") -> None:
        """Do as one with fewer modalities or categories does, whatever the further ones say."""
        n_modalities, n_latents = smaller.shape
        self.hidden.zero_()
        votes = self.hidden[: -self.shape[0]].unflatten(0, self.shape)
        votes[:n_modalities, :n_latents] = smaller.hidden[:-n_modalities].unflatten(
            0, smaller.shape
        )
        self.hidden[-self.shape[0] :][:n_modalities] = smaller.hidden[-n_modalities:]
        self.trust[: len(smaller.trust) - 1], self.trust[-1] = smaller.trust[:-1], smaller.trust[-1]

    def forward(self, inputs: Tensor, amount: Tensor) -> Evidence:
        votes, flags = inputs[:, : -self.shape[0]], inputs[:, -self.shape[0] :]
        hidden = hardtanh(inputs.mm(self.hidden)) * HIDDEN_UNITS**-0.5
        sharpness, usual, lead = (
            torch.cat([hidden, flags, amount.detach().sign()], 1).mm(self.trust).exp().split(1, 1)
        )
        mean = votes.unflatten(1, self.shape).sum(1) * (FIRST_VOTE_SHARE * sharpness)
        # Counts say much about the logit of a row's own category, and only bound the others.
        return Evidence(mean, torch.addcmul(usual, lead, mean.detach().softmax(1)) * amount)


class ParentEvidence(nn.Module):
    """Classifies a row by its children's categories. Each class has a mean and a precision.

    A linear map would push every losing class far down, at such a cost in KL that training would
    switch the node off.
    """

    def __init__(self, n_categories: int, n_classes: int, n_latents: int) -> None:
        super().__init__()
        self.votes = nn.Parameter(torch.zeros(n_categories, n_classes))
        self.means = nn.Parameter(torch.zeros(n_classes, n_latents))
        self.confidence = nn.Parameter(torch.zeros(n_classes, n_latents))
        self.base_confidence = nn.Parameter(torch.zeros(n_latents))

    def forward(self, proportions: Tensor, amount: Tensor) -> Evidence:
        classes = proportions.mm(self.votes).softmax(-1)
        log_precision = torch.addmm(self.base_confidence, classes, self.confidence)
        return Evidence(classes.mm(self.means), log_precision.exp() * amount)
