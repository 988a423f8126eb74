"""Giving each new row a category of one node, and founding the categories that rows call for.

One row is weak evidence, so the evidence that the latest rows are of no known category is summed
as they come, and never falls below 0 (Page's cumulative sum). No row is kept for later.
"""

from dataclasses import replace

import numpy as np

from pyro_mmlda.data.matrices import Array
from pyro_mmlda.online.apartness import nearest_rival
from pyro_mmlda.online.moments import TINY, padded
from pyro_mmlda.online.tally import Rows, Tally

_ALARM = 1.0
"""The nats of evidence that found a category, beyond the logarithm of the rows so far."""
_DISTRUST = 1.0
"""The nats of evidence at which a row counts for half in a known category."""
_SHIFT = 1.5
"""How many deviations further than known rows those of a new category are taken to lie."""
_DRIFT = 0.25
"""How far a new category is taken to lie from a known one, beside two typical ones."""
_SETTLED_ROWS = 2.0
"""With so many rows, a category's own spread is half known."""
_MATURE_SHARE = 0.3
"""Of the rows of a typical row's category."""
_USUAL_ODDNESS = 3.0
_PASSES = 4
_NOWHERE = -1


class Sorting:
    """Some rows, and their categories so far. Those of `known` keep their numbers."""

    def __init__(self, known: Tally, rows: Rows, hints: Array) -> None:
        """`hints` are (rows, categories) logits from elsewhere."""
        self.known, self.rows, self.hints = known, rows, hints
        self.size = self.n_firm = len(known)
        """The categories so far, and how many of them can no longer be split or taken back."""
        self.chosen = np.full(len(rows), _NOWHERE)
        self.pinned = np.zeros(len(rows), bool)
        """The rows that stay where they are: those with labels, and lone founders."""
        self.suspicions: Array | None = None
        """If the node may grow, the sum of the evidence after each row."""
        self.alarm = 0.0
        """That sum when a category was last founded."""
        self._reassign()

    def members(self) -> Array:
        """One-hot (rows, categories), with zeros for a row that has nothing observed."""
        return (self.chosen[:, None] == np.arange(self.size)).astype(float)

    def logits(self) -> Array:
        return self.verdict.logits + padded(self.hints, len(self.rows), self.size)

    def homes(self) -> Array:
        """Each row's category if it is a usual row there, and otherwise a negative number."""
        if not self.known.moments:
            return self.chosen
        oddness = self.draft.oddness(self.rows, self._at_chosen(self.verdict.excess))
        return np.where(oddness < _USUAL_ODDNESS, self.chosen, _NOWHERE)

    def place(self, categories: Array) -> None:
        """Hold rows in these categories, which may be new. A negative one leaves its row free."""
        self.pinned = categories >= 0
        self.chosen = np.where(self.pinned, categories, self.chosen)
        self.size = self.n_firm = max(self.size, int(categories.max()) + 1)
        self._reassign()

    def grow(self, cap: int) -> bool:
        """Found the categories that the rows call for, and say whether `cap` allowed them all."""
        heard = np.zeros(len(self.rows), bool)
        # As in a Chinese restaurant process, the odds of a new category fall as rows add up.
        needed = _ALARM + np.log(self.known.sizes.sum() + len(self.rows))
        while True:
            evidence, begun = self._evidence(), self.known.suspicion * (not heard.any())
            sums = _cumulative(np.where(heard, evidence.clip(max=0), evidence), begun)
            if sums.max() <= needed or self.size >= cap:
                break
            last = int((sums > needed).argmax())
            run = np.arange(np.flatnonzero(sums[:last] == 0).max(initial=-1) + 1, last + 1)
            heard[run], self.alarm = True, float(sums[last])
            self._found(run[evidence[run] > 0])
        if self.known.moments:
            self._split(cap)
            self._merge()
        has_room = bool(sums.max() <= needed)
        self.suspicions = sums * has_room
        return has_room

    def tally(self) -> Tally:
        """With the rows. One that may be of an unknown category hardly moves a known one."""
        members = self.members()
        if self.suspicions is None:
            return self.known.joined(self.rows, members)
        distrust = 1 - 1 / (1 + np.expm1(self.suspicions) * np.exp(-_DISTRUST))
        trust = 1 - distrust * self._maturity()
        trust[self.pinned | (self.chosen >= len(self.known))] = 1
        weights = trust * (self._others() >= 1) * ~self.pinned
        tally = self.known.joined(self.rows, members * trust[:, None])
        tally = tally.accustomed(self.rows, self._at_chosen(self.verdict.excess), weights)
        drift = self.draft.drifted(self.rows, members).accustomed(self.echoes, weights)
        drift = drift.explained() if self.size > len(self.known) else drift
        return replace(tally, drift=drift, suspicion=float(self.suspicions[-1]))

    def _judge(self) -> None:
        """Known categories are as they were, and new ones are made of their other rows."""
        own = self.members() * (np.arange(self.size) >= len(self.known))
        self.draft = self.known.joined(self.rows, own) if own.any() else self.known
        self.verdict = self.draft.judge(self.rows, own)

    def _reassign(self) -> None:
        for _ in range(_PASSES):
            self._judge()
            best = np.where(self.rows.present, self.logits().argmax(1), _NOWHERE)
            before, self.chosen = self.chosen, np.where(self.pinned, self.chosen, best)
            if self.size == len(self.known) or (before == self.chosen).all():
                return
            self._drop_empty()
        self._judge()

    def _drop_empty(self) -> None:
        is_kept = self.members().any(0) | (np.arange(self.size) < len(self.known))
        self.chosen = np.where(self.chosen < 0, _NOWHERE, is_kept.cumsum()[self.chosen] - 1)
        self.size = int(is_kept.sum())

    def _others(self) -> Array:
        """For each row, the other rows behind its category."""
        others = self.draft.sizes[self.chosen] - (self.chosen >= len(self.known))
        return others.clip(min=0) * self.rows.present

    def _maturity(self) -> Array:
        """Each row's category's, up to 1. One far smaller than the rest has yet to settle."""
        sizes = self.known.sizes
        return (self._others() * sizes.sum() / (_MATURE_SHARE * sizes @ sizes + TINY)).clip(max=1)

    def _at_chosen(self, values: Array) -> Array:
        return values[np.arange(len(values)), self.chosen]

    def _evidence(self) -> Array:
        """Each row's, in nats, for a new category against its own."""
        evidence = self._at_chosen(self.verdict.link_surprise)
        self.echoes = np.zeros(len(self.rows))
        if self.known.moments:
            others, draft = self._others(), self.draft
            oddness = draft.oddness(self.rows, self._at_chosen(self.verdict.excess))
            oddness *= np.sqrt(others / (others + _SETTLED_ROWS))
            self.echoes = self._echoes()
            by_drift = draft.drift.evidence(self.echoes, _DRIFT * draft.between / draft.within)
            # A new category shows in one way or the other, at even odds.
            evidence += np.logaddexp(_SHIFT * (oddness - _SHIFT / 2), by_drift) - np.log(2)
            evidence = np.minimum(evidence, evidence * self._maturity())
        return evidence * (self.rows.present & ~self.pinned)

    def _echoes(self) -> Array:
        members = self.members()
        misses = self.draft.misses(self.rows, members)
        # Rows that are measured from one mean share its error, unless that mean is their own.
        errors = (np.arange(self.size) < len(self.known)) / self.draft.sizes.clip(min=1)
        products = misses.products - (members * errors) @ members.T
        return self.draft.drift.echoes(replace(misses, products=products))

    def _found(self, founders: Array) -> None:
        self.chosen = self.chosen.copy()
        self.chosen[founders], self.size = self.size, self.size + 1
        self.pinned[founders] |= len(founders) == 1
        self._reassign()

    def _split(self, cap: int) -> None:
        """A new category may have gathered the rows of several."""
        category = self.n_firm
        while category < self.size < cap:
            category += not self._try_halves(category)

    def _try_halves(self, category: int) -> bool:
        own, earlier = np.flatnonzero(self.chosen == category), (self.chosen, self.size)
        products = self.draft.misses(self.rows, self.members()).products[np.ix_(own, own)]
        np.fill_diagonal(products, 0)  # Or the longest row would be a component of its own.
        leaving = own[np.linalg.eigh(products)[1][:, -1] > 0]
        if not 1 < len(leaving) < len(own) - 1:
            return False
        self._found(leaving)
        is_halved = self.size > earlier[1] and self.draft.sizes[[category, -1]].min() > 1
        if is_halved and self._rival(self.size - 1)[0] > 1:
            return True
        self.chosen, self.size = earlier
        self._judge()
        return False

    def _merge(self) -> None:
        """Take back the new categories that turn out to lie too close to another."""
        while self.size > self.n_firm:
            (margin, other), category = min(
                (self._rival(n), n) for n in range(self.n_firm, self.size)
            )
            if margin > 1:
                return
            self.pinned[self.chosen == category] = False
            self.chosen = np.where(self.chosen == category, other, self.chosen)
            self._drop_empty()
            self._reassign()

    def _rival(self, category: int) -> tuple[float, int]:
        return nearest_rival(self.draft, category, self.chosen, len(self.known))


def _cumulative(evidence: Array, begun: float) -> Array:
    """The running sum, which starts again whenever it falls to 0."""
    sums = begun + evidence.cumsum()
    return sums - np.minimum.accumulate(sums.clip(max=0))
