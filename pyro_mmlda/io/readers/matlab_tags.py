"""Checking a MATLAB file of version 5 to 7 before SciPy loads it.

SciPy trusts the tags that give each element's type and size. It takes whatever memory they ask for,
and an unknown type crashes the process. So they are first visited here, in the order that it uses.
"""

import math
import struct
import zlib
from pathlib import Path

from pyro_mmlda.io.readers.limits import check_shape, check_values

_HEADER_BYTES, _TAG_BYTES = 128, 8
# Types of elements.
_MATRIX, _COMPRESSED = 14, 15
_PLAIN_TYPES = {1, 2, 3, 4, 5, 6, 7, 9, 12, 13, 16, 17, 18}
# Classes of arrays, and a flag.
_CELL, _STRUCT, _OBJECT, _CHAR, _SPARSE, _FUNCTION, _OPAQUE = 1, 2, 3, 4, 5, 16, 17
_COMPLEX = 0x800


def check_tags(path: Path) -> None:
    n_bytes, end = 0, path.stat().st_size
    with path.open("rb") as file:
        order = "<" if file.read(_HEADER_BYTES).endswith(b"IM") else ">"
        while n_left := end - file.tell():
            kind, size = struct.unpack(f"{order}II", file.read(_TAG_BYTES).ljust(_TAG_BYTES))
            if kind not in (_MATRIX, _COMPRESSED):
                raise ValueError(
                    f"It is damaged: it ends in {n_left:,} stray bytes that are not a MATLAB "
                    "variable. Copy or save it again."
                )
            check_values((n_bytes + min(size, n_left)) // 8)
            content = file.read(min(size, n_left))
            try:
                if kind == _COMPRESSED:
                    stream = zlib.decompressobj()
                    _, size = struct.unpack(f"{order}II", stream.decompress(content, _TAG_BYTES))
                    check_values((n_bytes + size) // 8)
                    # To zlib, a length of 0 means no limit.
                    content = stream.decompress(stream.unconsumed_tail, max(size, 1))
                _Variable(content, order).check_array()
            except (struct.error, zlib.error, _Garbled):
                raise ValueError(
                    f"It is damaged: the variable at byte {end - n_left:,} is cut short or "
                    "garbled. Copy or save it again."
                ) from None
            n_bytes += len(content)


class _Garbled(Exception):
    pass


class _Variable:
    """A position in one variable's bytes."""

    def __init__(self, content: bytes, order: str) -> None:
        self._content, self._order, self._position = memoryview(content), order, 0

    def check_array(self) -> None:
        _, _, flags, _ = self._words(4)
        kind = flags & 0xFF
        if kind == _OPAQUE:
            self._skip(3)  # Its name, its type system and its class.
            self._check_children(1)
            return
        shape = self._integers()
        if len(shape) < 2 or min(shape) < 0:
            raise _Garbled
        check_shape(shape, n_stored=0 if kind == _SPARSE else None)
        self._skip(2 if kind == _OBJECT else 1)  # Its name, and an object's class.
        if kind in (_STRUCT, _OBJECT):
            lengths, names = self._integers(), self._element()
            if len(lengths) != 1 or lengths[0] < 1:
                raise _Garbled
            self._check_children(math.prod(shape) * (len(names) // lengths[0]))
        elif kind in (_CELL, _FUNCTION):
            self._check_children(math.prod(shape) if kind == _CELL else 1)
        else:
            has_imaginary_part = bool(flags & _COMPLEX) and kind != _CHAR
            self._skip((3 if kind == _SPARSE else 1) + has_imaginary_part)

    def _check_children(self, n_children: int) -> None:
        for _ in range(n_children):
            kind, size = self._words(2)
            if kind != _MATRIX:
                raise _Garbled
            if size:
                self.check_array()

    def _words(self, count: int) -> tuple[int, ...]:
        words = struct.unpack_from(f"{self._order}{count}I", self._content, self._position)
        self._position += 4 * count
        return words

    def _element(self) -> memoryview:
        kind, size = self._words(2)
        if kind >> 16:  # Up to four bytes lie within the tag itself.
            kind, size, start = kind & 0xFFFF, kind >> 16, self._position - 4
        else:
            start = self._position
            self._position += size + -size % 8
        if kind not in _PLAIN_TYPES or start + size > len(self._content):
            raise _Garbled
        return self._content[start : start + size]

    def _integers(self) -> tuple[int, ...]:
        element = self._element()
        return struct.unpack(f"{self._order}{len(element) // 4}i", element)

    def _skip(self, n_elements: int) -> None:
        for _ in range(n_elements):
            self._element()
