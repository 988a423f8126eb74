"""Whether the latest rows all miss their categories' means in the same direction.

Rows of known classes miss them at random. So this shows a new class that lies too close to a known
one, or in too many dimensions, for any single row to look odd.
"""

from dataclasses import dataclass, replace

import numpy as np

from pyro_mmlda.data.matrices import Array

_FADING = 0.8
"""What is left of a row's part in the direction when the next one comes."""
_UNEXPLAINED = 0.2
_USUAL_NOISE, _NOISE_ROWS = 0.02, 1.0
_MOST_NATS = 3.0
_MOST_SQUARE = 9.0


@dataclass(frozen=True)
class Misses:
    """Some rows' residuals about their categories' means."""

    products: Array
    """(rows, rows): those of each pair."""
    along: Array
    """Each row's product with the drift so far."""


@dataclass(frozen=True)
class Drift:
    directions: dict[str, Array]
    """For each modality, the sum of all rows' residuals, in which each fades as others follow."""
    noise: Array
    """The sum of the known rows' squared `echoes`, and their number."""

    def echoes(self, misses: Misses) -> Array:
        """Each row's product with the weighted mean of the residuals before it."""
        places = np.arange(len(misses.along))
        weights = np.tril(_FADING ** abs(places[:, None] - places - 1), -1)
        return (1 - _FADING) * ((weights * misses.products).sum(1) + _FADING**places * misses.along)

    def evidence(self, echoes: Array, offset: float) -> Array:
        """In nats, that the echoes are about `offset` and not about 0."""
        return (offset * (echoes - offset / 2) / self._variance()).clip(-_MOST_NATS, _MOST_NATS)

    def accustomed(self, echoes: Array, weights: Array) -> "Drift":
        squares = np.minimum(echoes**2, _MOST_SQUARE * self._variance())
        return replace(self, noise=self.noise + np.array([weights @ squares, weights.sum()]))

    def moved(self, sums: dict[str, Array], n_rows: int) -> "Drift":
        """By the residuals of some rows, summed with their `fading`."""
        kept = _FADING**n_rows
        return replace(self, directions={m: kept * x + sums[m] for m, x in self.directions.items()})

    def explained(self) -> "Drift":
        """By a new category, so that it does not call for another."""
        return replace(self, directions={m: _UNEXPLAINED * x for m, x in self.directions.items()})

    def _variance(self) -> float:
        return (self.noise[0] + _NOISE_ROWS * _USUAL_NOISE**2) / (self.noise[1] + _NOISE_ROWS)


def fading(n_rows: int) -> Array:
    """What is left of each of some rows after the last."""
    return _FADING ** np.arange(n_rows)[::-1]
