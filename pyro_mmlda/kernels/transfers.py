"""Metropolis moves of single entries of phi, with the assignments summed out."""

import numpy as np

from pyro_mmlda.data.matrices import Array
from pyro_mmlda.kernels.compiling import kernel

_REACH = 4
"""An entry of more widths than this is left to the sweeps."""
_SPIKE_SHARE = 0.4
_SMALLEST = 1e-300


@kernel
def transfer(
    offsets: Array,
    rows: Array,
    counts: Array,
    odds: Array,
    shares: Array,
    phi: Array,
    partner: int,
    widths: Array,
    concentration: float,
    rng: np.random.Generator,
) -> None:
    """Trade between each entry of one category's `phi` that has a width, and the `partner`.

    The counts are compressed columns, `odds` are their probabilities, and `shares` are the rows'
    proportions of the category. Both `phi` and `odds` change in place.
    """
    gains, losses = np.empty(len(shares)), np.empty(len(shares))
    theirs = slice(offsets[partner], offsets[partner + 1])
    for feature, width in enumerate(widths):
        if feature == partner or phi[feature] >= _REACH * width:
            continue
        old = phi[feature] / width
        if rng.random() < _SPIKE_SHARE:
            new = rng.random() ** (1 / concentration)
        else:
            new = abs(old + rng.standard_normal())
        change, own = (new - old) * width, slice(offsets[feature], offsets[feature + 1])
        if new >= _REACH or new * width < _SMALLEST**0.5 or change >= phi[partner]:
            continue
        log_ratio = (
            np.log(_proposal(new, old, concentration) / _proposal(old, new, concentration))
            + (concentration - 1) * np.log(new / old * (1 - change / phi[partner]))
            + _log_gain(rows[own], counts[own], odds[own], shares, change, gains)
            + _log_gain(rows[theirs], counts[theirs], odds[theirs], shares, -change, losses)
        )
        if -log_ratio < rng.standard_exponential():
            phi[feature], phi[partner] = new * width, phi[partner] - change
            _multiply(odds[own], gains)
            _multiply(odds[theirs], losses)


@kernel
def _proposal(start: float, end: float, concentration: float) -> float:
    """The density of a draw from the prior's spike, or else of a step that is reflected at 0."""
    spike = concentration * end ** (concentration - 1) if end < 1 else 0.0
    walk = np.exp(-((end - start) ** 2) / 2) + np.exp(-((end + start) ** 2) / 2)
    return _SPIKE_SHARE * spike + (1 - _SPIKE_SHARE) * walk / np.sqrt(2 * np.pi)


@kernel
def _log_gain(
    rows: Array, counts: Array, odds: Array, shares: Array, change: float, ratios: Array
) -> float:
    """That of one feature's tokens, whose `ratios` of new to old odds it fills in."""
    bits = 0
    for entry in range(len(rows)):
        ratios[entry] = max(0.0, 1 + change * shares[np.uint32(rows[entry])] / odds[entry])
        bits |= counts[entry]
    # A product for each bit of the counts is far quicker than a logarithm for each count.
    total, bit = 0.0, 1
    while bit <= bits:
        product = 1.0
        for entry in range(len(rows)):
            ratio = ratios[entry]
            product *= ratio if counts[entry] & bit else 1.0
        if not _SMALLEST < product < 1 / _SMALLEST:
            return -1 / _SMALLEST  # The move back is refused too, which keeps the balance.
        total += bit * np.log(product)
        bit *= 2
    return total


@kernel
def _multiply(values: Array, factors: Array) -> None:
    for entry in range(len(values)):
        values[entry] *= factors[entry]
