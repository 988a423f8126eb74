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
    decimal = options.decimal or "."
    lines: list[str] = []
    margins, width, n_characters, has_values = set(), 0, 0, False
    for row in rows:
        cells = [_as_text(value, decimal) for value in row]
        has_values = has_values or any(cell in TRUTHS or is_numeral(cell) for cell in cells)
        lines.append(line := "\t".join(cells).rstrip("\t"))
        if line:
            margins.add(len(line) - len(line.lstrip("\t")))
            width = max(width, line.count("\t") + 1)
            check_shape((len(lines), width))
            check_unpacked(n_characters := n_characters + len(line))
    if not has_values:
        return None
    while not lines[-1]:
        lines.pop()
    # Every cell ends in a tab, so that empty ones show. Empty columns on the left are dropped.
    margin = min(margins)
    text = "".join((line + "\t" * (width - line.count("\t")))[margin:] + "\n" for line in lines)
    return read_delimited(io.StringIO(text), replace(options, decimal=decimal), ["\t"])


def _as_text(value: Any, decimal: str) -> str:
    if isinstance(value, float):
        return repr(value).replace(".", decimal)
    text = "" if value is None else re.sub(r"[\t\r\n]+", " ", str(value)).strip()
    return '"{}"'.format(text.replace('"', '""')) if '"' in text else text
