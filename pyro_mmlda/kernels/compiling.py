"""Compiling a kernel with Numba."""

import contextlib
from collections.abc import Callable
from typing import Any

import numba


def kernel(function: Callable[..., Any]) -> Any:
    """Compile on first use, and keep the result on disk if any cache folder can be written."""
    compiled = numba.njit(function, nogil=True, fastmath=True)
    # The second kind is from NUMBA_DISABLE_JIT, which leaves a plain function.
    with contextlib.suppress(RuntimeError, AttributeError):
        compiled.enable_caching()
    return compiled
