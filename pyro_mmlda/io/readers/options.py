"""What a user can say about a file, where the file does not say it."""

import codecs
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np

from pyro_mmlda.data.checks import check_name, positive_integer

SampleAxis: TypeAlias = Literal["rows", "columns"]

AXES: tuple[SampleAxis, SampleAxis] = ("rows", "columns")
DECIMAL_MARKS = (".", ",")


@dataclass(frozen=True)
class Options:
    """None leaves the matter to the file."""

    header: bool | None = None
    row_names: bool | None = None
    decimal: str | None = None
    encoding: str | None = None
    n_features: int | None = None
    samples: SampleAxis | None = None
    sheet: str | None = None
    zero_based: bool | None = None

    def __post_init__(self) -> None:
        for name in "header", "row_names", "zero_based":
            # To pandas, header=0 means that there is one.
            if not isinstance(value := getattr(self, name), bool | np.bool_ | None):
                raise ValueError(f"{name} must be True, False or None, not {value!r}.")
        if self.decimal is not None:
            check_name("decimal mark", self.decimal, DECIMAL_MARKS)
        if self.samples is not None:
            check_name("value of samples", self.samples, AXES)
        if self.n_features is not None:
            positive_integer("n_features", self.n_features)

    @property
    def given(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}

    @property
    def codec(self) -> str:
        """The encoding to open text with. A UTF-8 byte-order mark is never part of a cell."""
        name = codecs.lookup("utf-8" if self.encoding is None else self.encoding).name
        return "utf-8-sig" if name == "utf-8" else name
