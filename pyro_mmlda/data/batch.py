"""Rows as tensors: what a model and a guide are called with."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from pyro_mmlda.data.matrices import Array, as_tensor, dense, flat, sum_rows, take_rows
from pyro_mmlda.data.multimodal import MultimodalData
from pyro_mmlda.data.schema import Schema
from pyro_mmlda.data.slices import even_slices
from pyro_mmlda.data.sparse_rows import NARROW, SparseRows
from pyro_mmlda.data.weights import Weights

Values: TypeAlias = Tensor | SparseRows

CPU = torch.device("cpu")
_BATCH_ROWS, _DENSE_BATCH_ENTRIES = 4096, 1 << 22


class _CovariateValues(dict[str, Tensor]):
    def __missing__(self, name: str) -> Tensor:
        raise ValueError(
            f"The batch has no covariate {name!r}, only {list(self)}. Put it in X, and name it in "
            f"the estimator's covariates, as in Covariates(extra=[{name!r}])."
        )


@dataclass(frozen=True)
class Batch:
    """Some rows of a data set of `n_total` rows. Each dict is keyed by modality."""

    values: dict[str, Values]
    """(rows, features), with zeros where the modality is missing."""
    observed: dict[str, Tensor]
    totals: dict[str, Tensor]
    weights: Mapping[str, float | Tensor]
    """The multiplier of the log-likelihood: one for all rows, or one for each."""
    rows: Tensor
    """Positions in the data set."""
    n_total: int
    covariates: dict[str, Tensor] = field(default_factory=dict)
    """By their own names, (rows, columns): numbers as given, and an indicator for each level."""
    holes: frozenset[str] = frozenset()
    """The real modalities in which some of these rows have NaN for a value that is missing."""

    def __len__(self) -> int:
        return self.rows.shape[0]

    def dense(self, modality: str) -> Tensor:
        """A modality's values as an ordinary tensor, however they are stored."""
        return self.values[modality].to_dense()

    def row_weights(self, modality: str) -> Tensor:
        """Each row's multiplier, or 0 where the modality is missing."""
        return self.observed[modality].to(self.totals[modality]) * self.weights[modality]

    def without(self, modality: str) -> "Batch":
        def others(entries: Mapping[str, Any]) -> dict[str, Any]:
            return {name: entry for name, entry in entries.items() if name != modality}

        parts = "values", "observed", "totals", "weights"
        kept: dict[str, Any] = {part: others(getattr(self, part)) for part in parts}
        return replace(self, **kept)

    def unweighted(self) -> "Batch":
        return replace(self, weights=dict.fromkeys(self.weights, 1.0))

    def to(self, device: torch.device) -> "Batch":
        if device == self.rows.device:
            return self

        def move(tensor: Tensor) -> Tensor:
            # From pinned memory the copy runs beside the host, which need not wait for it.
            pinned = device.type == "cuda" and tensor.is_cpu
            return (tensor.pin_memory() if pinned else tensor).to(device, non_blocking=pinned)

        return self.mapped(move)

    def mapped(self, change: Callable[[Tensor], Tensor]) -> "Batch":
        """With a copy of each tensor, made by `change`."""
        return self._mapped(lambda x: x.mapped(change) if isinstance(x, SparseRows) else change(x))

    def tensors(self) -> list[Tensor]:
        parts = self.values, self.observed, self.totals, self.weights, self.covariates
        entries = [self.rows, *(entry for part in parts for entry in part.values())]
        dense = [x for x in entries if isinstance(x, Tensor)]
        return dense + [part for x in entries if isinstance(x, SparseRows) for part in x.tensors()]

    def afresh(self) -> "Batch":
        """The same `tensors`, without anything that has been computed from them."""
        return self._mapped(lambda x: x.afresh() if isinstance(x, SparseRows) else x)

    def select(self, rows: Tensor) -> "Batch":
        """Some of these rows, by their places in the batch, as a data set of their own."""
        return replace(self._mapped(lambda x: x[rows]), n_total=len(rows))

    def double(self) -> "Batch":
        def convert(x: Values) -> Values:
            if isinstance(x, SparseRows):
                return x.with_values(x.values.double())
            return x.double() if x.is_floating_point() else x

        return self._mapped(convert)

    def _mapped(self, change: Callable[[Any], Values]) -> "Batch":
        def changed(entry: Any) -> Any:
            if isinstance(entry, dict):
                return type(entry)({name: changed(part) for name, part in entry.items()})
            return change(entry) if isinstance(entry, Tensor | SparseRows) else entry

        return Batch(**changed(vars(self)))


@dataclass(frozen=True)
class Batcher:
    """Cuts checked data into batches on a device."""

    data: MultimodalData
    schema: Schema
    weights: Weights | None = None
    device: torch.device = CPU
    dtype: torch.dtype = torch.float32
    sparse: bool = True
    """Whether tokens become `SparseRows`. Stock Pyro tools need dense tensors."""
    columns: Mapping[str, Array] = field(default_factory=dict)
    """For some modalities, the only ones that batches have. The schema must have their number."""

    def __len__(self) -> int:
        return len(self.data)

    def take(self, rows: Array | slice) -> Batch:
        positions = np.arange(rows.start, rows.stop) if isinstance(rows, slice) else rows
        values: dict[str, Values] = {}
        observed, totals, weights, holes = {}, {}, {}, []
        for name, matrix in self.data.matrices.items():
            part = flat(take_rows(matrix, rows))
            if name in self.columns:
                part = part[:, self.columns[name]]
            if self._stays_sparse(name):
                values[name] = SparseRows.of(part, self.dtype)
            else:
                values[name] = as_tensor(dense(part), self.dtype)
            total = sum_rows(part, slice(0, len(positions)))
            if self.schema.kinds[name] == "real" and np.isnan(total).any():
                holes.append(name)
                total = sum_rows(part, slice(0, len(positions)), np.nan_to_num)
            observed[name] = torch.from_numpy(self.data.observed[name][positions])
            totals[name] = as_tensor(total, self.dtype)
            weights[name] = self._weight(name, total)
        tables = {name: table.iloc[rows] for name, table in self.data.tables.items()}
        covariates = _encoded(self.schema, tables, len(positions), self.dtype)
        numbers = torch.from_numpy(positions)
        batch = Batch(
            values, observed, totals, weights, numbers, len(self), covariates, frozenset(holes)
        )
        return batch.to(self.device)

    def whole(self) -> Batch:
        return self.take(slice(0, len(self)))

    def in_order(self, size: int, rows: slice | None = None) -> Iterator[Batch]:
        """All rows, or some consecutive ones."""
        return map(self.take, even_slices(rows or slice(0, len(self)), size))

    def n_entries(self) -> int:
        """How many numbers all batches hold together, at most."""
        return sum(map(self._n_entries_of, self.data.matrices))

    def _n_entries_of(self, name: str) -> int:
        x = self.data.matrices[name]
        width = len(self.columns[name]) if name in self.columns else math.prod(x.shape[1:])
        n_cells = x.shape[0] * width
        return min(x.size, n_cells) if self._stays_sparse(name) and width > NARROW else n_cells

    def _weight(self, name: str, totals: Array) -> float | Tensor:
        if self.weights is None:
            return 1.0
        if name in self.weights.row_lengths:
            scales = self.weights.row_lengths[name] / np.where(totals > 0, totals, 1)
            return as_tensor(scales, self.dtype)
        return self.weights.multipliers[name]

    def _stays_sparse(self, name: str) -> bool:
        return self.sparse and self.schema.kinds[name] == "tokens"


def blank_batch(schema: Schema, n_rows: int, like: Tensor, tables: Mapping[str, Any]) -> Batch:
    """Rows of length 1 that have no values yet, with the type and on the device of `like`."""
    ones, rows = like.new_ones(n_rows), torch.arange(n_rows, device=like.device)
    observed, totals = dict.fromkeys(schema.kinds, ones.bool()), dict.fromkeys(schema.kinds, ones)
    encoded = _encoded(schema, tables, n_rows, like.dtype)
    covariates = _CovariateValues({name: x.to(like) for name, x in encoded.items()})
    return Batch({}, observed, totals, dict.fromkeys(schema.kinds, 1.0), rows, n_rows, covariates)


def _encoded(
    schema: Schema, tables: Mapping[str, Any], n_rows: int, dtype: torch.dtype
) -> dict[str, Tensor]:
    """A covariate that is not given has its training mean."""
    encoded = {
        name: as_tensor(
            code.encode(tables[name]) if name in tables else np.tile(code.centre, (n_rows, 1)),
            dtype,
        )
        for name, code in schema.encodings.items()
    }
    return _CovariateValues(encoded)


def inference_rows(dense_width: int) -> int:
    """How many rows to read at once, if each takes this many dense numbers."""
    return min(_BATCH_ROWS, max(16, _DENSE_BATCH_ENTRIES // max(dense_width, 1)))


def as_scipy(x: Values) -> sparse.csr_array:
    return sparse.csr_array(x.numpy()) if isinstance(x, Tensor) else x.to_scipy()
