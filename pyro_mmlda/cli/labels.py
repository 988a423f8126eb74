"""The file of `--labels`: a header of concepts, and a line for each row."""

import csv
import re
from collections.abc import Collection
from pathlib import Path

import pandas as pd

from pyro_mmlda import MultimodalData
from pyro_mmlda.io.readers.lines import MISSING

_ROW_HEADINGS = "", "row"
_NO_LABEL = MISSING | {"-1"}
_PLAIN_INTEGER = re.compile(r"(0|-?[1-9][0-9]{0,14})(\.0)?")


def read_labels(
    path: Path, data: MultimodalData, concepts: Collection[str], encoding: str | None
) -> dict[str, list[str | int | None]]:
    """Each concept's labels. With a first column of row names, it need list only some rows."""
    table = _read_table(path, encoding or "utf-8")
    if table.columns[0] in _ROW_HEADINGS:
        table = _in_order_of(data, table.set_index(table.columns[0]), path)
    if unknown := [heading for heading in table if heading not in concepts]:
        raise ValueError(
            f"{path}: The heading {unknown[0]!r} is not a concept. Its first line must name some "
            f"of {list(concepts)}, after 'row' if the first column names the rows."
        )
    if len(table) != len(data):
        raise ValueError(
            f"{path}: It has {len(table)} lines of labels for {len(data)} rows. Give each row a "
            "line, with NA if it has no label, or name the rows in a first column headed 'row'."
        )
    if table.isin(_NO_LABEL).all(axis=None):
        raise ValueError(f"{path}: It holds no label. Add some, or leave --labels out.")
    return {concept: _values(table[concept].tolist()) for concept in table.columns}


def _read_table(path: Path, encoding: str) -> pd.DataFrame:
    """As text. A blank line is a row without labels, since that is how one column shows it."""
    try:
        lines = path.read_text(encoding).removeprefix("\ufeff").splitlines(keepends=True) or [""]
        separator = next((mark for mark in "\t;" if mark in lines[0]), ",")
        header, *rows = ([x.strip() for x in row] for row in csv.reader(lines, delimiter=separator))
    except (UnicodeError, LookupError, csv.Error) as error:
        raise ValueError(f"{path}: It is not a table of {encoding} text: {error}.") from None
    if not header or len(set(header)) < len(header):
        raise ValueError(f"{path}: Its first line must hold distinct names of concepts.")
    for number, row in enumerate(rows, 2):
        if len(row) > len(header):
            raise ValueError(f"{path}: Line {number} has more cells than the first line.")
    return pd.DataFrame([row + [""] * (len(header) - len(row)) for row in rows], columns=header)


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


def _values(cells: list[str]) -> list[str | int | None]:
    """Integers if all are, so that 2 comes before 10. Otherwise text, so that 007 stays 007."""
    labels = [None if cell in _NO_LABEL else cell for cell in cells]
    if all(_PLAIN_INTEGER.fullmatch(label) for label in labels if label):
        return [int(float(label)) if label else None for label in labels]
    return [*labels]
