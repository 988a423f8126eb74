"""Which category each labelled row goes to."""

import numpy as np

from pyro_mmlda.data.label_codes import UNLABELLED, LabelCodes
from pyro_mmlda.data.label_counts import LabelCounts
from pyro_mmlda.data.matrices import Array


def place_labelled(
    concept: str, record: LabelCounts, labels: LabelCodes, logits: Array, room: int
) -> Array:
    """For each row the likeliest category of its label, or `UNLABELLED`.

    A label that has no category takes a new one while there is `room` for so many, and otherwise
    the one that suits its rows best among those without a label.
    """
    size = logits.shape[1]
    record = record.grown(size, labels.values)
    chosen, is_free = np.full(len(logits), UNLABELLED), record.counts.sum(1) == 0
    for code in np.unique(labels.codes[labels.labelled]):
        rows, own = labels.codes == code, record.owners() == code
        own = own if own.any() else record.counts[:, code] > 0
        if own.any():
            chosen[rows] = np.where(own, logits[rows], -np.inf).argmax(1)
        elif size < room:
            chosen[rows], size = size, size + 1
        elif is_free.any():
            chosen[rows] = best = np.where(is_free, logits[rows].sum(0), -np.inf).argmax()
            is_free[best] = False
        else:
            raise ValueError(
                f"The label {labels.values[code]!r} is new, but all {size} categories of concept "
                f"{concept!r} have labels. Fit again with more categories, or let RSBMMLDA add "
                "them under 'auto', up to Growth(max_categories)."
            )
    return chosen
