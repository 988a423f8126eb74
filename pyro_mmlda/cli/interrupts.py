"""Knowing of Ctrl-C although an estimator caught it, and holding it off while files move."""

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

STATUS = 130
"""The exit status by which shells know of Ctrl-C."""


class _CtrlC:
    def __init__(self) -> None:
        self._was_pressed = self._is_ignored = False
        self._last_words: Callable[[], object] | None = None

    @contextmanager
    def watched(self) -> Iterator[None]:
        self._was_pressed = self._is_ignored = False
        handler, hook = signal.getsignal(signal.SIGINT), sys.unraisablehook
        # Only the main thread gets signals, and a shell turns this one off for a background job.
        if threading.current_thread() is not threading.main_thread() or handler == signal.SIG_IGN:
            yield
            return
        signal.signal(signal.SIGINT, self._on_signal)
        # Python cannot raise out of a finalizer or a callback, and would print a traceback.
        sys.unraisablehook = lambda lost: self._was_pressed or hook(lost)
        try:
            yield
        finally:
            sys.unraisablehook = hook
            signal.signal(signal.SIGINT, handler)

    @contextmanager
    def heeded(self) -> Iterator[None]:
        """Compiled code and half-done imports turn Ctrl-C into other errors. Turn it back."""
        try:
            yield
        except Exception:
            self.raise_if_pressed()
            raise

    @contextmanager
    def fatal(self, last_words: Callable[[], object]) -> Iterator[None]:
        """For the imports, which leave nothing to tidy, and may swallow an exception or abort."""
        self._last_words = last_words
        try:
            yield
        finally:
            self._last_words = None

    def raise_if_pressed(self) -> None:
        if self._was_pressed:
            raise KeyboardInterrupt

    def ignore_from_now(self) -> None:
        """For the last steps of a command, which are quick and must not be left half done."""
        self._is_ignored = True

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        if self._last_words:
            self._last_words()
            os._exit(STATUS)
        if not self._is_ignored:
            self._was_pressed = True
            raise KeyboardInterrupt


ctrl_c = _CtrlC()
"""There is one, as a process has one handler for the signal."""
