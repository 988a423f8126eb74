"""What the built-in data sets return."""

from dataclasses import dataclass

import pandas as pd

from pyro_mmlda.data.structure import Concept


@dataclass(frozen=True)
class Dataset:
    """A built-in data set.

    Attributes:
        X: A DataFrame for each modality, ready for `fit`.
        concepts: The concepts that suit the data.
        n_topics: The true number of topics, or None if there are none.
        labels: The true classes, for scoring. There is a column for each concept and, where there
            are topics, one named "topic".

    >>> from pyro_mmlda.datasets import make_smart_house
    >>> list(make_smart_house(20, inputs=4).labels)
    ['object', 'motion', 'topic']
    """

    X: dict[str, pd.DataFrame]
    concepts: dict[str, Concept]
    n_topics: int | None
    labels: pd.DataFrame
