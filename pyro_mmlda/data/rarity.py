"""How much a rare feature of counts should weigh in comparing rows."""

import numpy as np

from pyro_mmlda.data.matrices import Array

SPARSE, _DENSE = 0.1, 0.3
"""Shares of non-zeros, between which rare features lose their stress."""


def rarity_stress(n_rows_with: Array, n_rows: int) -> Array:
    """Inverse document frequencies if sparse. In a dense histogram the rare are noise."""
    density = n_rows_with.mean() / max(1, n_rows)
    power = np.clip((_DENSE - density) / (_DENSE - SPARSE), 0, 1)
    return (np.log((1 + n_rows) / (1 + n_rows_with)) + 0.1) ** power
