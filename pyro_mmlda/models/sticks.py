"""The link of RSB-mMLDA's topics: recurrent stick-breaking (section 3.2 of Aoki et al.)."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import logsigmoid, normalize, pad

from pyro_mmlda.data.structure import TOPICS, Structure
from pyro_mmlda.models.links import WINNING_LOGIT, NormalLink
from pyro_mmlda.models.priors import Concentrations

STANDARD_ALPHA = 0.5
"""The concentration at which z is the paper's standard normal."""
_STATE_SIZE = 16
_FIRST_SHARPNESS = 2.0
_YIELDING_LOGIT = -2.0


def break_stick(logits: Tensor) -> Tensor:
    """(..., K) proportions from (..., K - 1) logits. The last topic takes the rest of the stick.

    Logits of 0 give equal proportions, where plain sigmoids would halve from topic to topic.
    """
    n_later = torch.arange(logits.shape[-1], 0, -1, dtype=logits.dtype, device=logits.device)
    logits = logits - n_later.log()
    log_taken = logsigmoid(logits)
    log_left = (log_taken - logits).cumsum(-1)
    # The shares already sum to 1; the softmax only removes rounding.
    return (pad(log_taken, (0, 1)) + pad(log_left, (1, 0))).softmax(-1)


class Unrolled(nn.Module):
    """An RNN without input, whose k-th output, plus an offset, belongs to the k-th slot.

    Each offset is a parameter of its own, so adding one leaves the optimiser's state whole.
    """

    def __init__(self, n_outputs: int) -> None:
        super().__init__()
        # Plain operations, since cuDNN's RNN can be neither traced nor captured.
        self.cell = nn.Linear(_STATE_SIZE, _STATE_SIZE)
        self.readout = nn.Parameter(torch.zeros(_STATE_SIZE, n_outputs))
        self.offsets = nn.ParameterList()

    def add_slot(self) -> None:
        self.offsets.append(torch.zeros_like(self.readout[0]))

    def forward(self, slots: Sequence[int]) -> Tensor:
        weight, bias = self.cell.weight, self.cell.bias
        unrolled = [bias.tanh()]
        for _ in range(slots[-1]):
            unrolled.append(torch.addmv(bias, weight, unrolled[-1]).tanh())
        states = torch.stack([unrolled[slot] for slot in slots])
        offsets = list(self.offsets.parameters())
        return torch.addmm(torch.stack([offsets[slot] for slot in slots]), states, self.readout)

    @torch.no_grad()
    def set_outputs(self, slots: Sequence[int], outputs: Tensor) -> None:
        for slot, error in zip(slots, outputs.to(self.readout) - self(slots), strict=True):
            self.offsets[slot].add_(error)


class StickLink(NormalLink):
    """`eta_k = sigmoid(h_k . z)` with `h_k` from one RNN, and each topic's links from another."""

    def __init__(self, n_latents: int, structure: Structure, priors: Concentrations) -> None:
        super().__init__(TOPICS, structure, priors)
        self.n_latents, self.prior_scale = n_latents, math.sqrt(STANDARD_ALPHA / priors.alpha)
        self.sticks, self.links = Unrolled(n_latents), Unrolled(sum(self.sizes.values()))
        self.slots: list[int] = []
        """The RNN step of each live topic. A topic keeps its slot when another is removed."""

    def use_slots(self, slots: Sequence[int], n_slots: int = 0) -> None:
        """Make these the live topics, in rising order, and create any slot that is new."""
        while len(self.sticks.offsets) < max(slots[-1] + 1, n_slots):
            self.sticks.add_slot()
            self.links.add_slot()
        self.slots = list(slots)

    def proportions(self, z: Tensor) -> Tensor:
        return break_stick(z @ self.sticks(self.slots)[:-1].T)

    def curvature(self, z: Tensor, of_proportions: Tensor, pull: Tensor) -> Tensor:
        theta, directions = self.proportions(z), self.sticks(self.slots)[:-1]
        taken = (theta / theta.flip(1).cumsum(1).flip(1).clamp_min(1e-30))[:, None, :-1]
        # A break gives to its own topic, and takes from that one and all later ones.
        own = torch.eye(*directions.shape[:1], device=z.device, dtype=z.dtype)
        own = pad(own, (0, 0, 0, 1))
        jacobian = (theta[:, :, None] * (own - own.cumsum(0) * taken)) @ directions
        return jacobian.mT @ of_proportions @ jacobian + torch.diag_embed(pull.abs())

    def slopes_of_tokens(self, z: Tensor, tokens: Tensor) -> Tensor:
        return -tokens * z.tanh()  # Half of them take the stick, and half leave it.

    def logit_shifts(self, shifts: Tensor) -> Tensor:
        return pad(shifts @ self.sticks(self.slots)[:-1].T, (0, 1))  # The last topic has no stick.

    def link_logits(self) -> list[Tensor]:
        return list(self.links(self.slots).split(list(self.sizes.values()), 1))

    def set_logits(self, link_logits: Mapping[str, Tensor]) -> None:
        self.links.set_outputs(self.slots, torch.cat([link_logits[c] for c in self.sizes], 1))

    def start_at(self, link_logits: Mapping[str, Tensor]) -> Tensor:
        logits = next(iter(link_logits.values()))
        self.use_slots(range(len(logits)))
        # While they last, topics get an axis each, along which a diagonal guide can be certain.
        directions = torch.eye(len(logits), self.n_latents)
        directions[self.n_latents :] = normalize(torch.randn_like(directions[self.n_latents :]))
        self.sticks.set_outputs(self.slots, _FIRST_SHARPNESS * directions)
        self.set_logits(link_logits)
        # A topic wins only if the earlier ones also leave it the stick.
        winning = WINNING_LOGIT * torch.eye(len(logits)) + torch.full(
            [len(logits)] * 2, _YIELDING_LOGIT
        ).tril(-1)
        return winning @ torch.linalg.pinv(_FIRST_SHARPNESS * directions).T
