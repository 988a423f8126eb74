"""What a fit keeps of its rows so that it can go on learning."""

from dataclasses import dataclass
from typing import Any

from pyro_mmlda.data.matrices import Array
from pyro_mmlda.online.tally import Tally


@dataclass(frozen=True)
class Memory:
    """It is replaced and never changed, so copies of an engine share it."""

    tallies: dict[str, Tally]
    """By node, children first."""
    amounts: dict[str, Array]
    """By modality, the weighted tokens or real vectors behind each category's decoder."""

    def __deepcopy__(self, memo: dict[int, Any]) -> "Memory":
        return self
