"""From raw sensor readings to counts."""

from collections.abc import Iterable
from numbers import Real
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.cluster import KMeans
from sklearn.metrics import pairwise_distances_argmin
from sklearn.utils.validation import check_is_fitted

from pyro_mmlda.data.checks import positive_integer
from pyro_mmlda.data.labels import column_order
from pyro_mmlda.data.matrices import Array


class BagOfFeatures(TransformerMixin, BaseEstimator):
    """Learn a codebook by k-means, and count each sample's descriptors by their nearest code.

    A sample is a (descriptors, dimensions) array of any length: frames of joint angles, positions
    or image patches. An empty one, or None, gives a row of zeros, which is a missing modality.

    Args:
        n_codes: The size of the codebook, which a fit keeps as `codebook_`.
        standardize: Whether to scale each dimension to unit variance, so that dimensions in
            different units have an equal say.
        max_descriptors: The most descriptors that the codebook is learnt from, drawn at random.
        random_state: The seed.

    >>> walks = [[[0.0, 0.1], [0.1, 0.0], [5.0, 5.0]], [[5.1, 4.9]], None]
    >>> np.sort(BagOfFeatures(2, random_state=0).fit_transform(walks)).tolist()
    [[1, 2], [0, 1], [0, 0]]
    """

    def __init__(
        self,
        n_codes: int = 50,
        *,
        standardize: bool = False,
        max_descriptors: int = 100_000,
        random_state: Any = None,
    ) -> None:
        self.n_codes = n_codes
        self.standardize = standardize
        self.max_descriptors = max_descriptors
        self.random_state = random_state

    def fit(self, X: Iterable[Any], y: Any = None) -> Self:
        """Learn the codebook.

        Args:
            X: One (descriptors, dimensions) array for each sample.
            y: Ignored.

        Returns:
            This object, fitted.

        >>> BagOfFeatures(1).fit([[[1.0], [3.0]], [[5.0]]]).codebook_.tolist()
        [[3.0]]
        """
        n_codes = positive_integer("n_codes", self.n_codes)
        limit = positive_integer("max_descriptors", self.max_descriptors)
        if not isinstance(self.standardize, bool | np.bool_):
            raise ValueError(f"standardize must be True or False, not {self.standardize!r}.")
        samples = list(X)
        labels = next((list(x.columns) for x in samples if isinstance(x, pd.DataFrame)), None)
        descriptors, _ = _stack(samples, labels)
        if (n_usable := min(len(descriptors), limit)) < n_codes:
            raise ValueError(
                f"{n_usable} descriptors are too few for {n_codes} codes. Lower n_codes."
            )
        rng = np.random.default_rng(self.random_state)
        chosen = rng.choice(descriptors, n_usable, replace=False).astype(float)
        varies = np.ptp(chosen, axis=0) > 0
        self.scale_ = np.where(varies & self.standardize, chosen.std(axis=0), 1.0)
        kmeans = KMeans(n_codes, n_init=1, random_state=rng.integers(2**32))
        self.codebook_ = kmeans.fit(chosen / self.scale_).cluster_centers_ * self.scale_
        self.dimension_names_ = labels
        return self

    def transform(self, X: Iterable[Any]) -> Array:
        """Count each sample's descriptors by their nearest code.

        Args:
            X: One (descriptors, dimensions) array for each sample.

        Returns:
            A (samples, codes) array of counts.

        >>> BagOfFeatures(1).fit([[[1.0]]]).transform([[[2.0], [4.0]], None]).tolist()
        [[2], [0]]
        """
        check_is_fitted(self)
        n_codes, n_dimensions = self.codebook_.shape
        descriptors, lengths = _stack(X, self.dimension_names_, n_dimensions)
        counts = np.zeros((len(lengths), n_codes), dtype=np.int64)
        if len(descriptors):
            codes = pairwise_distances_argmin(
                descriptors / self.scale_, self.codebook_ / self.scale_
            )
            np.add.at(counts, (np.repeat(np.arange(len(lengths)), lengths), codes), 1)
        return counts

    def fit_transform(self, X: Iterable[Any], y: Any = None) -> Array:
        """Learn the codebook, and count the same samples.

        Args:
            X: One (descriptors, dimensions) array for each sample.
            y: Ignored.

        Returns:
            A (samples, codes) array of counts.

        >>> BagOfFeatures(1).fit_transform([[[1.0], [3.0]], [[5.0]]]).tolist()
        [[2], [1]]
        """
        samples = list(X)  # A generator would be spent by the fit.
        return self.fit(samples).transform(samples)

    def get_feature_names_out(self, input_features: Any = None) -> Array:
        """Name the columns that `transform` gives.

        Args:
            input_features: Ignored.

        Returns:
            An array with a name for each code.

        >>> BagOfFeatures(2).fit([[[1.0], [3.0]]]).get_feature_names_out().tolist()
        ['code0', 'code1']
        """
        check_is_fitted(self)
        return np.array([f"code{code}" for code in range(len(self.codebook_))], dtype=object)


def _stack(
    samples: Iterable[Any], labels: list[Any] | None, n_dimensions: int | None = None
) -> tuple[Array, list[int]]:
    """All the descriptors in one array, and how many of them each sample has."""
    arrays, lengths = [], []
    for number, sample in enumerate(samples):
        array = _as_array(sample)
        lengths.append(len(array) if array.ndim and array.size else 0)
        if not array.size:
            continue
        if array.ndim != 2 or array.shape[1] != (n_dimensions := n_dimensions or array.shape[1]):
            raise ValueError(
                f"Sample {number} has shape {array.shape}, but needs (descriptors, "
                f"{n_dimensions or 'dimensions'}). Pass a list with one such array per sample."
            )
        if array.dtype.kind not in "biuf" or not np.isfinite(array).all():
            raise ValueError(f"Sample {number} must hold finite numbers only. Drop the others.")
        if labels and isinstance(sample, pd.DataFrame):
            order = column_order(sample.columns, labels, f"sample {number}", "the fit")
            array = array if order is None else array[:, order]
        arrays.append(array)
    return np.concatenate(arrays) if arrays else np.empty((0, 0)), lengths


def _as_array(sample: Any) -> Array:
    if isinstance(sample, np.ma.MaskedArray):
        sample = np.ma.filled(sample.astype(float), np.nan)
    array = np.asarray([] if sample is None else sample)
    # A frame whose columns differ in type gives objects too.
    if array.dtype == object and all(isinstance(value, Real | np.bool_) for value in array.flat):
        return array.astype(float)
    return array
