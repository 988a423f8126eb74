"""Working out, from its first lines, how a table is laid out."""

import itertools
import re
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TextIO

from pyro_mmlda.data.readers.lines import MISSING, SEPARATORS, Line, counts_up, is_numeral, is_word
from pyro_mmlda.data.readers.options import Options

SAMPLE_LINES = 40
_RISING_ROWS = 10

_ID_HEADING = re.compile(r"(?i)(.*[ _.])?id|index|name|sample|row|no\.|#|unnamed: 0")
_DECIMAL_COMMA = re.compile(r"[-+]?\d+,\d+([eE][-+]?\d+)?")
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")


@dataclass(frozen=True)
class Layout:
    separator: str
    decimal: str
    first_row: Line
    width: int
    """The cells in a row, its name included."""
    n_fields: int
    """Room for these and for trailing separators."""
    header: list[str] | None
    has_row_names: bool
    gaps: frozenset[int] | None
    """Where samples are columns, the missing ones, counted from the first column of numbers."""

    @classmethod
    def of(cls, file: TextIO, options: Options) -> "Layout":
        lines = _first_lines(file)
        widths = [len(line.cells) for line in lines if line.has_numbers]
        if not widths:
            raise ValueError(
                f"Its first {SAMPLE_LINES} lines hold no row of numbers separated by tabs, "
                "semicolons, commas or spaces."
            )
        width = max(statistics.multimode(widths))
        above, rows = _split_at_numbers(lines, width)
        may_have_header = options.header is None or options.header
        heading = _worded_header(above, rows, width) if may_have_header else None
        if heading is None:
            if above:  # A spreadsheet writes the gap under a title as bare separators.
                rows = list(itertools.dropwhile(lambda line: not line.cells, rows))
            if options.header or (
                options.header is None and _starts_with_numbered_header(rows, width)
            ):
                heading, *rows = rows
        if not any(row.cells for row in rows):
            raise ValueError("It has a header, but no rows.")
        header = None if heading is None else _padded(heading, rows, width)
        named = _has_row_names(header, rows) if options.row_names is None else options.row_names
        decimal = options.decimal or _decimal_mark(rows, named)
        separator = rows[0].separator
        n_separators = 0 if separator == " " else max(row.text.count(separator) for row in rows)
        n_fields = max(width, n_separators) + 1
        gaps = _gaps(rows, named) if options.samples == "columns" else None
        return cls(separator, decimal, rows[0], width, n_fields, header, bool(named), gaps)


def _first_lines(file: TextIO) -> list[Line]:
    """Split by the separator under which the most lines are rows of numbers."""
    filled = ((number, text) for number, text in enumerate(file, 1) if text.strip(" \n"))
    sample = list(itertools.islice(filled, SAMPLE_LINES))
    for number, text in sample:
        if text.count('"') % 2:
            raise ValueError(f"Line {number} leaves a quote open. Keep each name on one line.")
    readings = [[Line(*line, separator) for line in sample] for separator in SEPARATORS]
    return max(readings, key=lambda lines: sum(len(x.cells) > 1 and x.has_numbers for x in lines))


def _split_at_numbers(lines: list[Line], width: int) -> tuple[list[Line], list[Line]]:
    """Cut below the last prose above a full row, so that a faulty first row is never skipped."""
    full = next(i for i, line in enumerate(lines) if line.has_numbers and len(line.cells) >= width)
    prose = [i for i, line in enumerate(lines[:full]) if line.is_prose]
    # Under a header, a lone name is a sample with no values and not another title.
    headers = [i for i in prose if len(lines[i].cells) > 1]
    cut = max((headers if prose and lines[prose[-1]].is_lone_name else []) or prose, default=-1) + 1
    return lines[:cut], lines[cut:]


def _worded_header(above: list[Line], rows: list[Line], width: int) -> Line | None:
    """The last line above the numbers, unless it is a title."""
    if not above:
        return None
    last = above[-1]
    if len(last.cells) != width and not _lacks_corner(last, rows, width):
        stands_apart = rows[0].number > last.number + 1 or not rows[0].cells
        if last.is_lone_name and not stands_apart and _are_words(_first_column(rows)):
            raise ValueError(
                f"Line {last.number} could be a title or a missing sample. Delete it, or fill it "
                "with NaN."
            )
        if len(last.cells) == 1 or last.separator == " " or last.is_comment or stands_apart:
            return None
    for line in above[-2:-1]:
        is_full = len(line.cells) == len(last.cells) > 1 and all(line.cells[1:])
        if is_full and line.number + 1 == last.number and not line.is_comment:
            raise ValueError(
                f"Line {line.number} and line {last.number} could each be the header. Delete one."
            )
    return last


def _starts_with_numbered_header(rows: list[Line], width: int) -> bool:
    """Whether the first row of numbers is really column names, as pandas writes by default."""
    first, *others = rows
    if not first.has_numbers or not others:
        return False
    corner, *rest = first.cells
    if _ID_HEADING.fullmatch(corner) or (_lacks_corner(first, others, width) and counts_up(rest)):
        return True
    if not corner and (counts_up(rest) or _looks_like_names(_first_column(others))):
        return True
    numbers = first.cells if is_numeral(corner) else rest
    if len(first.cells) == width and _is_numbering(numbers):
        if _is_numbering(numbers + others[0].cells[-len(numbers) :]):
            return False
        raise ValueError(
            f"Line {first.number} counts {', '.join(numbers[:3])}, ..., so it could be column "
            "names or data. Pass header=True or header=False."
        )
    return False


def _lacks_corner(heading: Line, rows: list[Line], width: int) -> bool:
    """R writes no heading above the row names."""
    return len(heading.cells) == width - 1 > 1 and _looks_like_names(_first_column(rows))


def _padded(heading: Line, rows: list[Line], width: int) -> list[str]:
    """The header, with a cell for every column."""
    if _lacks_corner(heading, rows, width):
        return ["", *heading.cells]
    if len(heading.cells) != width:
        raise ValueError(
            f"Line {heading.number} names {len(heading.cells)} columns, but the rows below fill "
            f"{width}. Give every column a name and values or, if it is a title, pass header=False."
        )
    return heading.cells


def _has_row_names(header: list[str] | None, rows: list[Line]) -> bool:
    column = _first_column(rows)
    if _are_words(column) or (header and not header[0]):
        return True
    if header and _ID_HEADING.fullmatch(header[0]) and len(set(column)) == len(column):
        return True
    only_rises = len(column) >= _RISING_ROWS and min(_steps(column), default=0) > 0
    if _is_numbering(column) or (header and only_rises):
        raise ValueError(
            f"From line {rows[0].number} the first column counts {', '.join(column[:3])}, ..., so "
            "it could be row names or data. Pass row_names=True or row_names=False."
        )
    return False


def _gaps(rows: list[Line], has_row_names: bool) -> frozenset[int]:
    columns = zip(*(row.cells[has_row_names:] for row in rows if row.cells), strict=False)
    return frozenset(n for n, cells in enumerate(columns) if MISSING.issuperset(cells))


def _first_column(rows: list[Line]) -> list[str]:
    return [row.cells[0] for row in rows if row.cells]


def _looks_like_names(column: Sequence[str]) -> bool:
    return _are_words(column) or counts_up(column)


def _are_words(column: Sequence[str]) -> bool:
    return any(map(is_word, column)) and not any(map(is_numeral, column))


def _is_numbering(cells: Sequence[str]) -> bool:
    """Whether the cells count up for longer than small counts are likely to by chance."""
    return set(_steps(cells)) == {1} and len(cells) >= (3 if "0" in cells else 4)


def _steps(cells: Sequence[str]) -> list[int]:
    """The differences between neighbours. Empty unless all are whole numbers."""
    numbers = map(int, cells) if all(map(str.isdecimal, cells)) else []
    return [after - before for before, after in itertools.pairwise(numbers)]


def _decimal_mark(rows: list[Line], has_row_names: bool) -> str:
    """A mark before exactly three digits proves nothing, since it may set off thousands."""
    separator = rows[0].separator
    if separator == ",":
        return "."
    rows = [row for row in rows if "," in row.text or "." in row.text]
    cells = [(row.number, cell) for row in rows for cell in row.cells[has_row_names:]]
    marked = [(number, cell) for number, cell in cells if "," in cell or "." in cell]
    telling = [cell for _, cell in marked if not _THOUSANDS.fullmatch(cell)]
    # Semicolons come from the countries that write a thousand as 1.000.
    if separator == ";" and marked and not telling:
        raise ValueError(
            f"Line {marked[0][0]} has {marked[0][1]!r}, which could be a fraction or thousands. "
            "Save it without thousands separators, or pass decimal='.' or decimal=','."
        )
    return "," if any(map(_DECIMAL_COMMA.fullmatch, telling)) else "."
