"""The small text files beside the data: lists of names, and tables with a line for each row."""

import csv
from pathlib import Path

import pandas as pd

from pyro_mmlda import MultimodalData

_ROW_HEADINGS = "", "row"


def read_list(path: Path, encoding: str | None) -> list[str]:
    """An entry for each line, up to the last that is not blank."""
    return [line.strip() for line in _read_text(path, encoding).rstrip().split("\n")]


def read_table(path: Path, data: MultimodalData, encoding: str | None) -> pd.DataFrame:
    """The cells as text, under their headings.

    If the first column names the rows, the result is in the order of the data, with empty cells
    for the rows that are not listed. Otherwise a blank line is a row of empty cells, since that is
    how a table of one column shows it.
    """
    lines = _read_text(path, encoding).splitlines(keepends=True) or [""]
    separator = next((mark for mark in "\t;" if mark in lines[0]), ",")
    try:
        header, *rows = ([x.strip() for x in row] for row in csv.reader(lines, delimiter=separator))
    except csv.Error as error:
        raise ValueError(f"{path}: It is not a table: {error}.") from None
    if not header or len(set(header)) < len(header):
        raise ValueError(f"{path}: Its first line must hold a distinct name for each column.")
    for number, row in enumerate(rows, 2):
        if len(row) > len(header):
            raise ValueError(f"{path}: Line {number} has more cells than the first line.")
    while len(rows) > len(data) and not any(rows[-1]):
        rows.pop()
    table = pd.DataFrame([row + [""] * (len(header) - len(row)) for row in rows], columns=header)
    if header[0] in _ROW_HEADINGS or _names_the_rows(table[header[0]], data):
        return _in_order_of(data, table.set_index(header[0]), path)
    return table


def _read_text(path: Path, encoding: str | None) -> str:
    try:
        return path.read_text(encoding or "utf-8").removeprefix("\ufeff")
    except (UnicodeError, LookupError) as error:
        raise ValueError(
            f"{path}: It is not {encoding or 'UTF-8'} text ({error}). Give its --encoding."
        ) from None


def _names_the_rows(column: pd.Series, data: MultimodalData) -> bool:
    """Under any heading, such as "barcode", if it lists each of the data's own names once."""
    if data.index is None or isinstance(data.index, pd.RangeIndex):
        return False
    return column.is_unique and sorted(column) == sorted(data.index.astype(str))


def _in_order_of(data: MultimodalData, table: pd.DataFrame, path: Path) -> pd.DataFrame:
    names = pd.Index(range(len(data)) if data.index is None else data.index).astype(str)
    table = table[(table.index != "") | (table != "").any(axis=1)]
    if table.index.equals(names):
        return table
    listed = table.index
    is_unclear = listed.duplicated() | ~listed.isin(names.drop_duplicates(keep=False))
    if is_unclear.any():
        raise ValueError(
            f"{path}: {listed[is_unclear][0]!r} is listed twice, or is not the name of exactly one "
            f"row. Use the data's row names, such as {names[0]!r}, once each."
        )
    return table.reindex(names, fill_value="")
