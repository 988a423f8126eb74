"""The growth controller: it decides how many topics or categories there are."""

import math
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from numbers import Real
from typing import Literal, Protocol, TypeAlias

from torch import Tensor

from pyro_mmlda.data.checks import check_name, positive_integer, refuse_unused
from pyro_mmlda.data.structure import TOPICS
from pyro_mmlda.svi.training import Record

LEAST_TOTAL_GAIN = 8.0
"""In nats. A few small gains happen by chance in a few dozen rows, and are no structure."""


@dataclass(frozen=True)
class Growth:
    """How `RSBMMLDA` searches for the numbers of topics and categories.

    Args:
        rule: When to accept a further topic. "evidence" does if the marginal likelihood rises, and
            "elbo" follows eq. 7 of the paper.
        gamma: The least relative gain that "elbo" accepts.
        max_topics: The most topics. Reaching it warns.
        max_categories: The most categories of an "auto" concept. Reaching it warns.
        patience: How many proposals in a row may fail before the search ends.

    >>> from pyro_mmlda import RSBMMLDA
    >>> rsb = RSBMMLDA("auto", growth=Growth(max_categories=20))
    """

    rule: Literal["evidence", "elbo"] = "evidence"
    gamma: float = 0.05
    max_topics: int = 100
    max_categories: int = 100
    patience: int = 4

    def check(self, automatic: list[str]) -> None:
        """`automatic` are the nodes that are to grow."""
        check_name("growth.rule", self.rule, ["evidence", "elbo"])
        for name in "max_topics", "max_categories", "patience":
            positive_integer(f"growth.{name}", getattr(self, name))
        if not isinstance(self.gamma, Real) or not 0 <= self.gamma < 1:
            raise ValueError(f"growth.gamma must be at least 0 and below 1, not {self.gamma!r}.")
        if self.rule != "elbo":
            refuse_unused(self, ["gamma"], "it is the threshold of rule='elbo'")
        if TOPICS not in automatic:
            refuse_unused(
                self, ["rule", "max_topics"], "a single root concept has no topics above it"
            )
        if set(automatic) <= {TOPICS}:
            refuse_unused(self, ["max_categories"], "no number of categories is 'auto'")
        if not automatic:
            refuse_unused(self, ["patience"], "this model has no number to find")


@dataclass(frozen=True, eq=False)
class Partition:
    members: Tensor
    """(rows, classes) memberships."""
    evidence: float
    """How well it accounts for the data, in nats, with its size paid for."""

    @property
    def size(self) -> int:
        return self.members.shape[1]


class Partitions(Protocol):
    """A way to divide the rows."""

    def whole(self) -> Partition:
        """All rows in one class."""

    def larger(self, current: Partition, attempt: int) -> Partition:
        """A proposal with more classes. `attempt` counts the failures since the last success."""

    def smaller(self, current: Partition) -> Iterable[Partition]:
        """Proposals that each lack a class which may be dead or a duplicate."""


Rule: TypeAlias = Callable[[Partition, Partition], tuple[bool, float]]
"""Whether to go from one partition to a larger one, and the figure that decided it."""


def evidence_rule(current: Partition, proposal: Partition) -> tuple[bool, float]:
    gain = proposal.evidence - current.evidence
    return gain > 0, gain


@dataclass
class ElboRule:
    """Eq. 7: accept if the ELBO rises by more than `gamma` times its own size."""

    elbo: Callable[[Partition], float]
    gamma: float
    _known: dict[Partition, float] = field(default_factory=dict)

    def __call__(self, current: Partition, proposal: Partition) -> tuple[bool, float]:
        before = self._known[current] if current in self._known else self.elbo(current)
        after = self.elbo(proposal)
        self._known = {current: before, proposal: after}
        increase = (after - before) / max(abs(after), math.ulp(0))
        return increase > self.gamma, increase


@dataclass
class GrowthController:
    """Starts from one class, proposes, accepts or refuses, and removes what is not needed."""

    level: str
    """A concept's name, or "topics"."""
    partitions: Partitions
    rule: Rule
    cap: int
    patience: int
    history: list[Record] = field(default_factory=list)

    def grow(self) -> Partition:
        current = whole = self.partitions.whole()
        failures, largest = 0, 1
        while failures < self.patience and current.size < self.cap:
            proposal = self.partitions.larger(current, min(failures, self.cap - current.size - 1))
            accepted, evidence = self.rule(current, proposal)
            if accepted:
                self.record("accept", proposal.size, evidence)
                current = self.prune(proposal)
            else:
                self.record("refuse", current.size, evidence)
            # A class that only replaces another is no success, so growth always ends.
            failures = 0 if current.size > largest else failures + 1
            largest = max(largest, current.size)
        if current.size > 1 and current.evidence - whole.evidence < LEAST_TOTAL_GAIN:
            self.record("remove", 1, whole.evidence - current.evidence)
            current = whole
        warn_at_cap(self.level, current.size, self.cap)
        return current

    def prune(self, current: Partition) -> Partition:
        """Remove classes for as long as the evidence does not fall."""
        while current.size > 1:
            best = max(self.partitions.smaller(current), key=lambda p: p.evidence, default=None)
            if best is None or best.evidence < current.evidence:
                break
            self.record("remove", best.size, best.evidence - current.evidence)
            current = best
        return current

    def record(self, decision: str, size: int, evidence: float) -> None:
        record_decision(self.history, self.level, decision, size, evidence)


def record_decision(
    history: list[Record], level: str, decision: str, size: int, evidence: float
) -> None:
    history.append(
        {
            "stage": "growth",
            "level": level,
            "decision": decision,
            "size": size,
            "evidence": evidence,
        }
    )


def warn_at_cap(level: str, size: int, cap: int) -> None:
    if size >= cap:
        message = f"{level!r} grew to its cap of {cap}. Raise the cap in Growth."
        warnings.warn(message, stacklevel=3)
