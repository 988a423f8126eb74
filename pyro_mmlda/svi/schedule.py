"""When training ends, and how the learning rate falls before it does."""

import math
from dataclasses import dataclass, field
from statistics import fmean

_COOLING_SHARE = 0.25


@dataclass
class Schedule:
    """A constant rate until the loss levels off, then a fall to zero that removes the noise."""

    steps_per_epoch: int
    last_step: int
    tolerance: float | None = None
    patience: int = 1
    converged: bool = False
    losses: list[float] = field(default_factory=list)

    def rate(self, step: int) -> float:
        """The share of the full learning rate for a step, counted from 0."""
        return min(1.0, (self.last_step - step) / (_COOLING_SHARE * self.last_step))

    def record(self, loss: float) -> None:
        """Take an epoch's loss, and bring the end forward if it has levelled off."""
        self.losses.append(loss)
        # One epoch that happens to gain little is no plateau.
        window = max(2, math.ceil(self.patience / self.steps_per_epoch))
        if self.converged or self.tolerance is None or len(self.losses) < 2 * window:
            return
        if (
            fmean(self.losses[-2 * window : -window]) - fmean(self.losses[-window:])
            < self.tolerance
        ):
            self.converged = True
            epochs = math.ceil(len(self.losses) / (1 - _COOLING_SHARE))
            self.last_step = min(self.last_step, epochs * self.steps_per_epoch)
