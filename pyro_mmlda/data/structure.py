"""Which modalities form which concepts."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Literal

from sklearn.base import BaseEstimator

FLAT_CONCEPT = "concept"
"""The name of the only concept when an integer stands in place of `concepts`."""


class Concept(BaseEstimator):
    """A group of modalities that share one set of categories.

    `RSBMMLDA` also takes "auto" for their number.

    >>> Concept(25, ["image", "object_word"]).n_categories
    25
    """

    def __init__(self, n_categories: int | Literal["auto"], modalities: Sequence[str]) -> None:
        self.n_categories = n_categories
        self.modalities = modalities

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Concept)
            and self.n_categories == other.n_categories
            and list(self.modalities) == list(other.modalities)
        )


@dataclass(frozen=True)
class Structure:
    """The checked shape of a model. `n_topics` is None when there is no upper layer."""

    n_topics: int | None
    n_categories: dict[str, int]
    members: dict[str, list[str]]
    widths: dict[str, int]

    @classmethod
    def resolve(
        cls, concepts: Mapping[str, Concept] | int, n_topics: int | None, widths: Mapping[str, int]
    ) -> "Structure":
        """Check a user's `concepts` and `n_topics` against the modalities of the data."""
        if not isinstance(concepts, Mapping):
            if n_topics is not None:
                raise ValueError(
                    f"concepts={concepts!r} asks for a model with no upper layer, so n_topics has "
                    "no meaning. Leave it out, or pass concepts as {name: Concept(...)}."
                )
            concepts = {FLAT_CONCEPT: Concept(concepts, list(widths))}
        if not concepts:
            raise ValueError("concepts is empty. Give at least one Concept.")
        members = {name: _members(name, concept, widths) for name, concept in concepts.items()}
        used = {modality for names in members.values() for modality in names}
        if unused := [name for name in widths if name not in used]:
            raise ValueError(
                f"Modality {unused[0]!r} belongs to no concept. Add it to one, or drop it from X."
            )
        if any(concept.n_categories == "auto" for concept in concepts.values()):
            raise ValueError("Only RSBMMLDA infers a number of categories. Use it, or give one.")
        n_categories = {
            name: positive_integer(f"n_categories of concept {name!r}", concept.n_categories)
            for name, concept in concepts.items()
        }
        if n_topics is not None:
            n_topics = positive_integer("n_topics", n_topics)
        elif len(concepts) > 1:
            n_topics = max(n_categories.values())
        # The concepts fix the order, so that a fit does not depend on the order of X's keys.
        ordered = {name: widths[name] for names in members.values() for name in names}
        return cls(n_topics, n_categories, members, ordered)

    def owners(self, modality: str) -> list[str]:
        """The concepts that a modality belongs to."""
        check_name("modality", modality, self.widths)
        return [concept for concept, names in self.members.items() if modality in names]

    def category_slice(self, concept: str, modality: str) -> slice:
        """Where a concept's categories lie among those of all the modality's owners."""
        owners = self.owners(modality)
        check_name(f"concept of modality {modality!r}", concept, owners)
        first = sum(self.n_categories[name] for name in owners[: owners.index(concept)])
        return slice(first, first + self.n_categories[concept])

    def total_categories(self, modality: str) -> int:
        """The number of categories over all the modality's owners."""
        return sum(self.n_categories[concept] for concept in self.owners(modality))


def check_name(role: str, name: Any, known: Iterable[str]) -> None:
    """Refuse a name that is not among the known ones."""
    known = list(known)
    if name not in known:
        raise ValueError(f"Unknown {role}: {name!r}. Use one of {known}.")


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


def _members(name: str, concept: Concept, widths: Mapping[str, int]) -> list[str]:
    if not isinstance(name, str) or not isinstance(concept, Concept):
        raise TypeError(
            f"concepts must map names to Concept(n_categories, modalities), "
            f"but it maps {name!r} to {concept!r}."
        )
    modalities = list(concept.modalities)
    if isinstance(concept.modalities, str) or not 0 < len(modalities) == len(set(modalities)):
        raise ValueError(
            f"Concept {name!r} needs a list of distinct modality names, not {concept.modalities!r}."
        )
    for modality in modalities:
        if modality not in widths:
            raise ValueError(
                f"Concept {name!r} names modality {modality!r}, but X has only {list(widths)}. "
                "Correct the name, or add the modality to X."
            )
    return modalities
