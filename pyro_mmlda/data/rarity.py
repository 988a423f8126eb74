"""How much a rare feature of counts should weigh in comparing rows."""

import numpy as np

from pyro_mmlda.data.matrices import Array

SPARSE, _DENSE = 0.1, 0.3
"""Shares of non-zeros, between which rare features lose their stress."""


def rarity_stress(n_rows_with: Array, n_rows: float) -> Array:
    """Inverse document frequencies if sparse. In a dense histogram the rare are noise."""
    density = float(n_rows_with.mean()) / (n_rows or 1)
    power = min(1, max(0, (_DENSE - density) / (_DENSE - SPARSE)))
    return (np.log((1 + n_rows) / (1 + n_rows_with)).clip(min=0) + 0.1) ** power
