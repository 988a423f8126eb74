"""The libraries that only some formats need."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def needing(extra: str) -> Iterator[None]:
    """Around an import: if the library is absent, name the extra that installs it."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ImportError(
            f'Reading it needs {error.name}. Install it with: pip install "pyro-mmlda[{extra}]"'
        ) from None
