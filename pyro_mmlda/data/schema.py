"""What a fit expects of its input."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeAlias

import numpy as np
import pandas as pd
from scipy import sparse

from pyro_mmlda.data.checks import check_name
from pyro_mmlda.data.covariates import Covariates, Encoding, Table
from pyro_mmlda.data.labels import column_order
from pyro_mmlda.data.matrices import (
    MAX_VALUE,
    Matrix,
    column_holes,
    dense,
    flat,
    refuse_values,
    row_totals,
    value_range,
)
from pyro_mmlda.data.multimodal import MultimodalData, as_multimodal

Kind: TypeAlias = Literal["tokens", "counts", "real"]
"""Tokens are counts whose row total is given, so that a row of zeros observes nothing."""


@dataclass(frozen=True)
class Schema:
    """Each modality's kind, the shape of one of its rows, and its column labels if it has any."""

    kinds: dict[str, Kind]
    shapes: dict[str, list[int]]
    columns: dict[str, list[str]]
    covariates: Covariates = field(default_factory=Covariates)
    encodings: dict[str, Encoding] = field(default_factory=dict)
    takes_holes: list[str] = field(default_factory=list)
    """The real modalities in which single cells may be missing."""
    vocabularies: list[str] = field(default_factory=list)
    """The counts whose columns have changed from call to call, so that a frame may lack some."""

    @classmethod
    def of(
        cls,
        data: MultimodalData,
        kinds: Mapping[str, Kind],
        covariates: Covariates | None = None,
        takes_holes: Collection[str] = (),
    ) -> "Schema":
        covariates = covariates or Covariates()
        data = data.with_covariates(covariates.names())
        return cls(
            dict(kinds),
            {name: list(data.matrices[name].shape[1:]) for name in kinds},
            {name: [str(label) for label in labels] for name, labels in data.columns.items()},
            covariates,
            {name: Encoding.of(name, data.tables[name]) for name in covariates.names()},
            [name for name in takes_holes if kinds[name] == "real"],
        )

    def measured_on(self, data: MultimodalData) -> "Schema":
        """With the covariates' centres and scales taken from these checked rows."""
        encodings = {n: code.measured_on(n, data.tables[n]) for n, code in self.encodings.items()}
        return replace(self, encodings=encodings)

    def with_vocabularies(self, data: MultimodalData) -> "Schema":
        """With the new columns of any frame of counts, after the known ones."""
        shapes, columns, vocabularies = dict(self.shapes), dict(self.columns), self.vocabularies
        for name in (name for name in self.columns if name in data.columns and name in self.kinds):
            found, known = [str(label) for label in data.columns[name]], set(self.columns[name])
            is_distinct = len(set(found)) == len(found) and len(known) == len(self.columns[name])
            # A frame's default numbers are no new words beside real ones.
            is_named = not isinstance(data.columns[name], pd.RangeIndex) or known & set(found)
            if self.kinds[name] != "real" and set(found) != known and is_distinct and is_named:
                columns[name] = columns[name] + [label for label in found if label not in known]
                shapes[name] = [len(columns[name])]
                vocabularies = sorted({*vocabularies, name})
        return replace(self, shapes=shapes, columns=columns, vocabularies=vocabularies)

    def joined(self, other: "Schema") -> "Schema":
        """With another's modalities after its own."""
        return replace(
            self,
            kinds=self.kinds | other.kinds,
            shapes=self.shapes | other.shapes,
            columns=self.columns | other.columns,
            takes_holes=self.takes_holes + other.takes_holes,
        )

    def check(self, X: Any) -> MultimodalData:
        """Check `X`, which may lack modalities, and put it in the order of the fit."""
        if self.encodings and isinstance(X, dict) and X and X.keys() <= self.encodings.keys():
            raise ValueError(
                f"X has only covariates, {list(X)}. Add a modality, whose rows may be all NaN."
            )
        data = as_multimodal(X)
        if data.tables or self.encodings:
            data = data.with_covariates(self.encodings)
            data.tables = self.check_covariates(data.tables, data.matrices)
        for name in data.matrices:
            check_name("modality", name, self.kinds)
        if not len(data):
            raise ValueError("X has no rows.")
        data = data.select(name for name in self.kinds if name in data.matrices)
        data.refuse_holes(self.takes_holes)
        for name in (name for name in self.vocabularies if name in data.columns):
            self._spread_columns(name, data)
        for name, matrix in data.matrices.items():
            self._check_shape(name, matrix)
            if self.kinds[name] != "real":
                _check_counts(name, matrix)
            if self.kinds[name] == "tokens":
                data.observed[name] = data.observed[name] & (row_totals(matrix) > 0)
            if name in self.columns and name in data.columns:
                self._align_columns(name, data)
        return data

    def check_covariates(
        self, tables: Mapping[str, Table], modalities: Collection[str]
    ) -> dict[str, Table]:
        """Check them, and that none is lacking which these modalities depend on."""
        if lacking := [
            name for name in self.covariates.needed_for(modalities) if name not in tables
        ]:
            raise ValueError(f"X lacks the covariate {lacking[0]!r}, which the model uses. Add it.")
        return {name: self.encodings[name].check(name, table) for name, table in tables.items()}

    def some_covariates(self, given: Mapping[str, Any], n_rows: int) -> dict[str, Table]:
        """Check covariates that come without modalities, and need not be all."""
        if not isinstance(given, Mapping | pd.DataFrame):
            raise ValueError(f"covariates must be {{name: values}}, not a {type(given).__name__}.")
        given = {n: [x] * n_rows if pd.api.types.is_scalar(x) else x for n, x in given.items()}
        for name, values in given.items():
            check_name("covariate", name, self.encodings)
            if np.shape(values)[:1] != (n_rows,):
                raise ValueError(
                    f"Covariate {name!r} has shape {np.shape(values)}, but n_rows is {n_rows}. "
                    "Give a value for each row, or one scalar for all."
                )
        # Beside a stand-in for a modality, they are converted and counted as in any X.
        data = MultimodalData({next(iter(self.kinds)): np.zeros((n_rows, 1)), **given})
        tables = data.with_covariates(given).tables
        return {name: self.encodings[name].check(name, table) for name, table in tables.items()}

    def check_training(self, X: Any) -> MultimodalData:
        """Check `X`, and that there is something to learn from in every modality."""
        data = self.check(X)
        for name, observed in data.observed.items():
            if not observed.any():
                raise ValueError(
                    f"Modality {name!r} is observed in none of the {len(data)} rows. "
                    "Give it data, or leave it out of the model."
                )
            if name in data.holes:
                _refuse_empty_columns(name, data)
        return data

    def width(self, name: str) -> int:
        return math.prod(self.shapes[name])

    def _check_shape(self, name: str, matrix: Matrix) -> None:
        if list(matrix.shape[1:]) != self.shapes[name]:
            found, expected = (
                " x ".join(map(str, s)) for s in (matrix.shape[1:], self.shapes[name])
            )
            raise ValueError(
                f"Modality {name!r} has {found} features, but the model was fitted on {expected}. "
                "Use the same features, in the same order."
            )

    def _spread_columns(self, name: str, data: MultimodalData) -> None:
        """Put a frame's columns in their places, with zeros for those that it lacks."""
        found, known = pd.Index(map(str, data.columns[name])), pd.Index(self.columns[name])
        places = known.get_indexer(found)
        for label in found[(places < 0) | found.duplicated()][:1]:
            raise ValueError(
                f"Column {label!r} of modality {name!r} is repeated, or is not yet known to the "
                "model. Drop it, or teach it by partial_fit."
            )
        entries = sparse.coo_array(data.matrices[name].astype(float))
        coordinates = entries.row, places[entries.col]
        data.matrices[name] = sparse.csr_array((entries.data, coordinates), (len(data), len(known)))
        data.columns[name] = known

    def _align_columns(self, name: str, data: MultimodalData) -> None:
        order = column_order(
            data.columns[name], self.columns[name], f"modality {name!r}", "the fit"
        )
        if order is not None:
            data.matrices[name] = data.matrices[name][:, order]
            data.columns[name] = data.columns[name][order]


def _check_counts(name: str, matrix: Matrix) -> None:
    lowest, highest = value_range(matrix)
    if lowest < 0:
        cure = (
            f"Counts cannot be negative. For real values pass likelihoods={{{name!r}: 'gaussian'}}."
        )
        refuse_values(name, matrix, lambda values: values < 0, cure)
    if highest > MAX_VALUE:
        cure = f"Counts above {MAX_VALUE:g} are not supported. Scale the modality down."
        refuse_values(name, matrix, lambda values: values > MAX_VALUE, cure)


def _refuse_empty_columns(name: str, data: MultimodalData) -> None:
    is_empty = column_holes(flat(data.matrices[name])) == data.observed[name].sum()
    for column in np.flatnonzero(is_empty)[:1]:
        label = f" ({data.columns[name][column]!s})" if name in data.columns else ""
        raise ValueError(
            f"Column {column}{label} of modality {name!r} is NaN in every row, so the fit can "
            "learn nothing of it. Drop the column."
        )


def check_single_precision(data: MultimodalData, schema: Schema, training: bool) -> None:
    """Refuse real values that float32 would overflow on or, in training, could not tell apart."""
    for name, matrix in data.matrices.items():
        if schema.kinds[name] != "real":
            continue
        if max(map(abs, value_range(matrix))) > MAX_VALUE:
            cure = f"Values beyond {MAX_VALUE:g} are not supported. Scale the modality down."
            refuse_values(name, matrix, lambda values: abs(values) > MAX_VALUE, cure)
        if training:
            sample = dense(matrix[np.flatnonzero(data.observed[name])[:1000]]).astype(float)
            known = np.ma.masked_invalid(flat(sample))
            spread, centre = known.std(0).filled(0), np.abs(known.mean(0).filled(0))
            lost = (spread > 1e-13 * centre) & (spread < np.maximum(1e-5 * centre, 1 / MAX_VALUE))
            for column in np.flatnonzero(lost)[:1]:
                raise ValueError(
                    f"Column {column} of modality {name!r} varies by {spread[column]:g} about "
                    f"{centre[column]:g}, too little for single precision. Standardise it."
                )
