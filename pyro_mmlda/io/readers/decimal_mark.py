"""Telling a decimal mark from a thousands separator."""

import re
from collections.abc import Sequence
from typing import TextIO

from pyro_mmlda.io.readers.lines import Line, is_numeral, lines_from
from pyro_mmlda.io.readers.streams import blocks

_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")


def decimal_mark(file: TextIO, first_rows: Sequence[Line], has_row_names: bool) -> str:
    """The mark of the first number that can only be a fraction, however far down it is.

    A mark before exactly three digits proves nothing. It passes for a decimal point only where no
    number is whole, as in a file written with three decimals throughout.
    """
    separator = first_rows[0].separator
    marks = "." if separator == "," else ".,"
    if not any(mark in block for block in blocks(file) for mark in marks):
        return "."
    cells = (cell for row in first_rows for cell in row.cells[has_row_names:])
    # Semicolons come from the countries that write a thousand as 1.000.
    doubts_points = separator == ";" or any(cell.lstrip("+-").isdecimal() for cell in cells)
    doubt = None
    for row in lines_from(file, first_rows[0]):
        numbers = row.text.partition(separator)[2] if has_row_names else row.text
        if not any(mark in numbers for mark in marks):
            continue
        for column, cell in enumerate(row.cells[has_row_names:], 1 + has_row_names):
            if len(found := re.findall(f"[{marks}]", cell)) != 1 or not is_numeral(cell):
                continue
            if not _THOUSANDS.fullmatch(cell) or (found == ["."] and not doubts_points):
                return found[0]
            doubt = doubt or f"Line {row.number}, column {column} has {cell!r}"
    if doubt:
        raise ValueError(
            f"{doubt}, which could be a fraction or thousands. Save it without thousands "
            "separators or, if it is a fraction, pass decimal='.' or decimal=','."
        )
    return "."


def refuse_comma_in_both_roles(first_rows: Sequence[Line]) -> None:
    """With decimal commas, lines such as `1,5` are one number each or two."""
    row = first_rows[0]
    if row.separator == "," and len(row.cells) == 2 and all(map(is_numeral, row.cells)):
        raise ValueError(
            f"With decimal=',', line {row.number} could be one number or two. Save it with "
            "decimal points, or with semicolons between the columns."
        )
