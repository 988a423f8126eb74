"""How much a rare feature of counts should weigh in comparing rows."""

import numpy as np

from pyro_mmlda.data.matrices import Array

SPARSE, _DENSE = 0.1, 0.3
"""Shares of non-zeros, between which rare features lose their stress."""


def stress_power(density: float) -> float:
    """That to which a feature's rarity is raised, in counts with this share of non-zeros."""
    return min(1, max(0, (_DENSE - density) / (_DENSE - SPARSE)))


def rarity_stress(n_rows_with: Array, n_rows: int) -> Array:
    """Inverse document frequencies if sparse. In a dense histogram the rare are noise."""
    power = stress_power(float(n_rows_with.mean()) / max(1, n_rows))
    return (np.log((1 + n_rows) / (1 + n_rows_with)) + 0.1) ** power
