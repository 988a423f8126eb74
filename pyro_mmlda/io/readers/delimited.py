"""Tables of numbers as text. pandas parses them; only the lines in doubt are read again."""

import math
import re
import warnings
from collections.abc import Sequence
from typing import Any, TextIO

import numpy as np
import pandas as pd

from pyro_mmlda.data.matrices import Array
from pyro_mmlda.io.readers.layout import Layout
from pyro_mmlda.io.readers.lines import MISSING, SEPARATORS, TRUTHS, Line, is_numeral, lines_from
from pyro_mmlda.io.readers.options import Options

_TOTAL = re.compile(r"(?i)(grand )?totals?:?|sum|all|合計|総計|計")


def read_delimited(
    file: TextIO, options: Options, separators: Sequence[str] = SEPARATORS
) -> Array | pd.DataFrame:
    layout = Layout.of(file, options, separators)
    _check_row(layout.first_row, layout)
    try:
        values, names = _parse(file, layout)
    except ValueError:
        for line in lines_from(file, layout.first_row):
            _check_row(line, layout)
            if _overruns(line, layout):
                raise ValueError(f"Line {line.number} ends in stray separators.") from None
        raise
    index = pd.Index(names) if layout.has_row_names else None
    if blank := _blank_rows(file, layout, values):
        values = np.delete(values, blank, axis=0)
        index = None if index is None else index.delete(blank)
    if layout.header is None and index is None:
        return values
    columns = None if layout.header is None else layout.header[layout.has_row_names :]
    table = pd.DataFrame(values, index, columns, copy=False)
    _refuse_totals(table, file, layout)
    return table


def _parse(file: TextIO, layout: Layout) -> tuple[Array, list[str]]:
    """One row for every line, blank ones too, so that a row's number gives its line."""
    names = []

    def set_aside(name: str) -> int:
        """pandas would read the name "NA" as missing, and "007" as 7."""
        names.append(name.strip())
        return 0

    file.seek(0)
    for _ in range(layout.first_row.number - 1):  # pandas would look for quotes in them.
        file.readline()
    # Whole numbers parse twice as fast when no dtype is asked for.
    with warnings.catch_warnings(action="ignore", category=pd.errors.DtypeWarning):
        frame = pd.read_csv(
            file,
            sep=r"\s+" if layout.separator == " " else layout.separator,
            decimal=layout.decimal,
            names=range(layout.n_fields),
            converters={0: set_aside} if layout.has_row_names else None,
            na_values=[mark + padding for mark in MISSING for padding in ("", " ")],
            keep_default_na=False,
            skipinitialspace=True,
            skip_blank_lines=False,
        )
    for column in frame.select_dtypes(exclude=["number", "bool"]):
        codes, cells = pd.factorize(frame[column], use_na_sentinel=False)
        frame[column] = np.array([_value(cell, layout.decimal) for cell in cells])[codes]
    values = frame.to_numpy(dtype=float)
    if not np.isnan(values[:, layout.width :]).all():
        raise ValueError("Its rows are not all of one length.")
    if "\n" in "".join(names):
        raise ValueError("A row's name has a line break in it.")
    return values[:, layout.has_row_names : layout.width], names


def _value(cell: Any, decimal: str) -> float:
    """For the cells that pandas leaves as text, such as `True` in a column with numbers."""
    if not isinstance(cell, str):
        return float(cell)
    if (cell := cell.strip()) in MISSING or cell in TRUTHS:
        return float(TRUTHS.get(cell, math.nan))
    if not cell.isascii() or "_" in cell or (decimal != "." and "." in cell):
        raise ValueError(f"{cell!r} is not a number.")  # Though Python would take it for one.
    return float(cell.replace(decimal, "."))


def _blank_rows(file: TextIO, layout: Layout, values: Array) -> list[int]:
    """The rows that are no samples. The other rows with gaps are checked on the way."""
    is_whole = np.isfinite(values.sum(axis=1))
    doubtful = np.flatnonzero(~is_whole).tolist()
    last_filled = np.flatnonzero(~np.isnan(values).all(axis=1)).max(initial=0)
    blank = []
    for row, line in zip(doubtful, lines_from(file, layout.first_row, set(doubtful)), strict=False):
        _check_row(line, layout)
        if line.cells:
            continue
        if line.text.strip(" \n") and not layout.has_row_names and row < last_filled:
            raise ValueError(
                f"Line {line.number} has only separators, so it could be a gap or a missing "
                "sample. Delete it, or fill it with NaN."
            )
        blank.append(row)
    return blank


def _check_row(line: Line, layout: Layout) -> None:
    cells = line.cells[layout.has_row_names :]
    if line.cells and len(line.cells) != layout.width and not _ends_in_empty_cells(line, layout):
        raise ValueError(
            f"Line {line.number} ends at column {len(line.cells)}, but the table has "
            f"{layout.width} columns. Give every row a value in each."
        )
    for column, cell in enumerate(cells, 1 + layout.has_row_names):
        if cell not in MISSING and not _is_number(cell, layout.decimal):
            raise ValueError(
                f"Line {line.number}, column {column} {_fault(cell, column, line, layout)}"
            )


def _overruns(line: Line, layout: Layout) -> bool:
    """Whether it has more trailing separators than pandas was given room for."""
    is_trailed = layout.separator != " " and line.text.rstrip("\n").endswith(layout.separator)
    return is_trailed and line.text.count(layout.separator) >= layout.n_fields


def _ends_in_empty_cells(line: Line, layout: Layout) -> bool:
    """A short row lacks values, and not cells, only if its separators are all there."""
    needed = layout.width - 1
    if not MISSING.issuperset(line.cells[layout.has_row_names :]):
        if layout.separator == " ":
            return False
        # Where every line has a trailing separator, that one marks no cell.
        needed = max(needed, layout.first_row.text.count(layout.separator))
    return len(line.cells) < layout.width and line.text.count(layout.separator) >= needed


def _is_number(cell: str, decimal: str) -> bool:
    try:
        return math.isfinite(_value(cell, decimal))
    except ValueError:
        return False


def _fault(cell: str, column: int, line: Line, layout: Layout) -> str:
    fault = f"has {cell[:40]!r}, which is not a finite number."
    if "inf" in cell.lower() and is_numeral(cell):
        return fault
    if is_numeral(cell):
        return f"{fault} Use plain digits with no thousands separators; decimal=',' reads 1,5."
    if line is layout.first_row and layout.header is None:
        return f"{fault} If this line names the columns, pass header=True."
    if column == 1:
        return f"{fault} If this column names the rows, pass row_names=True."
    return f"{fault} Only the header and the first column may hold text."


def _refuse_totals(table: pd.DataFrame, file: TextIO, layout: Layout) -> None:
    """A spreadsheet's margins would pass for one more sample and one more feature."""
    name, heading = str(table.index[-1]), str(table.columns[-1])
    if _TOTAL.fullmatch(name):
        number = max(
            line.number for line in lines_from(file, layout.first_row) if name in line.text
        )
        raise ValueError(f"Line {number}, {name!r}, looks like totals. Delete or rename it.")
    if _TOTAL.fullmatch(heading):
        others, last = table.iloc[:, :-1].sum(axis=1), table.iloc[:, -1].fillna(0)
        if np.allclose(others, last, rtol=1e-3):
            raise ValueError(
                f"From line {layout.first_row.number}, column {heading!r} is the sum of the "
                "others. Delete or rename it."
            )
