"""What the built-in data sets return."""

from dataclasses import dataclass

import pandas as pd

from pyro_mmlda.data.structure import Concept


@dataclass(frozen=True)
class Dataset:
    """Counts, a model structure that suits them, and true classes for scoring.

    `labels` has one column per concept and, where there is an upper layer, one named "topic".
    """

    X: dict[str, pd.DataFrame]
    concepts: dict[str, Concept]
    n_topics: int | None
    labels: pd.DataFrame
