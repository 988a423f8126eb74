"""The model's graph: a tree of nodes, with modalities as its leaves."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, TypeAlias, get_args

from sklearn.base import BaseEstimator

from pyro_mmlda.data.checks import are_distinct_names, check_name, positive_integer

ConceptKind: TypeAlias = Literal["auto", "classes", "parts"]

TOPICS = ""
"""The name of the node above the root concepts. It is the one name that no concept may have."""
FLAT_CONCEPT = "concept"
"""The name of the only concept when an integer stands in place of `concepts`."""


class Concept(BaseEstimator):
    """One set of categories, which explains some modalities, some other concepts, or both.

    Args:
        n_categories: Their number. `RSBMMLDA` also takes "auto", and then finds it.
        modalities: The names of the entries of `X` that it explains.
        children: The names of the concepts that it explains.
        kind: With "classes" each row is of one category. With "parts" a row mixes several, as a
            text mixes topics. With "auto" the data decides.

    >>> concepts = {
    ...     "object": Concept(25, ["image"]),
    ...     "motion": Concept(17, ["angles"], kind="classes"),
    ...     "action": Concept(12, ["speech"], children=["object", "motion"]),
    ... }
    """

    def __init__(
        self,
        n_categories: int | Literal["auto"],
        modalities: Sequence[str] = (),
        *,
        children: Sequence[str] = (),
        kind: ConceptKind = "auto",
    ) -> None:
        self.n_categories = n_categories
        self.modalities = modalities
        self.children = children
        self.kind = kind

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Concept) and self._parts() == other._parts()

    def _parts(self) -> tuple[Any, ...]:
        return self.n_categories, list(self.modalities), list(self.children), self.kind


@dataclass(frozen=True)
class Structure:
    """The checked graph. Its nodes are the concepts and, if `n_topics` is not None, the topics."""

    n_topics: int | None
    n_categories: dict[str, int]
    members: dict[str, list[str]]
    """Each concept's modalities."""
    widths: dict[str, int]
    parent_concepts: dict[str, str] = field(default_factory=dict)
    automatic: list[str] = field(default_factory=list)
    """The nodes whose size is found from the data, and is 1 until then."""
    kinds: dict[str, str] = field(default_factory=dict)
    """Those of the concepts that state theirs."""

    @classmethod
    def resolve(
        cls, concepts: Any, n_topics: int | str | None, widths: Mapping[str, int], grows: bool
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
        members = {name: _members(name, concepts, widths) for name in concepts}
        parents = _parents(concepts)
        # The concepts fix the order, so that a fit does not depend on the order of X's keys.
        ordered = {name: widths[name] for names in members.values() for name in names}
        if unused := [name for name in widths if name not in ordered]:
            raise ValueError(
                f"Modality {unused[0]!r} belongs to no concept. Add it to one, or drop it from X."
            )
        automatic = [name for name, concept in concepts.items() if concept.n_categories == "auto"]
        if automatic and not grows:
            raise ValueError("Only RSBMMLDA infers a number of categories. Use it, or give one.")
        sizes = dict.fromkeys(concepts, 1) | {
            name: positive_integer(f"n_categories of concept {name!r}", concept.n_categories)
            for name, concept in concepts.items()
            if name not in automatic
        }
        root_sizes = [size for name, size in sizes.items() if name not in parents]
        size = None if n_topics is None else positive_integer("n_topics", n_topics)
        if size is None and len(root_sizes) > 1:
            size = 1 if grows else max(root_sizes)
        automatic += [TOPICS] * (grows and bool(size))
        kinds = {name: concept.kind for name, concept in concepts.items() if concept.kind != "auto"}
        return cls(size, sizes, members, ordered, parents, automatic, kinds)

    @cached_property
    def parents(self) -> dict[str, str]:
        """The parent of every node but the top one."""
        roots = dict.fromkeys(self.members if self.n_topics else (), TOPICS)
        return roots | self.parent_concepts

    @cached_property
    def top(self) -> str:
        return next((name for name in self.members if name not in self.parents), TOPICS)

    @cached_property
    def children(self) -> dict[str, list[str]]:
        """Those of every node, level by level from the top."""
        nodes, children = [self.top], {}
        for node in nodes:
            children[node] = [name for name in self.members if self.parents.get(name) == node]
            nodes += children[node]
        return children

    @cached_property
    def sizes(self) -> dict[str, int]:
        """Those of every node, level by level from the top."""
        return {node: self.n_categories.get(node, self.n_topics or 0) for node in self.children}

    def node(self, concept: str | None) -> str:
        """The node that a user's `concept` argument means. None is the top one."""
        if concept is None:
            return self.top
        check_name("concept", concept, self.members)
        return concept

    def lineage(self, node: str) -> list[str]:
        """A node, its parent, and so on to the top."""
        return [node, *(self.lineage(self.parents[node]) if node in self.parents else [])]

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


def _members(name: str, concepts: Mapping[str, Concept], widths: Mapping[str, int]) -> list[str]:
    concept = concepts[name]
    if not isinstance(name, str) or name == TOPICS or not isinstance(concept, Concept):
        raise TypeError(
            f"concepts must map names to Concept(n_categories, modalities), "
            f"but it maps {name!r} to {concept!r}."
        )
    check_name(f"kind of concept {name!r}", concept.kind, get_args(ConceptKind))
    for role, names in ("modality", concept.modalities), ("child", concept.children):
        if not are_distinct_names(names):
            raise ValueError(
                f"Concept {name!r} needs a list of distinct {role} names, not {names!r}. "
                f"Each is a key of {'concepts' if role == 'child' else 'X'}."
            )
    if not len(concept.modalities) and not len(concept.children):
        raise ValueError(f"Concept {name!r} explains nothing. Give it modalities or children.")
    for modality in concept.modalities:
        if modality not in widths and modality in concepts.keys() - {name}:
            raise ValueError(
                f"Concept {name!r} names {modality!r} as a modality, but that is a concept. "
                f"Pass it as children=[{modality!r}]."
            )
        if modality not in widths:
            raise ValueError(
                f"Concept {name!r} names modality {modality!r}, but X has only {list(widths)}. "
                "Correct the name, or add the modality to X."
            )
    return list(concept.modalities)


def _parents(concepts: Mapping[str, Concept]) -> dict[str, str]:
    parents: dict[str, str] = {}
    for name, concept in concepts.items():
        for child in concept.children:
            check_name(f"child of concept {name!r}", child, concepts)
            if parents.setdefault(child, name) != name:
                raise ValueError(
                    f"Concept {child!r} has two parents, {parents[child]!r} and {name!r}. Keep "
                    "one. Concepts may share a modality, but not a child."
                )
    for name in parents:
        path = [name]
        while path[-1] in parents and path.count(path[-1]) == 1:
            path.append(parents[path[-1]])
        if path[-1] == name:
            cycle = " > ".join(map(repr, reversed(path)))
            raise ValueError(f"The concepts form a cycle: {cycle}. Remove one of those children.")
    return parents
