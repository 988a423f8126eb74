"""What tables, plots and reports need of a fitted topic model."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import pandas as pd

from pyro_mmlda.data.label_counts import LabelCounts
from pyro_mmlda.data.matrices import Array
from pyro_mmlda.data.multimodal import MultimodalData, as_multimodal
from pyro_mmlda.data.schema import Schema
from pyro_mmlda.data.structure import Structure

TOPIC = "topic"
"""What labels and tables call the upper layer, beside the concepts' names."""


class Fit(Protocol):
    fitted_parameters_: dict[str, Any]
    schema_: Schema
    structure_: Structure
    history_: pd.DataFrame
    category_sizes_: dict[str, Array]
    label_counts_: dict[str, LabelCounts]
    familiar_: Any
    awaited_: Sequence[str]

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

    def novelty(self, X: Any, concept: str | None = None) -> Array: ...

    def predict_modality(self, X: Any, modality: str) -> Any: ...


def as_fitted(fit: Fit, X: Any) -> MultimodalData:
    """`X` with the columns in the fit's order, and without modalities that it has yet to learn."""
    data = as_multimodal(X)
    return fit.schema_.check(data.select(m for m in data.matrices if m not in fit.awaited_))


def levels(fit: Fit) -> list[tuple[str, str | None]]:
    """Each level's name, with the `concept` that selects it in the fit's methods."""
    concepts: list[tuple[str, str | None]] = [(name, name) for name in fit.structure_.members]
    return [(TOPIC, None), *concepts] if fit.structure_.n_topics else concepts
