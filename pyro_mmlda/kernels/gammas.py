"""Over-relaxed draws of gamma variables."""

import numpy as np

from pyro_mmlda.data.matrices import Array
from pyro_mmlda.kernels.compiling import kernel

_CORRELATION = -0.9


@kernel
def overrelax(values: Array, shapes: Array, rng: np.random.Generator) -> None:
    """Move each of the flat `values` to the far side of its `Gamma(shape)`, in place.

    A gamma's cube root is nearly normal. That is reflected with a little noise, and a Metropolis
    test makes the move exact. A shape below 1 has no far side, and gets a fresh draw.
    """
    for cell, shape in enumerate(shapes):
        if shape < 1:
            values[cell] = rng.standard_gamma(shape)
            continue
        peak = shape - 1 / 3
        precision, old = 9 * peak, np.cbrt(values[cell] / peak)
        noise = np.sqrt((1 - _CORRELATION**2) / precision) * rng.standard_normal()
        new = 1 + _CORRELATION * (old - 1) + noise
        if new <= 0:
            continue
        by_gamma = peak * (3 * np.log(new / old) - new**3 + old**3)
        by_normal = precision * ((old - 1) ** 2 - (new - 1) ** 2) / 2
        if by_normal - by_gamma < rng.standard_exponential():
            values[cell] = peak * new**3
