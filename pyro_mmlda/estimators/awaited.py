"""Modalities that the concepts declare, but that no row has had yet. A fit goes without them."""

import warnings
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

from pyro_mmlda.data.checks import are_distinct_names
from pyro_mmlda.data.matrices import value_range
from pyro_mmlda.data.multimodal import MultimodalData
from pyro_mmlda.data.structure import Concept
from pyro_mmlda.data.weights import TokensPerRow
from pyro_mmlda.models.likelihoods import BUILT_IN, Likelihood, LikelihoodsOption
from pyro_mmlda.models.priors import Priors

_is_more_expected = ContextVar("is_more_expected", default=False)


@contextmanager
def expecting_more() -> Iterator[None]:
    """Within it a fit is the first of several calls, so an absent modality is no surprise."""
    token = _is_more_expected.set(True)
    try:
        yield
    finally:
        _is_more_expected.reset(token)


def find_awaited(
    concepts: Any, data: MultimodalData, covariates: Collection[str], likelihoods: LikelihoodsOption
) -> list[str]:
    """None are if that looks like a mistake, which the checks of the fit will then name.

    It does if a concept would be left with nothing, or if no concept names one of the data's own.
    """
    given = [name for name in data.matrices if name not in covariates]
    stated = concepts if isinstance(concepts, Mapping) else {"": Concept(1, given)}
    if not all(
        isinstance(x, Concept) and are_distinct_names(x.modalities) for x in stated.values()
    ):
        return []
    declared = dict.fromkeys(name for concept in stated.values() for name in concept.modalities)
    seen = {*having_rows(data, likelihoods), *data.tables, *covariates}
    is_left = (len(x.children) or seen.intersection(x.modalities) for x in stated.values())
    awaited = [name for name in declared if name not in seen]
    if not all(is_left) or set(given) - set(declared) or (set(awaited) - set(given)) & set(stated):
        return []
    if awaited and not _is_more_expected.get():
        warnings.warn(
            f"No row has the modalities {awaited}, so the model goes without them until "
            "partial_fit brings some. If that is not meant, check the names and the data.",
            stacklevel=2,
        )
    return awaited


def having_rows(data: MultimodalData, likelihoods: LikelihoodsOption) -> list[str]:
    """The modalities that are observed in some row. Tokens are not, in a row of zeros."""

    def are_tokens(name: str) -> bool:
        choice = likelihoods.get(name) if isinstance(likelihoods, Mapping) else likelihoods
        if isinstance(choice, Likelihood):
            return choice.kind == "tokens"
        return BUILT_IN.get(str(choice), BUILT_IN["mixture"]).kind == "tokens"

    return [
        name
        for name, x in data.matrices.items()
        if data.observed[name].any() and (not are_tokens(name) or any(value_range(x)))
    ]


def drop_awaited(
    data: MultimodalData, awaited: Collection[str], likelihoods: LikelihoodsOption
) -> MultimodalData:
    """Without those modalities, which must be missing in every row."""
    others = [name for name in data.matrices if name not in awaited]
    present = data.select(name for name in data.matrices if name in awaited)
    for name in having_rows(present, likelihoods) if others else data.matrices:
        raise ValueError(
            f"The model has not yet learnt from any row of modality {name!r}. Leave it out of X, "
            "or first pass some to partial_fit."
        )
    return data.select(others)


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
        # A concept may have the name of a modality.
        kept = (key for key, x in option.items() if isinstance(x, Concept) or key not in modalities)
        return {key: without(option[key], modalities) for key in kept}
    return option
