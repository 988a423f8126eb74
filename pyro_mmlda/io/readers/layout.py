"""Working out, from its first lines, how a table is laid out."""

import itertools
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TextIO

from pyro_mmlda.io.readers.decimal_mark import decimal_mark, refuse_comma_in_both_roles
from pyro_mmlda.io.readers.id_columns import is_id_heading, is_stray_id_column, looks_like_ids
from pyro_mmlda.io.readers.limits import MAX_SIDE, check_shape, check_values
from pyro_mmlda.io.readers.lines import (
    Line,
    counts_up,
    is_numbering,
    is_numeral,
    is_word,
    with_truths,
)
from pyro_mmlda.io.readers.numeric_header import looks_like_a_header
from pyro_mmlda.io.readers.options import Options
from pyro_mmlda.io.readers.streams import running_count

SAMPLE_LINES = 40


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

    @classmethod
    def of(cls, file: TextIO, options: Options, separators: Sequence[str]) -> "Layout":
        lines = _first_lines(file, separators)
        widths = [len(line.cells) for line in lines if line.has_numbers]
        if not widths:
            raise ValueError(
                f"Its first {SAMPLE_LINES} lines hold no row of numbers separated by tabs, "
                "semicolons, commas or spaces."
            )
        width = max(statistics.multimode(widths))
        header, rows = _header_and_rows(lines, width, options.header)
        named = bool(
            _has_row_names(header, rows) if options.row_names is None else options.row_names
        )
        if header:
            _refuse_stray_ids(header, rows)
        separator = rows[0].separator
        if options.decimal == "," and header is None:
            refuse_comma_in_both_roles(rows)
        decimal = options.decimal or decimal_mark(file, rows, named)
        n_separators = 0 if separator == " " else max(row.text.count(separator) for row in rows)
        n_fields = max(width, n_separators) + 1
        return cls(separator, decimal, rows[0], width, n_fields, header, named)


def _first_lines(file: TextIO, separators: Sequence[str]) -> list[Line]:
    """Split by the separator under which the most lines are rows of numbers."""
    sample = _sample(file)
    for number, text in sample:
        if text.count('"') % 2:
            raise ValueError(f"Line {number} leaves a quote open. Keep each name on one line.")
    readings = [with_truths([Line(*line, mark) for line in sample]) for mark in separators]
    return max(readings, key=lambda lines: sum(len(x.cells) > 1 and x.has_numbers for x in lines))


def _sample(file: TextIO) -> list[tuple[int, str]]:
    """The first filled lines by number, once the file's size is known to be within the limits."""
    numbered = enumerate(itertools.islice(file, MAX_SIDE), 1)
    filled = ((number, text) for number, text in numbered if text.strip(" \n"))
    sample, widths = [], []
    for number, text in itertools.islice(filled, SAMPLE_LINES):
        sample.append((number, text))
        widths.append(max(len(text.split()), *(text.count(mark) + 1 for mark in "\t;,")))
        check_values(sum(widths))
    for n_lines in running_count(file, "\n"):
        check_shape((n_lines, statistics.median_high(widths or [0])))
    return sample


def _header_and_rows(
    lines: list[Line], width: int, has_header: bool | None
) -> tuple[list[str] | None, list[Line]]:
    above, rows = _split_at_numbers(lines, width)
    heading = _worded_header(above, rows, width) if has_header in (None, True) else None
    if heading is None:
        if above:  # A spreadsheet writes the gap under a title as bare separators.
            rows = list(itertools.dropwhile(lambda line: not line.cells, rows))
        if has_header or (has_header is None and _starts_with_numbered_header(rows, width)):
            heading, *rows = rows
    if not any(row.cells for row in rows):
        raise ValueError("It has a header, but no rows.")
    return None if heading is None else _padded(heading, rows, width), rows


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
    (corner, *rest), names = first.cells, _first_column(others)
    if is_id_heading(corner) and not (_are_words(names) and any(map(is_id_heading, names))):
        return True
    if _lacks_corner(first, others, width):
        return counts_up(rest) or (is_numeral(corner) and _are_words(names))
    if not corner and (counts_up(rest) or _looks_like_names(names)):
        return True
    numbers = first.cells if is_numeral(corner) else rest
    if len(first.cells) != width or is_numbering(numbers + others[0].cells[-len(numbers) :]):
        return False
    if is_numbering(numbers) or looks_like_a_header(first, others):
        raise ValueError(
            f"Line {first.number} has {', '.join(first.cells[:4])}, ..., which could be column "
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
    if header and is_id_heading(header[0]) and len(set(column)) == len(column):
        return True
    if looks_like_ids(_columns(rows), header):
        raise ValueError(
            f"From line {rows[0].number} the first column has {', '.join(column[:3])}, ..., which "
            "could be row names or data. Pass row_names=True or row_names=False."
        )
    return False


def _refuse_stray_ids(header: list[str], rows: list[Line]) -> None:
    for heading, column in zip(header[1:], _columns(rows)[1:], strict=False):
        if is_stray_id_column(heading, column):
            raise ValueError(
                f"From line {rows[0].number}, column {heading!r} looks like row names, which only "
                "the first column may hold. Move, delete or rename it."
            )


def _columns(rows: list[Line]) -> list[tuple[str, ...]]:
    return list(itertools.zip_longest(*(row.cells for row in rows if row.cells), fillvalue=""))


def _first_column(rows: list[Line]) -> list[str]:
    return [row.cells[0] for row in rows if row.cells]


def _looks_like_names(column: Sequence[str]) -> bool:
    return _are_words(column) or counts_up(column)


def _are_words(column: Sequence[str]) -> bool:
    return any(map(is_word, column)) and not any(map(is_numeral, column))
