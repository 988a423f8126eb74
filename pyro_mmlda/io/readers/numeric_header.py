"""Whether a first row of numbers, such as years or doses, may be the names of the columns.

No single sign proves it, and a table with no header must not be refused for a coincidence. So each
sign gives a rough chance that a row of this file's data would show it, and these are multiplied.
"""

import itertools
import math
import re
import statistics
from collections import Counter
from collections.abc import Callable, Sequence

from pyro_mmlda.io.readers.id_columns import suggests_labels
from pyro_mmlda.io.readers.lines import Line, is_word

_COINCIDENCE = 1e-3
"""The least chance that is put down to luck."""
_JUDGED_COLUMNS = 30
_YEARS = range(1900, 2101)

Row = Sequence[float]


def looks_like_a_header(first: Line, others: Sequence[Line]) -> bool:
    has_corner = not first.cells[0] or is_word(first.cells[0])
    row, *rows = (_numbers(line.cells[has_corner:][:_JUDGED_COLUMNS]) for line in (first, *others))
    rows = [other for other in rows if len(other) == len(row)]
    if len(set(row)) < 2 or not rows:
        return False
    names = [line.cells[0] for line in others if line.cells]
    chance = _chance_of_name(first.cells[0], names) if has_corner else 1.0
    chance *= _chance_of_years(row, rows)
    if len(set(row)) == len(row):  # As labels are. Most rows of counts repeat a value.
        chance *= math.prod(sign(row, rows) for sign in _SIGNS_OF_LABELS)
    return chance < _COINCIDENCE


def _numbers(cells: Sequence[str]) -> Row:
    """Empty unless every cell is a finite number."""
    try:
        numbers = [float(cell.replace(",", ".")) for cell in cells]
    except ValueError:
        return []
    return numbers if all(map(math.isfinite, numbers)) else []


def _chance_of_name(corner: str, names: Sequence[str]) -> float:
    """A heading is seldom formed like the names below it, as `country` above `Japan`."""
    if not corner or (suggests_labels(corner) and not any(map(suggests_labels, names))):
        return 0.003
    forms = set(map(_form, names))
    return 0.1 if len(names) > 1 and len(forms) == 1 and _form(corner) not in forms else 1.0


def _form(name: str) -> tuple[bool, bool]:
    return name[:1].isupper(), bool(re.search(r"\d", name))


def _chance(has_sign: Callable[[Row], bool], row: Row, rows: Sequence[Row], luck: float) -> float:
    """`luck` is its chance among unrelated numbers. It is no sign if other rows show it too."""
    return max(luck, statistics.fmean(map(has_sign, rows))) if has_sign(row) else 1.0


def _chance_of_years(row: Row, rows: Sequence[Row]) -> float:
    def are_years(numbers: Row) -> bool:
        return all(number in _YEARS for number in numbers)

    return _chance(are_years, row, rows, 0.02 ** len(row))


def _chance_of_order(row: Row, rows: Sequence[Row]) -> float:
    def is_ordered(numbers: Row) -> bool:
        return list(numbers) in (sorted(numbers), sorted(numbers, reverse=True))

    def is_evenly_spaced(numbers: Row) -> bool:
        steps = [after - before for before, after in itertools.pairwise(numbers)]
        return all(math.isclose(step, steps[0]) for step in steps)

    luck = 2 / math.factorial(len(row))
    luck_of_steps = max(3, *map(abs, row)) ** (2 - len(row))
    return min(
        _chance(is_ordered, row, rows, luck),
        _chance(is_evenly_spaced, row, rows, luck * luck_of_steps),
    )


def _chance_of_roundness(row: Row, rows: Sequence[Row]) -> float:
    """Tens above counts, whole numbers above fractions, or short fractions above counts."""

    def are_tens(numbers: Row) -> bool:
        return all(number % 10 == 0 for number in numbers)

    def are_whole(numbers: Row) -> bool:
        return all(number % 1 == 0 for number in numbers)

    n_fractions = sum(number % 1 != 0 and number == round(number, 2) for number in row)
    luck = 0.1 ** sum(number != 0 for number in row)
    return min(
        _chance(are_tens, row, rows, luck),
        _chance(are_whole, row, rows, max(luck, 0.5 ** len(rows), 0.01)),
        _chance(lambda numbers: not are_whole(numbers), row, rows, 0.1**n_fractions),
    )


def _chance_of_size(row: Row, rows: Sequence[Row]) -> float:
    """Most of its numbers dwarf every number below. One huge cell is no sign."""
    largest = max(1, *(abs(number) for other in rows for number in other))
    ratio = statistics.median_low(map(abs, row)) / largest
    return ratio**-2 / len(rows) if ratio > 3 else 1.0


def _chance_of_no_repeats(row: Row, rows: Sequence[Row]) -> float:
    """It is judged by the row with the fewest repeats, since longer documents have fewer."""
    if any(number % 1 for number in row):
        return 1.0
    n_repeats = min(sum(n - 1 for n in Counter(other).values()) for other in rows)
    return math.exp(-n_repeats / 2)


_SIGNS_OF_LABELS = (_chance_of_order, _chance_of_roundness, _chance_of_size, _chance_of_no_repeats)
