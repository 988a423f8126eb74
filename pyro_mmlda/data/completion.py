"""Splitting rows in two, for document completion."""

import numpy as np
from scipy import sparse

from pyro_mmlda.data.multimodal import MultimodalData
from pyro_mmlda.data.schema import Schema


def split_tokens(data: MultimodalData, schema: Schema) -> tuple[MultimodalData, MultimodalData]:
    """Send each token, and each fraction of one, to the given or the held-out half by a coin.

    Modalities that are not tokens are given whole.
    """
    rng = np.random.default_rng(0)
    given = data.select(data.matrices)
    held_out = data.select(name for name in data.matrices if schema.kinds[name] == "tokens")
    for name, matrix in held_out.matrices.items():
        counts = sparse.csr_array(matrix.reshape(len(data), schema.width(name)).astype(float))
        whole, fraction = np.divmod(counts.data, 1)
        first = counts.copy()
        first.data = rng.binomial(whole.astype(np.int64), 0.5) + fraction * rng.integers(
            2, size=counts.nnz
        )
        given.matrices[name], held_out.matrices[name] = first, counts - first
        given.observed[name] = first.sum(axis=1) > 0
    return given, held_out
