"""Sharing a chain's work among threads, whose kernels do not hold Python's lock."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from pyro_mmlda.runtime import interrupts

Part = TypeVar("Part")
Result = TypeVar("Result")


def in_threads(work: Callable[[Part], Result], parts: Sequence[Part], most: int) -> list[Result]:
    # Numba runs Python code to unpack a generator, and crashes if that code raises.
    with interrupts.held_back():
        if min(most, len(parts)) == 1:
            return list(map(work, parts))
        with ThreadPoolExecutor(most) as pool:
            return list(pool.map(work, parts))
