"""Modalities that the concepts declare, but that no row has had yet."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from pyro_mmlda.data.checks import are_distinct_names
from pyro_mmlda.data.multimodal import MultimodalData
from pyro_mmlda.data.structure import Concept
from pyro_mmlda.data.weights import TokensPerRow
from pyro_mmlda.models.priors import Priors


def find_awaited(concepts: Any, data: MultimodalData, has_rows: Collection[str]) -> list[str]:
    """Those that are declared and not in `has_rows`, unless that looks like a mistake.

    It is one if a concept would be left with nothing, or if `data` has a modality that no concept
    names. The checks of the fit then say what is wrong.
    """
    if not isinstance(concepts, Mapping):
        is_possible = any(name in has_rows for name in data.matrices)
        return [name for name in data.matrices if name not in has_rows and is_possible]
    stated = list(concepts.values())
    if not all(isinstance(x, Concept) and are_distinct_names(x.modalities) for x in stated):
        return []
    declared = dict.fromkeys(name for concept in stated for name in concept.modalities)
    is_left = [len(x.children) or any(name in has_rows for name in x.modalities) for x in stated]
    if not all(is_left) or data.matrices.keys() - declared:
        return []
    return [name for name in declared if name not in has_rows and name not in concepts]


def without(option: Any, modalities: Collection[str]) -> Any:
    """An estimator's option, less what it says of some modalities."""
    if not modalities:
        return option
    if isinstance(option, Concept):
        names = [name for name in option.modalities if name not in modalities]
        return Concept(option.n_categories, names, children=option.children, kind=option.kind)
    if isinstance(option, Priors):
        return replace(option, beta=without(option.beta, modalities))
    if isinstance(option, TokensPerRow):
        return TokensPerRow(without(option.lengths, modalities))
    if isinstance(option, Mapping):
        return {key: without(x, modalities) for key, x in option.items() if key not in modalities}
    return option
