"""The two halves of a leapfrog step for Dirichlet vectors, in coordinates of even curvature.

A vector is `masses / masses.sum()`, with the masses counted in tokens. A position x stands for the
mass `r**2 / 4`, where `x = r - 1 / r`. Large masses are thus on the scale on which a count has unit
variance, while those far below one token lie in a long tail, in which they hardly move.

Every array is (vectors, size).
"""

import numpy as np

from pyro_mmlda.data.matrices import Array
from pyro_mmlda.kernels.compiling import kernel


def positions_of(masses: Array) -> Array:
    roots = 2 * np.sqrt(masses)
    return roots - 1 / roots


@kernel
def drift(positions: Array, momenta: Array, step: float, masses: Array, shares: Array) -> None:
    """Move the positions, and fill in their masses and the normalised masses."""
    for vector in range(len(positions)):
        total = 0.0
        for k in range(positions.shape[1]):
            x = positions[vector, k] = positions[vector, k] + step * momenta[vector, k]
            outer = (abs(x) + np.sqrt(x * x + 4)) / 2
            masses[vector, k] = (outer * outer if x > 0 else 1 / (outer * outer)) / 4
            total += masses[vector, k]
        for k in range(positions.shape[1]):
            shares[vector, k] = masses[vector, k] / total


@kernel
def kick(
    positions: Array,
    momenta: Array,
    step: float,
    masses: Array,
    shares: Array,
    expected: Array,
    concentration: float,
    scales: Array,
) -> None:
    """Push the momenta along the slope of `log_prior` plus the log-likelihood.

    The latter follows from the `expected` number of tokens that each entry explains.
    """
    for vector in range(len(positions)):
        spare = scales[vector]
        for k in range(positions.shape[1]):
            spare -= expected[vector, k]
        for k in range(positions.shape[1]):
            x = positions[vector, k]
            pull = expected[vector, k] + concentration - masses[vector, k]
            squeeze = 1 / np.sqrt(x * x + 4)
            slope = (2 * (pull + spare * shares[vector, k]) - x * squeeze) * squeeze
            momenta[vector, k] += step * slope


def log_prior(positions: Array, masses: Array, concentration: float, scales: Array) -> Array:
    """Each vector's, up to a constant, if its total is `Gamma(scale + size * concentration)`."""
    totals = masses.sum(1)
    entries = concentration * np.log(masses) - np.log(positions**2 + 4) / 2
    return entries.sum(1) + scales * np.log(totals) - totals
