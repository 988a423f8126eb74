"""What tables, plots and reports need of a fitted topic model."""

from collections.abc import Mapping
from typing import Any, Protocol

import pandas as pd

from pyro_mmlda.data.label_counts import LabelCounts
from pyro_mmlda.data.matrices import Array
from pyro_mmlda.data.schema import Schema
from pyro_mmlda.data.structure import Structure


class Fit(Protocol):
    schema_: Schema
    structure_: Structure
    history_: pd.DataFrame
    category_sizes_: dict[str, Array]
    label_counts_: dict[str, LabelCounts]

    @property
    def components_(self) -> Mapping[Any, Array]: ...

    @property
    def links_(self) -> Mapping[str, Array]: ...

    @property
    def weights_(self) -> Mapping[str, float]: ...

    @property
    def start_(self) -> pd.DataFrame: ...

    def transform(self, X: Any, concept: str | None = None) -> Array: ...

    def predict(self, X: Any, concept: str | None = None) -> Array: ...

    def predict_label(self, X: Any, concept: str | None = None) -> Array: ...
