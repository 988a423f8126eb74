"""What every topic model settles about its data, and how it then reads rows."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyro_mmlda.data import processes
from pyro_mmlda.data.batch import Batch, Batcher
from pyro_mmlda.data.matrices import Array
from pyro_mmlda.data.multimodal import MultimodalData
from pyro_mmlda.data.outliers import Usual
from pyro_mmlda.data.schema import Kind, Schema, check_single_precision
from pyro_mmlda.data.slices import even_slices
from pyro_mmlda.data.structure import Structure, check_name
from pyro_mmlda.data.weights import Weights, WeightsOption, observed_lengths
from pyro_mmlda.estimators.base import Estimator
from pyro_mmlda.models.base import Proportions
from pyro_mmlda.models.priors import Concentrations, Priors

_BATCH_ROWS = 4096
_DENSE_BATCH_ENTRIES = 1 << 22


class TopicFit(Estimator):
    """The facts of a fit, and the checking and batching that follow from them."""

    _facts = (
        *Estimator._facts,
        "structure_",
        "priors_",
        "weighting_",
        "usual_",
        "row_lengths_",
        "n_rows_",
        "category_sizes_",
    )
    _default_priors: Priors
    concepts: Any
    weights: WeightsOption
    priors: Priors
    structure_: Structure
    priors_: Concentrations
    weighting_: Weights
    usual_: Usual
    row_lengths_: dict[str, float]
    n_rows_: int
    category_sizes_: dict[str, Array]
    """For each concept, the number of training rows in each category."""

    @property
    def model_(self) -> Any:
        """The fitted Pyro model itself. `build` gives a copy that is ready for stock Pyro."""
        return self.modules_["model"]

    @property
    def n_topics_(self) -> int:
        """The number of columns that `transform` gives."""
        return self.structure_.n_topics or self.structure_.n_categories[str(self._level(None))]

    @property
    def n_categories_(self) -> dict[str, int]:
        return dict(self.structure_.n_categories)

    @property
    def weights_(self) -> dict[str, float]:
        """The multiplier of each modality's log-likelihood."""
        return dict(self.weighting_.multipliers)

    def _proportions(self, batch: Batch) -> Proportions:
        """It is not called in isolation, which would take as long as one row does."""
        raise NotImplementedError

    def _prepare(self, data: MultimodalData, kinds: Mapping[str, Kind]) -> Batcher:
        """Check the options against the training data, and settle the facts that follow."""
        widths = {name: int(np.prod(matrix.shape[1:])) for name, matrix in data.matrices.items()}
        self.structure_ = self._structure(widths)
        self.priors_ = Concentrations.resolve(self.priors, self._default_priors, self.structure_)
        self.schema_ = Schema.of(data, {name: kinds[name] for name in self.structure_.widths})
        data = self.schema_.check_training(data)
        self.n_rows_ = len(data)
        # Without weights the user asks for the exact posterior, wild rows and all.
        self.usual_ = Usual({}) if self.weights is None else Usual.of(data, self.schema_)
        data = self.usual_.tame(data, len(data))
        check_single_precision(data, self.schema_, training=True)
        if len(data) < (most := max(self.structure_.n_categories.values())):
            warnings.warn(f"{len(data)} rows cannot fill {most} categories.", stacklevel=2)
        self.weighting_ = Weights.resolve(self.weights, data, self.schema_)
        self.row_lengths_ = {
            name: max(1.0, float(observed_lengths(name, data).mean())) for name in data.matrices
        }
        return self._batcher(data)

    def _structure(self, widths: Mapping[str, int]) -> Structure:
        return Structure.resolve(self.concepts, getattr(self, "n_topics", None), widths)

    def _count_categories(self, data: MultimodalData) -> None:
        sizes = self.structure_.n_categories

        def largest(batch: Batch) -> Tensor:
            proportions = self._proportions(batch)
            return torch.stack([proportions[concept].argmax(1) for concept in sizes], 1).cpu()

        def read(rows: slice) -> Array:
            batches = self._batcher(data).in_order(self._batch_rows(), rows)
            return np.concatenate([largest(batch).numpy() for batch in batches])

        found = np.concatenate(processes.read_rows(len(data), read))[data.has_any()]
        self.category_sizes_ = {
            concept: np.bincount(column, minlength=sizes[concept])
            for concept, column in zip(sizes, found.T, strict=True)
        }

    def _check(self, X: Any) -> MultimodalData:
        self._check_fitted()
        data = self.schema_.check(X)
        check_single_precision(data, self.schema_, training=False)
        return data

    def _further_rows(self, X: Any) -> MultimodalData:
        """Rows beyond the first ones that have a say in training."""
        data = self.schema_.check(X)
        data = self.usual_.tame(data, self.n_rows_ + len(data))
        check_single_precision(data, self.schema_, training=False)
        return data

    def _level(self, concept: str | None) -> str | None:
        """The key of `Proportions` that a user's `concept` argument means."""
        if concept is not None:
            check_name("concept", concept, self.structure_.members)
            return concept
        return None if self.structure_.n_topics else next(iter(self.structure_.members))

    def _batcher(self, data: MultimodalData) -> Batcher:
        dtype = self.model_.origin.dtype if hasattr(self, "modules_") else torch.float32
        return Batcher(data, self.schema_, self.weighting_, self.device_, dtype)

    def _dense_width(self) -> int:
        """How many numbers a row takes in the modalities that are not handled sparsely."""
        return 0

    def _batch_rows(self, n_outputs: int = 0) -> int:
        return min(
            _BATCH_ROWS, max(16, _DENSE_BATCH_ENTRIES // max(self._dense_width() + n_outputs, 1))
        )

    def _map(
        self, data: MultimodalData, compute: Callable[[Batch], Tensor], max_rows: int | None = None
    ) -> Array:
        """Apply a function batch by batch, each time with the same noise."""

        def isolated(batch: Batch) -> Tensor:
            with self._isolated():
                return compute(batch)

        return self._join(data, isolated, max_rows)

    def _join(
        self, data: MultimodalData, compute: Callable[[Batch], Tensor], max_rows: int | None = None
    ) -> Array:
        """A function's results for all batches, in float64."""
        batcher, results = self._batcher(data), None
        for rows in even_slices(slice(0, len(data)), max_rows or self._batch_rows()):
            found = compute(batcher.take(rows)).numpy(force=True)
            if results is None:
                results = np.empty((len(data), *found.shape[1:]))
            results[rows] = found
        assert results is not None
        return results
