"""What is known of a row beside its modalities, such as its date or its donor."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from pyro_mmlda.data.checks import are_distinct_names, check_name
from pyro_mmlda.data.labels import column_order
from pyro_mmlda.data.matrices import MAX_VALUE, Array

Table: TypeAlias = pd.Series | pd.DataFrame

MAX_COLUMNS = 1000
_NUMBERS = "integer", "floating", "mixed-integer-float", "decimal", "boolean", "empty"


@dataclass(frozen=True)
class Covariates:
    """Names the entries of `X` that are covariates, and says what each does.

    A covariate is something known of each row that is not itself modelled. It may hold numbers or
    categories, in one column or in a DataFrame.

    Args:
        prevalence: Those that make a topic commoner or rarer, by shifting the top level's logits.
        content: For each of some modalities, those that shift its features, as a batch effect does.
        extra: Those that have no effect, but that a variant may read.

    >>> from pyro_mmlda import DeepMMLDA
    >>> X = {"words": [[9, 0], [8, 1], [0, 9], [1, 8]], "site": ["a", "b", "a", "b"]}
    >>> lda = DeepMMLDA(2, covariates=Covariates(content={"words": ["site"]}), random_state=0)
    >>> lda.fit(X).effects_["site", "words"].shape  # sites, words
    (2, 2)
    """

    prevalence: Sequence[str] = ()
    content: Mapping[str, Sequence[str]] = field(default_factory=dict)
    extra: Sequence[str] = ()

    def names(self) -> list[str]:
        if not isinstance(self.content, Mapping):
            raise ValueError(
                f"covariates.content must be {{modality: names}}, not {self.content!r}."
            )
        groups = [self.prevalence, *self.content.values(), self.extra]
        for names in groups:
            if not are_distinct_names(names):
                raise ValueError(f"Covariates takes lists of distinct names, not {names!r}.")
        return list(dict.fromkeys(name for names in groups for name in names))

    def check(self, entries: Collection[str]) -> None:
        """Against the names in `X`."""
        for name in (names := self.names()):
            check_name("covariate (each is an entry of X)", name, entries)
        for modality in self.content:
            check_name("modality in covariates.content", modality, sorted({*entries} - {*names}))

    def with_effects(self) -> list[str]:
        """Those whose effects the built-in model fits."""
        return Covariates(self.prevalence, self.content).names()

    def needed_for(self, modalities: Collection[str]) -> list[str]:
        content = {name: names for name, names in self.content.items() if name in modalities}
        return Covariates(self.prevalence, content, self.extra).names()


@dataclass(frozen=True)
class Encoding:
    """How one covariate becomes columns of numbers. A categorical one has a column per level."""

    labels: list[str]
    levels: list[list[str] | None]
    """For each of the user's columns, or None if it holds numbers."""
    centre: Array
    """The training rows' mean of each encoded column."""
    scale: Array

    @classmethod
    def of(cls, name: str, table: Table) -> "Encoding":
        frame = _as_frame(name, table)
        levels = [_levels(name, column) for _, column in frame.items()]
        if (width := sum(len(found or "x") for found in levels)) > MAX_COLUMNS:
            raise ValueError(
                f"Covariate {name!r} gives {width:,} columns, and at most {MAX_COLUMNS:,} are "
                "supported. Leave out any column that names single rows, and any unused categories."
            )
        labels, nothing = [str(label) for label in frame.columns], np.zeros(0)
        unmeasured = cls(labels, levels, nothing, nothing)
        return unmeasured.measured_on(name, unmeasured.check(name, frame))

    def measured_on(self, name: str, checked: pd.DataFrame) -> "Encoding":
        """With the centre and the scale of these rows."""
        centre, scale = np.hstack([_moments(name, column) for _, column in checked.items()])
        return replace(self, centre=centre, scale=scale)

    def names(self) -> list[str]:
        """Those of the encoded columns."""
        return [
            label if levels is None else f"{label}={level}"
            for label, levels in zip(self.labels, self.levels, strict=True)
            for level in levels or [""]
        ]

    def check(self, name: str, table: Table) -> pd.DataFrame:
        """The table with the fit's columns, each of floats or of the fit's levels."""
        frame = _as_frame(name, table)
        if frame.shape[1] != len(self.labels):
            raise ValueError(
                f"Covariate {name!r} has {frame.shape[1]} columns, but had {len(self.labels)} in "
                "the fit. Use the same ones."
            )
        if isinstance(table, pd.DataFrame) and not isinstance(table.columns, pd.RangeIndex):
            order = column_order(frame.columns, self.labels, f"covariate {name!r}", "the fit")
            frame = frame if order is None else frame.iloc[:, order]
        columns = zip(frame.items(), self.levels, strict=True)
        checked = [_checked(name, column, levels) for (_, column), levels in columns]
        return pd.DataFrame(dict(enumerate(checked)), columns=pd.RangeIndex(len(checked)))

    def encode(self, checked: pd.DataFrame) -> Array:
        """(rows, encoded columns)."""
        return np.column_stack(
            [
                column
                if levels is None
                else column.cat.codes.to_numpy()[:, None] == range(len(levels))
                for (_, column), levels in zip(checked.items(), self.levels, strict=True)
            ]
        )


def as_table(source: Any) -> Table | None:
    """An entry of `X` that can only be a covariate: a single column, or not all numbers."""
    if isinstance(source, np.ndarray) and source.ndim == 2 and _has_text(source):
        return pd.DataFrame(source)
    if isinstance(source, pd.DataFrame):
        doubtful = (n for n, dtype in enumerate(source.dtypes) if dtype.kind not in "biufc")
        return None if all(_is_numeric(source.iloc[:, n]) for n in doubtful) else source
    if isinstance(source, list | tuple):
        return pd.Series(source) if source and pd.api.types.is_scalar(source[0]) else None
    if getattr(source, "ndim", None) != 1:
        return None
    return pd.Series(source.numpy(force=True) if hasattr(source, "detach") else source)


def _as_frame(name: str, table: Table) -> pd.DataFrame:
    return table.to_frame(name) if isinstance(table, pd.Series) else table


def _has_text(array: Array) -> bool:
    if array.dtype == object:
        return any(isinstance(cell, str) for cell in array.flat)
    return array.dtype.kind == "U"


def _is_numeric(column: pd.Series) -> bool:
    return pd.api.types.infer_dtype(column) in _NUMBERS


def _is_categorical(column: pd.Series) -> bool:
    return pd.api.types.infer_dtype(column) in ("categorical", "string", "mixed", "mixed-integer")


def _levels(name: str, column: pd.Series) -> list[str] | None:
    if not _is_categorical(column):
        return None
    return [str(level) for level in column.astype("category").cat.categories]


def _checked(name: str, column: pd.Series, levels: list[str] | None) -> Any:
    def refuse(rows: Array, finding: str) -> None:
        if rows.any():
            row = int(rows.argmax())
            found = f"{column.to_numpy(object)[row]!r} at row {row}, column {column.name!r}"
            raise ValueError(f"Covariate {name!r} has {found}. {finding}")

    refuse(column.isna().to_numpy(), "A covariate cannot be missing. Fill it in, or drop the row.")
    if levels is not None:
        found = pd.Categorical(column)
        codes = pd.Index(levels).get_indexer(found.categories.astype(str))[found.codes]
        refuse(codes < 0, f"The fit has not seen that level, only {levels[:20]}.")
        return pd.Categorical.from_codes(codes, levels)
    if not _is_numeric(column):
        refuse(np.ones(1, bool), "It must be a real number, or in training a category. Convert it.")
    values = column.to_numpy(float)
    cure = f"Numbers beyond {MAX_VALUE:g} are not supported. Scale it down."
    refuse(~(np.abs(values) <= MAX_VALUE), cure)
    return values


def _moments(name: str, column: pd.Series) -> Array:
    """(2, encoded columns): their means, and the units in which their effects have a prior."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        shares = column.value_counts(normalize=True, sort=False).to_numpy()
        return np.stack([shares, np.ones_like(shares)])
    centre, scale = column.mean(), column.std(ddof=0)
    if column.nunique() == 1:
        scale = 1.0
    elif scale < 1e-5 * abs(centre):
        raise ValueError(
            f"Covariate {name!r} varies by {scale:g} about {centre:g}, too little for single "
            "precision. Subtract its mean."
        )
    return np.array([[centre], [scale]])
