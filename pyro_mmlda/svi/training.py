"""The options of the SVI loop."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any, TypeAlias

from pyro_mmlda.data.checks import refuse_unused

Record: TypeAlias = dict[str, Any]
"""One row of `history_`."""


@dataclass(frozen=True)
class Training:
    """How to run SVI. Whatever is None is left to the model.

    Args:
        max_epochs: The most passes over the data. Reaching it before convergence warns.
        batch_size: The most rows in a step.
        learning_rate: That of Adam.
        weight_decay: That of Adam.
        early_stopping: Whether to wind down once the loss levels off. False runs all `max_epochs`.
        patience: The steps over which the loss is averaged, rounded up to two or more epochs.
        tolerance: The least fall of that average, in nats a row, which keeps training going.
        pretraining_steps: For topic models, the steps in which each concept learns alone.
        hiding: For topic models, the chance that a modality is hidden from the guide, yet scored.
        capture: Whether to record the step once and replay it, which speeds up long runs.
        callbacks: Functions that get every epoch's record. One that returns True stops the fit.
        progress: Whether to show a progress bar. None shows it in terminals and notebooks.

    >>> from pyro_mmlda import DeepMMLDA
    >>> brief = Training(max_epochs=3, early_stopping=False)
    >>> len(DeepMMLDA(2, training=brief).fit([[9, 0], [0, 9]]).history_)
    3
    """

    max_epochs: int | None = None
    batch_size: int | None = None
    learning_rate: float | None = None
    weight_decay: float | None = None
    early_stopping: bool = True
    patience: int | None = None
    tolerance: float | None = None
    pretraining_steps: int | None = None
    hiding: float | None = None
    capture: bool | None = None
    callbacks: Sequence[Callable[[Record], bool | None]] = ()
    progress: bool | None = None

    def with_defaults(self, **defaults: Any) -> "Training":
        """Fill in the choices that were left open."""
        return replace(self, **{k: v for k, v in defaults.items() if getattr(self, k) is None})

    def check(self) -> None:
        for name, (kind, least, bound, rule) in _RANGES.items():
            value = getattr(self, name)
            left_open = value is None and getattr(Training, name) is None
            if not left_open and not (isinstance(value, kind) and least <= value < bound):
                raise ValueError(f"training.{name} must be {rule}, not {value!r}.")
        if callable(self.callbacks) or not all(map(callable, self.callbacks)):
            raise ValueError(f"training.callbacks must list functions, not {self.callbacks!r}.")
        for name in "early_stopping", "capture", "progress":
            if getattr(self, name) not in (True, False, getattr(Training, name)):
                raise ValueError(f"training.{name} must be a bool, not {getattr(self, name)!r}.")
        if not self.early_stopping:
            refuse_unused(self, ["patience", "tolerance"], "early_stopping is False")

    def check_without_concepts(self) -> None:
        """For any program but a topic model."""
        self.check()
        asked = [name for name in ("pretraining_steps", "hiding") if getattr(self, name)]
        refuse_unused(self, asked, "it is for topic models")


_COUNT = Integral, 1, math.inf, "a positive integer"
_AMOUNT = Real, 0, math.inf, "finite and at least 0"
_RANGES: dict[str, tuple[Any, float, float, str]] = {
    "max_epochs": _COUNT,
    "batch_size": _COUNT,
    "patience": _COUNT,
    "learning_rate": (Real, math.ulp(0), math.inf, "positive and finite"),
    "weight_decay": _AMOUNT,
    "tolerance": _AMOUNT,
    "pretraining_steps": (Integral, 0, math.inf, "an integer from 0"),
    "hiding": (Real, 0, 1, "at least 0 and below 1"),
}
