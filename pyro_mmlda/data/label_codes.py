"""A user's `labels` argument, as integer codes for each concept."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pandas as pd

from pyro_mmlda.data.checks import check_name
from pyro_mmlda.data.labels import index_of, one_per_row, shared_index
from pyro_mmlda.data.matrices import Array
from pyro_mmlda.data.multimodal import MultimodalData
from pyro_mmlda.data.structure import Structure

Label: TypeAlias = str | int | float

UNLABELLED = -1
_MARKS_OF_NONE = -1, "-1"
"""Besides None and NaN. In an array of strings, NumPy turns -1 into text."""


class LabelCodes(NamedTuple):
    """One concept's labels."""

    values: list[Label]
    codes: Array
    """For each row, the position of its label among the values, or `UNLABELLED`."""

    @property
    def labelled(self) -> Array:
        return self.codes != UNLABELLED

    def of(self, rows: Array) -> "LabelCodes":
        return LabelCodes(self.values, self.codes[rows])


def encode_labels(
    labels: Any,
    data: MultimodalData,
    concepts: Collection[str],
    known: Mapping[str, Sequence[Label]] | None = None,
) -> dict[str, LabelCodes]:
    """The codes of each concept for which `labels` names the label of at least one row.

    A concept's `known` values keep their codes, and new ones follow them in sorted order.

    >>> rows = MultimodalData(np.ones((4, 2)))
    >>> encode_labels(["cup", None, "ball", -1], rows, ["object"], {"object": ["cup"]})
    {'object': LabelCodes(values=['cup', 'ball'], codes=array([ 0, -1,  1, -1]))}
    """
    encoded = {
        concept: _encode(f"labels[{concept!r}]", given, data, (known or {}).get(concept, ()))
        for concept, given in _by_concept(labels, concepts).items()
    }
    return {c: encoded[c] for c in concepts if c in encoded and encoded[c].labelled.any()}


def usable_labels(
    labels: Mapping[str, LabelCodes],
    data: MultimodalData,
    structure: Structure,
    known: Mapping[str, Sequence[Label]] | None = None,
) -> dict[str, LabelCodes]:
    """The labels from which a fit can start: those of rows in which their concept is observed."""
    usable = {}
    for concept, (values, codes) in labels.items():
        _check_concept(concept, len(values), structure)
        below = [c for c in structure.members if concept in structure.lineage(c)]
        names = [m for c in below for m in structure.members[c] if m in data.observed]
        seen = np.any([np.zeros(len(data), bool), *(data.observed[m] for m in names)], axis=0)
        usable[concept] = LabelCodes(values, np.where(seen, codes, UNLABELLED))
        new = np.arange(len((known or {}).get(concept, ())), len(values))
        if len(unseen := np.setdiff1d(new, codes[seen])):
            raise ValueError(
                f"No row with the label {values[unseen[0]]!r} has any modality of concept "
                f"{concept!r}. Label a row that has one, or leave that label out."
            )
    return usable


def _check_concept(concept: str, n_labels: int, structure: Structure) -> None:
    if structure.kinds.get(concept) == "parts":
        raise ValueError(
            f"Concept {concept!r} states kind='parts', but a label puts a whole row in one class. "
            "Leave out its kind or its labels."
        )
    if concept not in structure.automatic and (size := structure.n_categories[concept]) < n_labels:
        raise ValueError(
            f"Concept {concept!r} has {n_labels} labels but only {size} categories, and each label "
            "needs one. Give it more, and mark unlabelled rows with -1, None or NaN."
        )


def _by_concept(labels: Any, concepts: Collection[str]) -> Mapping[str, Any]:
    if labels is None:
        return {}
    if isinstance(labels, Mapping | pd.DataFrame):
        for concept in labels:
            check_name("concept in labels", concept, concepts)
        return dict(labels.items())
    if len(concepts) > 1:
        raise ValueError(
            f"These labels could be of any of the concepts {list(concepts)}. "
            "Name theirs, as in labels={concept: values}."
        )
    return dict.fromkeys(concepts, labels)


def _encode(name: str, given: Any, data: MultimodalData, known: Sequence[Label]) -> LabelCodes:
    # As objects, or NumPy would turn the numbers and the NaN in a list of strings into text.
    column = np.asarray(given.cpu() if hasattr(given, "cpu") else given, dtype=object)
    one_per_row(name, column, "X", len(data), None)
    shared_index({"X": data.index, name: index_of(given)})
    try:
        places, distinct = pd.factorize(column)
    except TypeError:
        raise ValueError(f"{name} needs one string or number for each row.") from None
    found = [_plain(name, value) for value in distinct]
    new = set(found).difference(known, _MARKS_OF_NONE)
    values = [*known, *sorted(new, key=lambda value: (isinstance(value, str), value))]
    code_of = {value: code for code, value in enumerate(values)}
    # A missing value has the place -1, and so takes the last entry.
    codes = np.array([*(code_of.get(value, UNLABELLED) for value in found), UNLABELLED])
    return LabelCodes(values, codes[places])


def _plain(name: str, value: Any) -> Label:
    """As a saved model can hold it."""
    plain = value.item() if isinstance(value, np.generic) else value
    if isinstance(plain, str | int) or (isinstance(plain, float) and math.isfinite(plain)):
        return plain
    raise ValueError(
        f"{name} holds {value!r}, but a label is a string or a finite number. "
        "Mark a row that has none with -1, None or NaN."
    )
