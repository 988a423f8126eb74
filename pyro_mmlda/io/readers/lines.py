"""One line of delimited text, and what its cells look like."""

import csv
import itertools
import re
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TextIO

SEPARATORS = ("\t", ";", ",", " ")
"""In order of trust: a comma may be a decimal mark, and a space may be part of a name."""
MISSING = frozenset({"", "NaN", "nan", "-nan", "NAN", "NA", "N/A", "n/a", "#N/A", "NULL", "null"})
TRUTHS = {"True": "1", "TRUE": "1", "true": "1", "False": "0", "FALSE": "0", "false": "0"}

_JUDGED_CELLS = 64
# Looser than any parser, so that a row of oddly written numbers is refused as a bad row of data
# and never taken for a header.
_NUMERAL = re.compile(r"(?i)[-+\N{MINUS SIGN}]?(?:[.,]?\d[\d.,'\s]*(?:e[-+]?\d+)?%?|inf(?:inity)?)")


def is_numeral(cell: str) -> bool:
    return bool(_NUMERAL.fullmatch(cell))


def is_word(cell: str) -> bool:
    return cell not in MISSING and not is_numeral(cell)


def counts_up(cells: Sequence[str]) -> bool:
    """Whether the cells are 0, 1, 2, ... or 1, 2, 3, ..., as automatic labels are."""
    return any(all(cell == str(n) for n, cell in enumerate(cells, first)) for first in (0, 1))


def is_numbering(cells: Sequence[str]) -> bool:
    """Whether the cells count up for longer than small counts are likely to by chance."""
    if len(cells) < (3 if "0" in cells else 4) or not all(map(str.isdecimal, cells)):
        return False
    return all(int(after) - int(before) == 1 for before, after in itertools.pairwise(cells))


@dataclass(frozen=True)
class Line:
    number: int
    text: str
    separator: str
    has_truths: bool = False
    """Whether True and False are values in this file, and not words."""

    @property
    def is_comment(self) -> bool:
        return self.text.startswith(("# ", "% "))

    @cached_property
    def cells(self) -> list[str]:
        """Up to the last one with anything in it, since trailing separators mean nothing."""
        cells = self._split()
        if not self.has_truths:
            return cells
        values = [TRUTHS.get(cell, cell) for cell in cells]
        return cells if any(map(is_word, values[1:])) else values

    def _split(self) -> list[str]:
        text = self.text[2:] if self.is_comment else self.text
        if self.separator == " ":
            text = text.replace("\t", " ").strip()
        elif self.separator not in text and '"' not in text:
            return [text.strip()] if text.strip() else []  # It may pass csv's limit on a cell.
        row = next(csv.reader([text], delimiter=self.separator, skipinitialspace=True))
        cells = list(map(str.strip, row))
        while cells and not cells[-1]:
            cells.pop()
        return cells

    @property
    def is_lone_name(self) -> bool:
        """Whether it is one cell, and then empty ones."""
        return len(self.cells) == 1 and self.separator != " " and self.separator in self.text

    @cached_property
    def has_numbers(self) -> bool:
        """Whether it is mostly numbers, apart from a name at its start."""
        spread = self.cells[:: 1 + len(self.cells) // _JUDGED_CELLS]
        n_numerals, n_words = sum(map(is_numeral, spread)), sum(map(is_word, spread[1:]))
        return not self.is_comment and n_numerals >= max(n_words, 1)

    @property
    def is_prose(self) -> bool:
        """Whether it could be a title or a header. A row of one filler, such as "-", could not."""
        if self.is_comment or len(self.cells) == 1:
            return self.is_comment or is_word(self.cells[0])
        rest = self.cells[1:]
        is_filler = len(set(rest)) == 1 and not any(map(str.isalnum, rest[0]))
        return not self.has_numbers and not is_filler and any(map(is_word, rest))


def with_truths(lines: list[Line]) -> list[Line]:
    """The lines with True and False as values, unless those only name a column or a row."""
    rows = [line.cells for line in lines if line.cells]
    inside = [not TRUTHS.keys().isdisjoint(row[1:]) for row in rows]
    leading = list(itertools.dropwhile(lambda cell: cell not in TRUTHS, (row[0] for row in rows)))
    known = [cell for cell in leading if cell not in MISSING]
    fill_first_column = len(known) > max(1, len(rows) // 3) and TRUTHS.keys() >= set(known)
    if sum(inside) > 1 or any(inside[-1:]) or fill_first_column:
        return [replace(line, has_truths=True) for line in lines]
    return lines


def lines_from(file: TextIO, first: Line, rows: Container[int] | None = None) -> Iterator[Line]:
    """The file's lines from this one on, or those of them at the given distances from it."""
    file.seek(0)
    for number, text in enumerate(file, 1):
        if number >= first.number and (rows is None or number - first.number in rows):
            yield Line(number, text, first.separator, first.has_truths)
