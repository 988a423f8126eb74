"""The names of the columns that `transform` gives, and scikit-learn's `set_output`."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn import get_config
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils import Tags, TransformerTags

from pyro_mmlda.data.checks import check_name
from pyro_mmlda.data.matrices import Array
from pyro_mmlda.data.schema import Schema


class Transformer(BaseEstimator):
    """Stands in for `TransformerMixin`, which would give every level the top level's names."""

    _sklearn_output_config: dict[str, str]
    """Under scikit-learn's own name, so that `clone` keeps it."""
    schema_: Schema

    @property
    def n_features_in_(self) -> int:
        """The number of features in the fit, summed over the modalities or views."""
        return sum(map(self.schema_.width, self.schema_.kinds))

    def set_output(self, *, transform: str | None = None) -> Self:
        """Choose what `transform` and `fit_transform` return, and return the estimator.

        `transform` is "default" for arrays, "pandas" or "polars" for DataFrames, or None for no
        change. It overrides `sklearn.set_config(transform_output=...)`. The columns are named by
        `get_feature_names_out`, and a pandas frame keeps the row labels of `X`.

        >>> from pyro_mmlda import DeepMMLDA
        >>> lda = DeepMMLDA(2, random_state=0).set_output(transform="pandas")
        >>> list(lda.fit_transform([[9, 0], [8, 1], [0, 9], [1, 8]]).columns)
        ['concept_0', 'concept_1']
        """
        if transform is not None:
            check_name("output of transform", transform, ["default", "pandas", "polars"])
            self._sklearn_output_config = {"transform": transform}
        return self

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.transformer_tags = TransformerTags()
        tags.input_tags.sparse = tags.input_tags.dict = tags.input_tags.three_d_array = True
        return tags

    def _as_output(self, values: Array, index: pd.Index | None, names: Callable[[], Array]) -> Any:
        chosen = getattr(self, "_sklearn_output_config", {}).get("transform")
        if (container := chosen or get_config()["transform_output"]) == "default":
            return values
        labeller = _Labeller(values, names()).set_output(transform=container)
        return labeller.transform(None if index is None else pd.DataFrame(index=index))

    def _check_input_features(self, input_features: Sequence[str] | None) -> None:
        n_features = self.n_features_in_
        if input_features is not None and len(input_features) != n_features:
            raise ValueError(
                f"input_features should have length equal to the {n_features} features of the "
                f"fit, not {len(input_features)}."
            )


def numbered(stem: str, count: int) -> Array:
    return np.array([f"{stem}_{number}" for number in range(count)], dtype=object)


class _Labeller(TransformerMixin):
    """Has scikit-learn put ready values in a container, with the row labels of `X`."""

    def __init__(self, values: Array, names: Array) -> None:
        self.values, self.names = values, names

    def transform(self, X: pd.DataFrame | None) -> Array:
        return self.values

    def get_feature_names_out(self) -> Array:
        return self.names
