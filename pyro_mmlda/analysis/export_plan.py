"""Which groups and how many draws an export has, so that it stays within memory."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from pyro_mmlda.data.checks import check_name

GROUPS = (
    "posterior",
    "prior",
    "posterior_predictive",
    "log_likelihood",
    "observed_data",
    "sample_stats",
)
MAX_BYTES = 2 << 30
_OPTIONAL = ("prior", "observed_data", "posterior_predictive")
"""The large groups that a default export can do without, in the order in which they get room."""
_LEAST_DRAWS = 50
"""Over all chains. Fewer would leave almost none outside a 90% interval."""


class Footprint(NamedTuple):
    """The bytes that one draw takes, for all rows."""

    latents: float
    observations: float

    def of(self, groups: Iterable[str], n_draws: int) -> dict[str, float]:
        sizes = {
            "posterior": n_draws * self.latents,
            "prior": n_draws * self.latents,
            "posterior_predictive": n_draws * self.observations,
            "observed_data": self.observations,
        }
        # The posterior's draws are made whether they are exported or not.
        return {group: size for group, size in sizes.items() if group in {"posterior", *groups}}

    def total(self, groups: Iterable[str], n_draws: int) -> float:
        return sum(self.of(groups, n_draws).values())


@dataclass(frozen=True)
class Plan:
    """What an export is to hold. Only what the user has left open may be cut."""

    groups: tuple[str, ...]
    groups_are_named: bool
    notes: Mapping[str, str]
    """What it lacks and why, as attributes for the result."""

    @classmethod
    def of(cls, groups: Iterable[str] | None) -> Self:
        chosen = GROUPS if groups is None else [groups] if isinstance(groups, str) else list(groups)
        if not chosen:
            raise ValueError(f"groups is empty. Name some of {list(GROUPS)}, or pass None for all.")
        for group in chosen:
            check_name("group", group, GROUPS)
        return cls(tuple(chosen), groups is not None, {})

    def without(self, group: str, reason: str) -> Self:
        if group not in self.groups:
            return self
        kept = tuple(name for name in self.groups if name != group)
        return replace(self, groups=kept, notes={**self.notes, f"left_out_{group}": reason})

    def noting(self, **notes: str) -> Self:
        return replace(self, notes={**self.notes, **notes})

    def affordable_draws(self, footprint: Footprint, usual: int, max_bytes: int) -> int:
        """How many of the `usual` draws to make, over all chains."""
        if footprint.total(self.groups, usual) <= max_bytes:
            return usual
        # Draws are given up for the prior or a named group, and not for copies of the data.
        groups = self.groups if self.groups_are_named else ["prior"]
        fixed = footprint.total(groups, 0)
        fitting = (_room(max_bytes) - fixed) / (footprint.total(groups, 1) - fixed)
        return min(usual, max(_LEAST_DRAWS, int(fitting)))

    def within(self, footprint: Footprint, n_draws: int, max_bytes: int) -> Self:
        """Without the default groups for which there is no room. It refuses what is still over."""
        sizes = footprint.of(self.groups, n_draws)
        if sum(sizes.values()) <= max_bytes:
            return self
        if self.groups_are_named or sizes["posterior"] > max_bytes:
            parts = ", ".join(f"{group} {_megabytes(n)}" for group, n in sizes.items() if n)
            raise MemoryError(
                f"This export takes {_megabytes(sum(sizes.values()))} ({parts}) with {n_draws} "
                f"draws, over max_bytes={max_bytes}. Ask for fewer groups, rows or draws, or "
                "raise max_bytes."
            )
        plan, room = self, _room(max_bytes) - sizes["posterior"]
        for group in (group for group in _OPTIONAL if group in sizes):
            if sizes[group] <= room:
                room -= sizes[group]
            else:
                plan = plan.without(
                    group,
                    f"It would take {_megabytes(sizes[group])}, for which max_bytes={max_bytes} "
                    "leaves no room. Name it in groups, with fewer rows or draws if need be.",
                )
        return plan


def _room(max_bytes: int) -> float:
    """What an export that must be cut aims at, since making it takes about as much again."""
    return max_bytes / 2


def _megabytes(n_bytes: float) -> str:
    return f"{n_bytes / 1e6:,.0f} MB"
