"""A linear classifier of the start's clusters, at which the encoders begin."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from pyro_mmlda.data.batch import Values
from pyro_mmlda.kernels.sparse import matmul, transposed_matmul

_BIAS_SCALE = 0.2
_HEAVIEST_LABEL = 5.0
"""A labelled row counts as at most so many rows."""


class Effort(NamedTuple):
    """How closely the classifier follows the memberships."""

    prior_variance: float = 8.0
    """Of the weights, for features whose variances sum to 1."""
    n_steps: int = 80
    share_alone: float = 0.5
    """How much it counts that each block classifies well without the others."""
    row_weights: Tensor | float = 1.0

    @classmethod
    def for_labels(cls, labelled: Tensor, members: Tensor) -> "Effort":
        """Labels may lie along quiet features, which take large weights and many steps."""
        of_label = (len(labelled) / labelled.sum()).clamp_max(_HEAVIEST_LABEL)
        # In a category that is mostly labelled, guesses add little but their mistakes.
        guessed_shares = members[~labelled].sum(0) / members.sum(0).clamp_min(1)
        weights = of_label.where(labelled, members @ guessed_shares**3)[:, None]
        return cls(prior_variance=30.0, n_steps=300, share_alone=0.25, row_weights=weights)


class Block(NamedTuple):
    """One modality's features."""

    x: Values
    seen: Tensor
    """(rows, 1): 1 where it is observed. Elsewhere `x` is 0."""
    stress: Tensor
    """(features, 1): their relative scales under the prior."""
    say: float


def regress(
    blocks: list[Block], members: Tensor, offsets: Tensor, effort: Effort
) -> list[tuple[Tensor, Tensor]]:
    """Each block's weights and bias, by logistic regression beside fixed `offsets` of the logits.

    The sum of their logits is to classify well, and so is each alone, since others may be missing.
    """
    layers = [_Standardised(block) for block in blocks]
    present, n_classes = members.sum(1, keepdim=True), members.shape[1]
    variance, weights = effort.prior_variance, torch.as_tensor(effort.row_weights).to(members)
    alone = effort.share_alone * (len(blocks) > 1 or bool(offsets.any()))

    def slopes(parameters: Tensor, errors_of: Callable[[Tensor, Tensor | float], Tensor]) -> Tensor:
        parts = parameters.split([layer.size for layer in layers])
        logits = [layer.logits(part) for layer, part in zip(layers, parts, strict=True)]
        together = errors_of(torch.stack(logits).sum(0), offsets)
        own = [together + alone * errors_of(x, 0.0) if alone else together for x in logits]
        return torch.cat([layer.slopes(x) for layer, x in zip(layers, own, strict=True)])

    # Nesterov's method. Power iteration finds the steepest direction, which limits the step.
    probe = torch.cat(
        [
            layer.slopes(members[:, :1] + torch.arange(len(members)).to(members).sin()[:, None])
            for layer in layers
        ]
    )
    for _ in range(8):
        probe = slopes(probe / probe.norm().clamp_min(1e-30), lambda logits, _: logits * weights)
    step = 1 / (float(probe.norm()) * min(0.5, 2 / n_classes) + 1 / variance)
    ahead = parameters = members.new_zeros(len(probe), n_classes)
    for number in range(effort.n_steps):
        slope = slopes(
            ahead,
            lambda logits, fixed: ((logits + fixed).softmax(1) - members) * (present * weights),
        )
        moved = ahead - step * (slope + ahead / variance)
        ahead, parameters = parameters.lerp(moved, 1 + number / (number + 3)), moved
    parts = parameters.split([layer.size for layer in layers])
    return [layer.weight_and_bias(part) for layer, part in zip(layers, parts, strict=True)]


class _Standardised:
    """A linear map of a block's centred features at unit total variance.

    So classes of little contrast get weights that are large enough.
    """

    def __init__(self, block: Block) -> None:
        x, n_rows = block.x, block.seen.sum().clamp_min(1)
        squares = x.square() if isinstance(x, Tensor) else x.with_values(x.values.square())
        self.x, self.seen, self.size = x, block.seen, x.shape[1] + 1
        self.centre = transposed_matmul(x, block.seen) / n_rows
        variances = transposed_matmul(squares, block.seen) / n_rows - self.centre.square()
        total = (variances * block.stress.square()).sum().clamp_min(1e-6)
        self.scale = block.stress * (block.say / total).sqrt()

    def weight_and_bias(self, parameters: Tensor) -> tuple[Tensor, Tensor]:
        weight = parameters[:-1] * self.scale
        return weight, _BIAS_SCALE * parameters[-1] - (self.centre.T @ weight)[0]

    def logits(self, parameters: Tensor) -> Tensor:
        weight, bias = self.weight_and_bias(parameters)
        return matmul(self.x, weight) + bias * self.seen

    def slopes(self, errors: Tensor) -> Tensor:
        total = self.seen.T @ errors
        of_weight = (transposed_matmul(self.x, errors) - self.centre * total) * self.scale
        return torch.cat([of_weight, _BIAS_SCALE * total])


def calibration(logits: Tensor, members: Tensor) -> float:
    """The factor, of at most 1, with which some logits predict the memberships best."""
    factors = [math.sqrt(0.5) ** n for n in range(16)]
    return max(
        factors, key=lambda factor: float(((factor * logits).log_softmax(1) * members).sum())
    )
