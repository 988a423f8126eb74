"""Which label each of a concept's categories stands for."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from pyro_mmlda.data.checks import check_name
from pyro_mmlda.data.label_codes import UNLABELLED, Label, LabelCodes
from pyro_mmlda.data.matrices import Array


@dataclass(frozen=True)
class LabelCounts:
    """All that a fit keeps of a concept's labels.

    >>> taught = LabelCodes(["cup", "ball"], np.array([0, 0, 1, -1]))
    >>> counts = LabelCounts.empty().grown(4).added(np.array([0, 2, 1, 3]), taught)
    >>> counts.names()
    ['cup', 'ball', 'cup', None]
    >>> counts.predict(np.array([[0.15, 0.2, 0.15, 0.5]])).tolist()
    ['cup']
    """

    values: list[Label]
    counts: Array
    """(categories, labels): the labelled rows that each category was given.

    A category that `fit` made for a label has one more of it.
    """

    @classmethod
    def empty(cls) -> "LabelCounts":
        return cls([], np.zeros((0, 0), dtype=int))

    @classmethod
    def made_for(cls, owners: Sequence[Label | None], values: list[Label]) -> "LabelCounts":
        """Of categories that each stand for one of the values, or for none."""
        return cls(values, np.array([[owner == x for x in values] for owner in owners], dtype=int))

    def grown(self, n_categories: int = 0, values: Sequence[Label] = ()) -> "LabelCounts":
        """With at least so many categories, and with any of these values that are new."""
        known = set(self.values)
        new = [value for value in values if value not in known]
        margins = (0, max(0, n_categories - len(self.counts))), (0, len(new))
        return LabelCounts([*self.values, *new], np.pad(self.counts, margins))

    def added(self, categories: Array, labels: LabelCodes) -> "LabelCounts":
        """With further rows, each in a category. `labels` must extend this record's values."""
        more, rows = self.grown(values=labels.values), labels.labelled
        np.add.at(more.counts, (categories[rows], labels.codes[rows]), 1)
        return more

    def owners(self) -> Array:
        """For each category the code of its commonest label, or `UNLABELLED` if it has none."""
        return np.where(self.counts.any(1), self.counts.argmax(1), UNLABELLED)

    def names(self) -> list[Label | None]:
        """`owners`, as the user's values."""
        return [None if code == UNLABELLED else self.values[code] for code in self.owners()]

    def scores(self, proportions: Array) -> Array:
        """(rows, labels): each category's proportion, shared out as its labelled rows are."""
        return proportions @ (self.counts / self.counts.sum(1, keepdims=True).clip(1))

    def predict(self, proportions: Array) -> Array:
        """Each row's likeliest label. A category that has none leaves the choice to the others."""
        are_numbers = not any(isinstance(value, str) for value in self.values)
        values = np.array(self.values, dtype=None if are_numbers else object)
        return values[self.scores(proportions).argmax(1)]


def labelled_concept(labelled: Collection[str], concept: str | None) -> str:
    """The concept that a user's argument means, among those that have labels."""
    if not labelled:
        raise ValueError("This model was given no labels. Pass some, as in fit(X, labels=...).")
    if concept is None and len(labelled) > 1:
        raise ValueError(f"Several concepts have labels. Pass one of {list(labelled)} as concept.")
    concept = next(iter(labelled)) if concept is None else concept
    check_name("labelled concept", concept, labelled)
    return concept
