"""Fresh and over-relaxed draws of Dirichlet variables."""

import numpy as np

from pyro_mmlda.data.matrices import Array
from pyro_mmlda.kernels.compiling import kernel

FLOOR = 1e-150
"""Added to each gamma, so that no product of two proportions underflows."""
_CORRELATION = -0.9
_SMALL_SHAPE = 0.9


@kernel
def draw_gammas(shapes: Array, rng: np.random.Generator) -> Array:
    """Plus `FLOOR`. Most shapes are one small prior, for which this is twice as quick as NumPy."""
    flat, drawn, small = shapes.ravel(), np.empty(shapes.size), _SMALL_SHAPE
    for shape in flat:
        small = min(small, shape)
    border = np.log1p(small / np.e)
    for place in range(len(flat)):
        if flat[place] != small:
            drawn[place] = rng.standard_gamma(flat[place]) + FLOOR
            continue
        # By rejection under x^(shape - 1) up to 1 and exp(-x) beyond (Ahrens and Dieter, 1974).
        while True:
            first, second = rng.standard_exponential(), rng.standard_exponential()
            if first >= border:
                gamma = cost = np.exp((border - first) / small)
            else:
                gamma = 1 + rng.standard_exponential()
                cost = (1 - small) * np.log(gamma)
            if second >= cost:
                drawn[place] = gamma + FLOOR
                break
    return drawn.reshape(shapes.shape)


@kernel
def overrelax(shares: Array, concentration: Array, rng: np.random.Generator) -> Array:
    """For each row of `shares`, a draw on the far side of its `Dirichlet(concentration)`."""
    drawn = np.empty_like(shares)
    for vector in range(len(shares)):
        old_total, new_total = rng.standard_gamma(concentration[vector].sum()), 0.0
        for k in range(shares.shape[1]):
            shape = concentration[vector, k]
            if shape < 1:  # It has no far side.
                gamma = rng.standard_gamma(shape)
            else:
                noises = rng.standard_normal(), rng.standard_exponential()
                gamma = _reflect(shares[vector, k] * old_total, shape, *noises)
            drawn[vector, k] = gamma + FLOOR
            new_total += gamma + FLOOR
        for k in range(shares.shape[1]):
            drawn[vector, k] /= new_total
    return drawn


@kernel
def _reflect(gamma: float, shape: float, normal: float, exponential: float) -> float:
    """A gamma's cube root is nearly normal. That is reflected, and a Metropolis test decides."""
    peak = shape - 1 / 3
    precision, old = 9 * peak, np.cbrt(gamma / peak)
    new = 1 + _CORRELATION * (old - 1) + np.sqrt((1 - _CORRELATION**2) / precision) * normal
    if new <= 0:
        return gamma
    by_gamma = peak * (3 * np.log(new / old) - new**3 + old**3)
    by_normal = precision * ((old - 1) ** 2 - (new - 1) ** 2) / 2
    return peak * new**3 if by_normal - by_gamma < exponential else gamma
