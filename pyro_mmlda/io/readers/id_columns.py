"""Whether a column of numbers identifies the rows, and so is no feature."""

import itertools
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence

from pyro_mmlda.io.readers.lines import MISSING, is_numbering

_RISING_ROWS = 10
_SHUFFLED_ROWS = 10

_THING = (
    "sample|subject|subj|participant|patient|person|respondent|user|case|trial|session|run|record"
    "|row|item|object|scene|document|doc|cell|gene|obs|observation"
)
_NUMBER = "id|no|nr|num|number|idx|index|key|code|name|label|identifier"
_ID = re.compile(
    rf"(?:.* |{_THING}|[psu]|uu)?id|id (?:{_THING}|{_NUMBER}|ref)"
    rf"|(?:{_THING}) (?:no|nr|name)|.*番号"
)
_PLAIN_ID = re.compile(r"index|name|sample|row|no\.|#|unnamed: 0")
_LABELS = re.compile(
    rf"(?:{_THING})s? ?#?|(?:.* |{_THING})?(?:{_NUMBER})"
    r"|.*(?:被験者|参加者|患者|試料|検体|サンプル|試行|名前|氏名|名|連番|コード)"
)
_WORD_BREAK = re.compile(r"[\s_.\-]+|(?<=[a-z])(?=[A-Z])|(?<=[^\0-\x7f])(?=[A-Z])")


def is_id_heading(heading: str) -> bool:
    """Whether it says that its column identifies rows, as `SampleID` or `被験者番号` does."""
    return bool(_PLAIN_ID.fullmatch(heading.lower()) or _ID.fullmatch(_words(heading)))


def suggests_labels(heading: str) -> bool:
    """Whether it may say so. `subject` could also be a word that was counted."""
    return is_id_heading(heading) or bool(_LABELS.fullmatch(_words(heading)))


def looks_like_ids(columns: Sequence[Sequence[str]], header: Sequence[str] | None) -> bool:
    """Whether the first column may be identifiers, by its numbers or by its heading."""
    column, *others = columns
    if len(column) < 2 or not all(map(str.isdecimal, column)):
        return False
    if is_numbering(column) or (_is_padded(column) and not any(map(_is_padded, others))):
        return True
    numbers = [int(cell) for cell in column]
    if len(set(numbers)) < len(numbers):
        return bool(header and _repeats_as_ids(header[0], numbers))
    if _is_shuffled_numbering(numbers) or _are_long_codes(column, others):
        return True
    if not header:
        return False
    only_rises = len(numbers) >= _RISING_ROWS and numbers == sorted(numbers)
    return only_rises or suggests_labels(header[0]) or _stands_outside_series(header)


def is_stray_id_column(heading: str, column: Sequence[str]) -> bool:
    """For the later columns, where any word may be a feature, so that it takes more to tell."""
    if len(set(column)) < max(len(column), 2) or not all(map(str.isdecimal, column)):
        return False
    words = _words(heading)
    if words != "id" and _ID.fullmatch(words):
        return True
    return is_numbering(column) and suggests_labels(heading)


def _words(heading: str) -> str:
    """`SampleID`, `sample_id` and `Sample ID` all give `sample id`, in full-width letters too."""
    return _WORD_BREAK.sub(" ", unicodedata.normalize("NFKC", heading)).lower().strip()


def _is_padded(column: Sequence[str]) -> bool:
    return any(len(cell) > 1 and cell[0] == "0" and cell.isdecimal() for cell in column)


def _repeats_as_ids(heading: str, numbers: list[int]) -> bool:
    """A subject's rows stand together, or all subjects have as many. A word's counts do neither."""
    if " " in _words(heading) and is_id_heading(heading):
        return True
    n_runs, sizes = len(list(itertools.groupby(numbers))), Counter(numbers)
    is_grouped = n_runs == len(sizes) and 0 not in sizes
    is_balanced = len(set(sizes.values())) == 1
    is_regular = len(sizes) > 1 and len(numbers) > 3 and (is_grouped or is_balanced)
    return suggests_labels(heading) and (is_regular or min(numbers) >= 100)


def _is_shuffled_numbering(numbers: list[int]) -> bool:
    """Measurements that lay this close together would repeat."""
    n_pairs = len(numbers) * (len(numbers) - 1) / 2
    span = max(numbers) - min(numbers) + 1
    return len(numbers) >= _SHUFFLED_ROWS and (span == len(numbers) or n_pairs > 7 * span)


def _are_long_codes(column: Sequence[str], others: Sequence[Sequence[str]]) -> bool:
    """All of one length, and at least two digits longer than any of the counts beside them."""
    cells = [cell for other in others for cell in other if cell not in MISSING]
    if len(column) < 3 or not cells or len(set(map(len, column))) > 1:
        return False
    return all(cell.isdecimal() and len(cell) + 2 <= len(column[0]) for cell in cells)


def _stands_outside_series(header: Sequence[str]) -> bool:
    """As `animal` does in `animal, f1, f2, f3`."""
    first, *others = (re.sub(r"\d+", "0", heading) for heading in header)
    return len(others) > 1 and len(set(others)) == 1 and "0" in others[0] and "0" not in first
