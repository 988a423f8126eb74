"""Refusing an option by its name."""

from collections.abc import Collection, Iterable
from numbers import Integral
from typing import Any


def check_name(role: str, name: Any, known: Iterable[str]) -> None:
    """Refuse a name that is not among the known ones."""
    known = list(known)
    if name not in known:
        raise ValueError(f"Unknown {role}: {name!r}. Use one of {known}.")


def are_distinct_names(names: Any) -> bool:
    if isinstance(names, str) or not isinstance(names, Collection):
        return False
    return all(isinstance(name, str) for name in names) and len(set(names)) == len(names)


def refuse_unused(options: Any, names: Iterable[str], reason: str) -> None:
    """Refuse these fields of a dataclass of options, unless they are left at their defaults."""
    for name in names:
        if getattr(options, name) != getattr(type(options), name):
            option = f"{type(options).__name__.lower()}.{name}"
            raise ValueError(f"{option} would have no effect, because {reason}. Leave it out.")


def positive_integer(what: str, value: Any) -> int:
    """Return `value` as an int, or refuse it by name."""
    if isinstance(value, bool) or not isinstance(value, Integral) or value < 1:
        raise ValueError(f"{what} must be a positive integer, not {value!r}.")
    return int(value)
