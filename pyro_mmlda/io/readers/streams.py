"""Opening a file that may be compressed, and passing over it without holding it."""

import bz2
import gzip
import io
import lzma
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path, PurePath
from typing import IO, Any, AnyStr, TextIO

from pyro_mmlda.io.readers.limits import check_unpacked

BLOCK = 1 << 20


def _open_zipped(path: Path) -> IO[bytes]:
    with zipfile.ZipFile(path) as archive:
        # The Finder adds a folder of its own to every archive.
        names = [name for name in archive.namelist() if not name.startswith("__MACOSX/")]
        if len(files := [name for name in names if not name.endswith("/")]) != 1:
            raise ValueError(f"It holds {len(files)} files, not one. Unzip it, and name one.")
        return archive.open(files[0])


_OPENERS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zip": _open_zipped,
}
COMPRESSIONS = tuple(_OPENERS)


def is_compressed(path: PurePath) -> bool:
    return path.suffix.lower() in _OPENERS


def unpacked_name(path: PurePath) -> PurePath:
    """`words.csv` for `words.csv.gz`, and for `words.csv` itself."""
    return PurePath(path.stem if is_compressed(path) else path.name)


def open_bytes(path: Path) -> IO[bytes]:
    if not is_compressed(path):
        return path.open("rb")
    return io.BufferedReader(_Bounded(_OPENERS[path.suffix.lower()](path)))


def open_text(path: Path, codec: str) -> TextIO:
    return io.TextIOWrapper(open_bytes(path), codec)


def blocks(file: IO[AnyStr]) -> Iterator[AnyStr]:
    """The whole file from its start, in pieces."""
    file.seek(0)
    while block := file.read(BLOCK):
        yield block


def running_count(file: TextIO, character: str) -> Iterator[int]:
    """Its occurrences so far, after each block, so that a check can stop the pass early."""
    total = 0
    for block in blocks(file):
        yield (total := total + block.count(character))


class _Bounded(io.RawIOBase):
    """Unpacked bytes, which raise once they pass a limit. A small file can unpack to any size."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._line_length = file, 0

    def readinto(self, buffer: Any) -> int:
        block = self._file.read(len(buffer))
        last_end = max(block.rfind(b"\n"), block.rfind(b"\r"))
        self._line_length = len(block) + (self._line_length if last_end < 0 else -last_end - 1)
        check_unpacked(self._file.tell(), self._line_length)
        buffer[: len(block)] = block
        return len(block)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if whence != io.SEEK_CUR:
            self._line_length = 0
        return self._file.seek(offset, whence)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def close(self) -> None:
        self._file.close()
        super().close()
