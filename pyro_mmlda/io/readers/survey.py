"""A quick pass over a text file, for its size and for what needs pandas's slower ways."""

import re
from dataclasses import dataclass
from typing import TextIO

import numpy as np

_LONE_RETURN = re.compile(rb"\r(?!\n)")


@dataclass
class Survey:
    n_lines: int = 0
    has_padding: bool = False
    has_tabs: bool = False
    has_lone_returns: bool = False
    has_marks: bool = False
    """Whether there is anything that could be a decimal mark."""

    @classmethod
    def of(cls, file: TextIO, separator: str) -> "Survey":
        survey = cls()
        file.seek(0)
        while block := file.buffer.read(1 << 16) + file.buffer.readline():
            n_returns = len(_LONE_RETURN.findall(block)) if b"\r" in block else 0
            n_feeds = np.count_nonzero(np.frombuffer(block, np.uint8) == ord("\n"))
            survey.n_lines += n_returns + int(n_feeds)
            survey.has_padding |= _has_spare_space(block) if separator == " " else b" " in block
            survey.has_tabs |= b"\t" in block
            survey.has_lone_returns |= n_returns > 0
            survey.has_marks |= b"." in block or (separator != "," and b"," in block)
        return survey


def _has_spare_space(lines: bytes) -> bool:
    """Whether a space follows anything but visible ASCII. Other bytes are negative as int8."""
    codes = np.frombuffer(b"\n" + lines, np.int8)
    return bool(((codes[1:] == ord(" ")) & (codes[:-1] <= ord(" "))).any())
