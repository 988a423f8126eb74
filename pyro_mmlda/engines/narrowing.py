"""Fitting without the columns that no row uses, so that the cost follows the non-zeros."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import reduce

import numpy as np

from pyro_mmlda.data.batch import Batcher
from pyro_mmlda.data.matrices import Array, by_block, flat, take_rows
from pyro_mmlda.engines.amortized import AmortizedEngine
from pyro_mmlda.engines.base import Problem
from pyro_mmlda.engines.resizing import add_columns
from pyro_mmlda.start.memberships import Start

_LEAST_UNUSED = 2000


def used_columns(problem: Problem, modalities: Iterable[str]) -> dict[str, Array]:
    """For those of the modalities whose columns are mostly unused."""
    found = {}
    for name in modalities:
        if (width := problem.structure.widths[name]) < _LEAST_UNUSED:
            continue
        is_used = _are_used(problem.rows, name)
        if problem.validation is not None and name in problem.validation.data.matrices:
            is_used |= _are_used(problem.validation, name)
        if width - is_used.sum() >= max(_LEAST_UNUSED, width / 2):
            found[name] = np.flatnonzero(is_used)
    return found


def narrowed(problem: Problem, used: Mapping[str, Array]) -> Problem:
    widths = {name: len(columns) for name, columns in used.items()}
    schema = problem.rows.schema
    schema = replace(schema, shapes=schema.shapes | {name: [n] for name, n in widths.items()})

    def narrow(rows: Batcher) -> Batcher:
        # Batch by batch, since a mapped matrix may not fit in memory.
        return replace(rows, schema=schema, columns=used)

    return problem._replace(
        rows=narrow(problem.rows),
        structure=replace(problem.structure, widths=problem.structure.widths | widths),
        validation=None if problem.validation is None else narrow(problem.validation),
    )


def widen(
    engine: AmortizedEngine, problem: Problem, used: Mapping[str, Array], start: Start
) -> None:
    """Put the unused columns back. Together they have as much of the prior as the used ones."""
    engine.schema, widths = problem.rows.schema, problem.structure.widths
    engine.facts["narrowed"] = {m: {"used": x, "width": widths[m]} for m, x in used.items()}
    for name, columns in used.items():
        tokens = start.categories(name, engine.model.priors).counts().sum(1)
        add_columns(engine, name, widths[name], tokens / float(start.coverage[name]), columns)


def _are_used(rows: Batcher, modality: str) -> Array:
    x = rows.data.matrices[modality]
    return reduce(np.logical_or, by_block(x, lambda block: flat(take_rows(x, block)).sum(0) > 0))
