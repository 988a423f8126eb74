"""How much a row has to say, beside a usual training row."""

import torch
from torch import Tensor, nn


class Amounts(nn.Module):
    """For each group of modalities, a multiple of the precision of a usual row.

    It grows in step with the tokens that are seen, so it holds for lengths that training never met.
    Modalities whose length says nothing, such as real values, add 1 if any of them is seen.
    """

    groups: Tensor
    shares: Tensor
    per_token: Tensor
    """For each modality, 1 over its usual tokens, or 0 if its length does not count."""

    def __init__(self, groups: Tensor) -> None:
        """`groups` is (modalities, groups), with 1 for a member."""
        super().__init__()
        self.register_buffer("groups", groups, persistent=False)
        self.register_buffer("shares", groups / groups.sum(0).clamp_min(1), persistent=False)
        self.register_buffer("per_token", torch.zeros(len(groups)))
        self.log_efficiency = nn.Parameter(torch.zeros(len(groups)))

    def forward(self, tokens: Tensor, visible: Tensor) -> Tensor:
        """(rows, groups), from two (rows, modalities) in which what is not seen is 0."""
        fixed = ((visible * (self.per_token == 0)) @ self.groups).clamp_max(1)
        return torch.addmm(
            fixed, tokens * (self.per_token * self.log_efficiency.exp()), self.shares
        )
