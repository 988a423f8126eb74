"""How far some known rows lay from their nearest categories, to rank new rows against."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.random import Generator

from pyro_mmlda.data.matrices import Array

N_REFERENCES = 500
_N_CANDIDATES = 6
_LEAST_COMPARED = 30
_TAIL_SHARE = 0.1


@dataclass(frozen=True)
class References:
    """A uniform sample of the rows so far, each as its distances to a few categories.

    They are kept by modality, so that a row with only some is ranked as if all rows had only those.
    """

    ratios: Array
    """(references, candidate categories, modalities), with 0 where the modality was missing."""
    n_offered: int = 0

    @classmethod
    def empty(cls) -> Self:
        return cls(np.zeros((N_REFERENCES, _N_CANDIDATES, 0), np.float32))

    def widened(self, n_modalities: int) -> Self:
        if not (n_new := n_modalities - self.ratios.shape[2]):
            return self
        return replace(self, ratios=np.pad(self.ratios, [(0, 0), (0, 0), (0, n_new)]))

    def joined(self, ratios: Array, rng: Generator) -> Self:
        """With further (rows, categories, modalities), each of which may replace an earlier one."""
        # The best category of all modalities comes first, and then each one's own best.
        places = ratios.sum(2).argsort(1).argsort(1).astype(float)
        rows, modalities = np.nonzero(ratios.any(1))
        bests = ratios.argmin(1)[rows, modalities]
        places[rows, bests] = places[rows, bests].clip(max=0.5)
        chosen = places.argsort(1)[:, np.arange(_N_CANDIDATES) % ratios.shape[1]]
        numbers = self.n_offered + np.arange(len(ratios))
        slots = np.where(numbers < N_REFERENCES, numbers, rng.integers(numbers + 1))
        kept, stays = self.ratios.copy(), slots < N_REFERENCES
        kept[slots[stays]] = np.take_along_axis(ratios, chosen[..., None], 1)[stays]
        return replace(self, ratios=kept, n_offered=self.n_offered + len(ratios))

    def shares_below(self, excesses: Array, seen: Array) -> Array:
        """For rows that have the modalities `seen`, the share of known rows with less excess."""
        ratios = self.ratios[:, :, seen]
        n_seen = (ratios[:, 0] > 0).sum(1)
        enough = max(1, np.sort(n_seen)[-_LEAST_COMPARED])
        known = np.sort(excess(ratios[n_seen >= enough].sum(2), n_seen[n_seen >= enough]))
        if len(known) < 2:
            return np.zeros(len(excesses))
        n = len(known) + 1
        # Beyond the last, a tail that is slow to reach 1 keeps far rows in order.
        tail = known[-max(2, round(_TAIL_SHARE * n)) :]
        beyond = (excesses - known[-1]).clip(0) / max(1e-3, (tail - tail[0]).mean())
        inside = np.interp(excesses, known, np.arange(1, n) / n)
        found = np.where(beyond > 0, 1 - 1 / (n * (1 + np.log1p(beyond)) ** 3), inside)
        return np.where(excesses < known[0], np.exp((excesses - known[0]).clip(max=0)) / n, found)


def excess(sums: Array, n_seen: Array) -> Array:
    """How much further than usual rows are from their nearest categories, from summed ratios."""
    return (sums.min(1) - n_seen) / np.sqrt(n_seen)
