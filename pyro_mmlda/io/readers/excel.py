"""Excel workbooks. A sheet is read as the text that it would be saved as, by the same rules."""

import io
import re
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from pyro_mmlda.data.checks import check_name
from pyro_mmlda.data.matrices import Array
from pyro_mmlda.io.readers.delimited import read_delimited
from pyro_mmlda.io.readers.extras import needing
from pyro_mmlda.io.readers.limits import check_shape, check_unpacked
from pyro_mmlda.io.readers.lines import TRUTHS, is_numeral
from pyro_mmlda.io.readers.options import Options


def read_workbook(path: Path, options: Options) -> dict[str, Array | pd.DataFrame]:
    """The chosen sheet, or every visible one that has numbers."""
    with needing("excel"):
        from openpyxl import load_workbook

    with zipfile.ZipFile(path) as archive:
        check_unpacked(sum(member.file_size for member in archive.infolist()))
    with (
        closing(load_workbook(path, read_only=True)) as book,
        closing(load_workbook(path, read_only=True, data_only=True)) as results,
    ):
        names = [sheet.title for sheet in book.worksheets if sheet.sheet_state == "visible"]
        if options.sheet is not None:
            check_name("sheet", options.sheet, [sheet.title for sheet in book.worksheets])
            names = [options.sheet]
        tables = {}
        for name in names:
            try:
                table = _read_sheet(_rows(book[name], results[name]), options)
            except ValueError as error:
                raise ValueError(f"Sheet {name!r}: {error}") from None
            if table is not None:
                tables[name] = table
        return tables


def _rows(sheet: Any, results: Any) -> Iterator[list[Any]]:
    """Each row's values. `results` is the sheet without its formulas, read only as far as those."""
    for view in sheet, results:
        view.reset_dimensions()  # Some programs record a wrong size.
    calculated = enumerate(results.iter_rows())
    for number, row in enumerate(sheet.iter_rows()):
        if formulas := [place for place, cell in enumerate(row) if cell.data_type == "f"]:
            row = next(cells for position, cells in calculated if position == number)
            for cell in (row[place] for place in formulas):
                if cell.value is None and cell.data_type == "n":
                    raise ValueError(
                        f"The formula in {cell.coordinate} has not been calculated. Open the "
                        "file in a spreadsheet program, and save it."
                    )
        yield [cell.value for cell in row]


def _read_sheet(rows: Iterable[list[Any]], options: Options) -> Array | pd.DataFrame | None:
    lines: list[str] = []
    width = n_characters = 0
    has_values = has_written_marks = False
    for row in rows:
        cells = [_as_text(value, options.decimal or ".") for value in row]
        has_values = has_values or any(cell in TRUTHS or is_numeral(cell) for cell in cells)
        has_written_marks |= any(map(_has_written_mark, row))
        lines.append(line := "\t".join(cells).rstrip("\t"))
        width = max(width, line.count("\t") + 1)
        check_shape((len(lines), width), None if line else 0)
        check_unpacked(n_characters := n_characters + len(line))
    if not has_values:
        return None
    if options.decimal is None and not has_written_marks:  # Then 1.234 cannot be thousands.
        options = replace(options, decimal=".")
    return read_delimited(io.StringIO(_aligned(lines, width)), options, ["\t"])


def _aligned(lines: list[str], width: int) -> str:
    """With a tab after every cell, so that empty ones show, and no empty columns on the left."""
    margin = min(len(line) - len(line.lstrip("\t")) for line in lines if line)
    last = max(number for number, line in enumerate(lines, 1) if line)
    padded = (line + "\t" * (width - line.count("\t")) for line in lines[:last])
    return "".join(f"{line[margin:]}\n" for line in padded)


def _has_written_mark(value: Any) -> bool:
    """Whether it is a number that is kept as text, with a point or a comma."""
    return isinstance(value, str) and is_numeral(value) and ("." in value or "," in value)


def _as_text(value: Any, decimal: str) -> str:
    if isinstance(value, float):
        return repr(value).replace(".", decimal)
    text = "" if value is None else re.sub(r"[\t\r\n]+", " ", str(value)).strip()
    return '"{}"'.format(text.replace('"', '""')) if '"' in text else text
