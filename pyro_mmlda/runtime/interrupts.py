"""Ctrl-C, which Python would raise anywhere: in half an update, or inside a compiled kernel."""

import signal
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from sklearn.exceptions import ConvergenceWarning


class _Request:
    """A signal handler that notes the first Ctrl-C, and raises at the second."""

    def __init__(self) -> None:
        self.made = self.answered = False

    def __call__(self, *_: Any) -> None:
        if self.made:
            raise KeyboardInterrupt
        self.made = True


@contextmanager
def as_request() -> Iterator[None]:
    """Make Ctrl-C a request to stop, which loops look for between their steps.

    A handler that the user's program has installed stays in place.
    """
    if _handler() is not signal.default_int_handler:
        yield
        return
    with _handled_by(request := _Request()):
        yield
    if request.made and not request.answered:
        warnings.warn("Interrupted after training had ended. The model is whole.", stacklevel=3)


def is_requested() -> bool:
    return isinstance(request := _handler(), _Request) and request.made


def answer(position: str) -> None:
    """Tell the user where training has stopped."""
    if isinstance(request := _handler(), _Request):
        request.answered = True
    message = f"Interrupted {position}. The model is usable, but not converged."
    warnings.warn(message, ConvergenceWarning, stacklevel=2)


@contextmanager
def held_back() -> Iterator[None]:
    """Deliver Ctrl-C only once the block has ended."""
    handler, arrived = _handler(), []
    if not callable(handler):
        yield
        return
    try:
        with _handled_by(lambda *arguments: arrived.append(arguments)):
            yield
    finally:
        for arguments in arrived:
            handler(*arguments)


def _handler() -> Any:
    """None in any thread but the main one, since no other is interrupted."""
    is_main = threading.current_thread() is threading.main_thread()
    return signal.getsignal(signal.SIGINT) if is_main else None


@contextmanager
def _handled_by(handler: Callable[..., Any]) -> Iterator[None]:
    earlier = signal.getsignal(signal.SIGINT)
    try:
        signal.signal(signal.SIGINT, handler)
        yield
    finally:
        signal.signal(signal.SIGINT, earlier)
