"""Giving each new row a category of one node, and founding categories that rows call for.

One row is weak evidence, so the evidence that the latest rows are of no known category is summed
as they come, and never falls below 0 (Page's cumulative sum). That sum is all that is kept of them.
"""

from dataclasses import dataclass, field, replace

import numpy as np

from pyro_mmlda.data.matrices import Array
from pyro_mmlda.online.moments import padded
from pyro_mmlda.online.tally import Rows, Tally, Verdict

_ALARM = 7.0
"""The nats of evidence at which a category is founded."""
_SHIFT = 1.5
"""How many deviations further than known rows those of a new category are taken to lie."""
_MOST_ODDNESS = 6.0
_SETTLED_ROWS = 4.0
"""With so many rows, a category's own spread is half known."""
_LEAST_SEPARATION, _SPLITTING_SEPARATION = 0.25, 0.7
_DRIFT = 0.25
_BLOB = 0.2
_LEAST_HALF = 0.2
_PASSES = 4
_NOWHERE = -1


@dataclass
class Sorting:
    """Some rows, and their categories so far. Those of `known` keep their numbers."""

    known: Tally
    rows: Rows
    hints: Array
    """(rows, categories) logits from elsewhere, with minus infinity where a row may not go."""
    size: int = field(init=False)
    chosen: Array = field(init=False)
    pinned: Array = field(init=False)
    """The rows that stay in the category that they founded."""
    alarm: float = 0.0
    """The evidence on which a category was last founded."""
    is_watched: bool = False

    def __post_init__(self) -> None:
        self.size, self.pinned = len(self.known), np.zeros(len(self.rows), bool)
        self.chosen = np.full(len(self.rows), _NOWHERE)
        self.n_firm = self.size
        self._reassign()
        self.suspicions = np.zeros(len(self.rows))

    def members(self) -> Array:
        """One-hot (rows, categories), with zeros for a row that has nothing observed."""
        return (self.chosen[:, None] == np.arange(self.size)).astype(float)

    def logits(self) -> Array:
        return self.verdict.logits + padded(self.hints, len(self.rows), self.size)

    def place(self, categories: Array) -> None:
        """Hold rows in these categories, which may be new. A negative one leaves its row free."""
        self.pinned = categories >= 0
        self.chosen = np.where(self.pinned, categories, self.chosen)
        self.size = self.n_firm = max(self.size, int(categories.max()) + 1)
        self._reassign()

    def grow(self, cap: int) -> bool:
        """Found the categories that the rows call for, and say whether `cap` allowed them all."""
        heard, self.is_watched = np.zeros(len(self.rows), bool), True
        while True:
            evidence = self._evidence()
            begun = self.known.suspicion * (not heard.any())
            self.suspicions = _cumulative(np.where(heard, evidence.clip(max=0), evidence), begun)
            if not (alarms := np.flatnonzero(self.suspicions > _ALARM)).size:
                break
            if self.size >= cap:
                self.suspicions = np.zeros(len(self.rows))
                return False
            calm = np.flatnonzero(self.suspicions[: alarms[0]] == 0)
            run = np.arange(calm[-1] + 1 if calm.size else 0, alarms[0] + 1)
            heard[run], self.alarm = True, float(self.suspicions[alarms[0]])
            self._found(run[evidence[run] > 0])
        if self.known.moments and self.size > self.n_firm:
            self._split(cap)
            self._merge()
        return True

    def tally(self) -> Tally:
        """With the rows. One that may be of an unknown category does not draw a known one along."""
        if not self.is_watched:
            return self.known.joined(self.rows, self.members())
        trust = 1 / (1 + np.expm1(self.suspicions) * np.exp(-_ALARM / 2))
        trust = np.where(self.chosen < len(self.known), trust, 1.0)
        excess, is_measured = self._at_chosen(self.verdict.excess), self._others() >= 1
        tally = self.known.joined(self.rows, self.members() * trust[:, None])
        tally = tally.accustomed(self.rows, excess, trust * is_measured)
        drift = self.draft.drifted(self.rows, self.members())
        drift = drift.accustomed(self._echoes(), trust * is_measured)
        return replace(tally, drift=drift, suspicion=float(self.suspicions[-1]))

    def _judge(self) -> Verdict:
        """Known categories are as they were, and new ones are made of their other rows."""
        own = self.members() * (np.arange(self.size) >= len(self.known))
        self.draft = self.known.joined(self.rows, own) if own.any() else self.known
        return self.draft.judge(self.rows, own)

    def _reassign(self) -> None:
        for _ in range(_PASSES):
            self.verdict = self._judge()
            best = np.where(self.rows.present, self.logits().argmax(1), _NOWHERE)
            before, self.chosen = self.chosen, np.where(self.pinned, self.chosen, best)
            if self.size == len(self.known) or (before == self.chosen).all():
                return
            self._drop_empty()
        self.verdict = self._judge()

    def _drop_empty(self) -> None:
        is_kept = self.members().any(0) | (np.arange(self.size) < len(self.known))
        self.chosen = np.where(self.chosen < 0, _NOWHERE, is_kept.cumsum()[self.chosen] - 1)
        self.size = int(is_kept.sum())

    def _others(self) -> Array:
        """For each row, the other rows behind its category."""
        return self.draft.sizes[self.chosen] - (self.chosen >= len(self.known))

    def _at_chosen(self, values: Array) -> Array:
        return values[np.arange(len(values)), self.chosen]

    def _evidence(self) -> Array:
        """Each row's, in nats, for a new category against its own."""
        oddness = self.draft.oddness(self.rows, self._at_chosen(self.verdict.excess))
        others = self._others()
        oddness = oddness * np.sqrt(others / (others + _SETTLED_ROWS))
        by_distance = _SHIFT * (oddness.clip(max=_MOST_ODDNESS) - _SHIFT / 2)
        offset = _DRIFT * self.draft.between / self.draft.within
        by_drift = self.draft.drift.evidence(self._echoes(), offset)
        evidence = (np.logaddexp(by_distance, by_drift) - np.log(2)) * bool(self.known.moments)
        evidence += self._at_chosen(self.verdict.link_surprise)
        return evidence * (self.rows.present & ~self.pinned)

    def _echoes(self) -> Array:
        misses, members = self.draft.misses(self.rows, self.members()), self.members()
        # Rows that are measured from one mean share its error, unless that mean is their own.
        errors = (np.arange(self.size) < len(self.known)) / self.draft.sizes.clip(min=1)
        products = misses.products - (members * errors) @ members.T
        return self.draft.drift.echoes(replace(misses, products=products))

    def _found(self, founders: Array) -> None:
        self.chosen = self.chosen.copy()
        self.chosen[founders], self.size = self.size, self.size + 1
        if len(founders) == 1:
            self.pinned[founders] = True
        self._reassign()

    def _split(self, cap: int) -> None:
        """A new category may have gathered the rows of several."""
        category = self.n_firm
        while category < self.size < cap:
            own = np.flatnonzero(self.chosen == category)
            surplus = (self.draft.spread(category) - self.known_within()) / self.draft.between
            if len(own) < 4 or not self._try_halves(category, own, surplus):
                category += 1

    def known_within(self) -> float:
        return np.average(
            [self.draft.spread(k) for k in range(len(self.known))], weights=self.known.sizes
        )

    def _try_halves(self, category: int, own: Array, surplus: float) -> bool:
        products = self.draft.misses(self.rows, self.members()).products[np.ix_(own, own)]
        np.fill_diagonal(products, 0)  # Or the longest row would be a component of its own.
        leaving, earlier = own[np.linalg.eigh(products)[1][:, -1] > 0], (self.chosen, self.size)
        self.chosen = self.chosen.copy()
        self.chosen[leaving], self.size = self.size, self.size + 1
        self._reassign()
        needed = _SPLITTING_SEPARATION if surplus < _BLOB else 0.1
        if (
            self.size > earlier[1]
            and self._nearest(self.size - 1)[1] > needed
            and self.draft.sizes[[category, -1]].min() >= _LEAST_HALF * self.known.sizes.mean()
        ):
            return True
        self.chosen, self.size = earlier
        self.verdict = self._judge()
        return False

    def _merge(self) -> None:
        """Take back the new categories that turn out to lie close to another."""
        while self.size > self.n_firm:
            nearest = {new: self._nearest(new) for new in range(self.n_firm, self.size)}
            category = min(nearest, key=lambda new: nearest[new][1])
            other, separation = nearest[category]
            if separation > _LEAST_SEPARATION:
                return
            self.pinned[self.chosen == category] = False
            self.chosen = np.where(self.chosen == category, other, self.chosen)
            self._drop_empty()
            self._reassign()

    def _nearest(self, category: int) -> tuple[int, float]:
        """Its nearest category, and their distance beside that of two typical categories."""
        if self.draft.sizes[category] < 2:
            return category, np.inf  # One row's noise cannot be told from its distance.
        others = np.flatnonzero((np.arange(self.size) != category) & (self.draft.sizes > 0))
        found = self.draft.separations(category, others)
        return int(others[found.argmin()]), float(found.min() / self.draft.between)


def _cumulative(evidence: Array, begun: float) -> Array:
    """The running sum, which starts again whenever it falls to 0."""
    sums = begun + evidence.cumsum()
    return sums - np.minimum.accumulate(sums.clip(max=0))
