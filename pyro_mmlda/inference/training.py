"""The options of the SVI loop."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, TypeAlias

from pyro_mmlda.data.structure import positive_integer

Record: TypeAlias = dict[str, Any]
"""One row of `history_`."""


@dataclass(frozen=True)
class Training:
    """How to run SVI. None leaves a choice to the model."""

    max_epochs: int = 1000
    batch_size: int | None = None
    learning_rate: float | None = None
    tolerance: float | None = 0.3
    """Training winds down once 20 steps, or an epoch if longer, gain less than this many nats a
    row. None runs all of `max_epochs`."""
    pretraining_steps: int = 30
    """Steps in which each concept learns alone, before the upper layer is added."""
    hiding: float = 0.1
    """The chance that a row's modality is hidden from the guide in a step, yet still scored."""
    callbacks: Sequence[Callable[[Record], bool | None]] = ()
    """Each is called with every epoch's record. One that returns True stops the fit."""
    progress: bool | None = None
    """Whether to show a progress bar. None shows it in terminals and notebooks."""

    def check(self) -> None:
        positive_integer("training.max_epochs", self.max_epochs)
        if self.batch_size is not None:
            positive_integer("training.batch_size", self.batch_size)
        rules = {
            "learning_rate": ("None or above 0", lambda x: x is None or _within(x, math.ulp(0))),
            "tolerance": ("None or at least 0", lambda x: x is None or _within(x, 0)),
            "pretraining_steps": (
                "an integer from 0",
                lambda x: isinstance(x, Integral) and x >= 0,
            ),
            "hiding": ("at least 0 and below 1", lambda x: _within(x, 0, 1)),
            "callbacks": (
                "a list of functions",
                lambda x: not callable(x) and all(map(callable, x)),
            ),
        }
        for name, (rule, holds) in rules.items():
            if not holds(value := getattr(self, name)):
                raise ValueError(f"training.{name} must be {rule}, not {value!r}.")


def _within(value: object, low: float, high: float = math.inf) -> bool:
    return isinstance(value, Real) and low <= float(value) < high
