"""Which concept a word is about."""

from typing import Any, Protocol

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.special import rel_entr

from pyro_mmlda.data.checks import check_name
from pyro_mmlda.data.matrices import Array
from pyro_mmlda.data.multimodal import MultimodalData, as_multimodal
from pyro_mmlda.data.schema import Schema
from pyro_mmlda.data.structure import Structure


class Categorising(Protocol):
    schema_: Schema
    structure_: Structure

    def predict(self, X: Any, concept: str | None = None) -> Array: ...


def ground_words(fit: Categorising, X: Any, words: str) -> pd.DataFrame:
    """Measure which of a fitted topic model's concepts each word of the modality `words` is about.

    The result has a line for each word and a column for each concept. It holds the mutual
    information, in nats, between the word's being said in a row of `X` and that row's category.

    The categories come from the other modalities, so that no word explains itself. What chance
    alone would give is subtracted, or a concept would win by having more categories.

    >>> ground_words(fit, X, "speech").idxmax(axis=1)  # doctest: +SKIP
    """
    data = fit.schema_.check(as_multimodal(X))
    check_name("modality", words, data.matrices)
    data.select([words]).refuse_holes()
    data = data[data.observed[words]]
    others = MultimodalData(data, observed={words: np.zeros(len(data), dtype=bool)})
    if not others.has_any().any():
        raise ValueError(
            f"No row of X has both {words!r} and another modality, from which to infer its "
            "categories. Give the other modalities too."
        )
    said = sparse.csr_array(data.matrices[words] > 0).astype(float)
    information = {}
    for concept, size in fit.structure_.n_categories.items():
        members = np.eye(size)[fit.predict(others, concept)] / len(data)
        shares, with_word = members.sum(0), said.T @ members
        joint = np.stack([with_word, np.maximum(shares - with_word, 0)])
        observed = rel_entr(joint, joint.sum(2, keepdims=True) * shares).sum((0, 2))
        information[concept] = observed - (np.count_nonzero(shares) - 1) / (2 * len(data))
    labels = fit.schema_.columns.get(words, data.columns.get(words))
    return pd.DataFrame(information, index=labels).clip(lower=0)
