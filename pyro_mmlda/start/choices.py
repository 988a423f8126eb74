"""What the data has decided, for `start_`."""

from dataclasses import dataclass
from typing import Any

from pyro_mmlda.data.structure import Structure


@dataclass(frozen=True)
class Choice:
    value: Any
    reason: str


def stated_kinds(structure: Structure) -> dict[str, Choice]:
    return {name: Choice(kind, "The concept states it.") for name, kind in structure.kinds.items()}
