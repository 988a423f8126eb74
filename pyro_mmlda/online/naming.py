"""Which category each labelled row goes to."""

import numpy as np

from pyro_mmlda.data.label_codes import UNLABELLED, LabelCodes
from pyro_mmlda.data.label_counts import LabelCounts
from pyro_mmlda.data.matrices import Array


def place_labelled(
    concept: str, record: LabelCounts, labels: LabelCodes, logits: Array, homes: Array, room: int
) -> Array:
    """For each row the likeliest category of its label, or `UNLABELLED`.

    A label that has no category takes the one that suits its rows best among those without a label.
    If that is not the home of most of its rows, it takes a new one while there is `room`.
    """
    size = logits.shape[1]
    record = record.grown(size, labels.values)
    chosen, is_free = np.full(len(logits), UNLABELLED), record.counts.sum(1) == 0
    for code in np.unique(labels.codes[labels.labelled]):
        rows, own = labels.codes == code, record.owners() == code
        own = own if own.any() else record.counts[:, code] > 0
        best = np.where(is_free, logits[rows].sum(0), -np.inf).argmax()
        is_at_home = is_free[best] and (homes[rows] == best).mean() >= 0.5
        if own.any():
            chosen[rows] = np.where(own, logits[rows], -np.inf).argmax(1)
        elif size < room and not is_at_home:
            chosen[rows], size = size, size + 1
        elif is_free.any():
            chosen[rows], is_free[best] = best, False
        else:
            raise ValueError(
                f"The label {labels.values[code]!r} is new, but all {size} categories of concept "
                f"{concept!r} have labels. Fit again with more categories, or let RSBMMLDA add "
                "them under 'auto', up to Growth(max_categories)."
            )
    return chosen
