"""Ranking fits on rows that none of them has seen."""

from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np
import pandas as pd
from scipy.optimize import LinearConstraint, minimize
from scipy.special import softmax

from pyro_mmlda.data.matrices import Array, refuse_values, row_totals
from pyro_mmlda.data.multimodal import MultimodalData, as_multimodal
from pyro_mmlda.data.schema import Schema
from pyro_mmlda.data.totals import RowTotals


class Scored(Protocol):
    schema_: Schema
    row_totals_: dict[str, RowTotals]

    def score_samples(self, X: Any) -> Array: ...


def compare(fits: Mapping[str, Scored], held_out: Any) -> pd.DataFrame:
    """Rank `fits`, a dict of fitted topic models, by how well they predict the rows `held_out`.

    The result is a table like that of `az.compare` in ArviZ 0.23, with the best fit first.
    `elpd` is the sum of the rows' marginal log-likelihoods and `se` its standard error. `elpd_diff`
    is the shortfall from the best fit, `dse` its standard error, and `weight` is by stacking.
    ArviZ 1 gives `elpd_diff` the opposite sign.

    Where one fit has a modality as tokens and another as counts, the tokens' score includes the
    probability of the row's total, under a distribution fitted to the training rows' totals.

    >>> compare({"small": small, "large": large}, X_test)["elpd"]  # doctest: +SKIP
    """
    data = as_multimodal(held_out)
    if not fits or len(data) < 2:
        raise ValueError(f"compare needs fits and 2 rows, but has {len(fits)} and {len(data)}.")
    for name, fit in fits.items():
        if not hasattr(fit, "score_samples") or not hasattr(fit, "schema_"):
            raise ValueError(f"{name!r} is not a fitted topic model, so it has no likelihood.")
    data = data.with_covariates({name for fit in fits.values() for name in fit.schema_.encodings})
    whole = [modality for modality in data.matrices if _needs_totals(modality, fits, data)]
    scores = pd.DataFrame({name: _scores(fit, data, whole) for name, fit in fits.items()})
    scores = scores[scores.sum().sort_values(ascending=False, kind="stable").index]
    shortfalls = scores.rsub(scores.iloc[:, 0], axis=0)
    columns = {
        "rank": range(len(fits)),
        "elpd": scores.sum(),
        "elpd_diff": shortfalls.sum(),
        "weight": _stacking_weights(scores.to_numpy()),
        "se": scores.std(ddof=0) * np.sqrt(len(data)),
        "dse": shortfalls.std(ddof=0) * np.sqrt(len(data)),
    }
    return pd.DataFrame(columns, index=scores.columns)


def _scores(fit: Scored, data: MultimodalData, whole: list[str]) -> Array:
    """Each row's, including the totals of the `whole` modalities."""
    # Each fit gets its own covariates, so that one with them can be ranked against one without.
    own = data.select(data.matrices)
    own.tables = {name: x for name, x in data.tables.items() if name in fit.schema_.encodings}
    scores = fit.score_samples(own)
    for name in (name for name in whole if fit.schema_.kinds[name] == "tokens"):
        scores = scores + fit.row_totals_[name].log_prob(data.totals(name)) * data.observed[name]
    return scores


def _needs_totals(modality: str, fits: Mapping[str, Scored], data: MultimodalData) -> bool:
    """Whether only some fits score a modality's totals. It raises if they cannot be ranked."""
    kinds = {name: fit.schema_.kinds.get(modality) for name, fit in fits.items()}
    if lacking := [name for name, kind in kinds.items() if kind is None]:
        raise ValueError(f"{lacking} did not fit {modality!r}. Leave it out of held_out.")
    if len(set(kinds.values())) == 1:
        return False
    if "real" in kinds.values():
        raise ValueError(
            f"The fits treat modality {modality!r} differently: {kinds}. Counts have a probability "
            "and real values a density, so the numbers cannot be compared. Leave that modality "
            "out of held_out."
        )
    for name, fit in fits.items():
        if kinds[name] == "tokens" and modality not in fit.row_totals_:
            raise ValueError(
                f"Ranking tokens against counts needs the training rows' totals of {modality!r}, "
                f"but {name!r} comes from a file of format 1, which lacks them. Fit it again."
            )
    if row_totals(matrix := data.matrices[modality], lambda values: values % 1).any():
        cure = (
            "Tokens can be ranked against counts only on whole numbers, which have a probability "
            "under both. Round them, or leave that modality out of held_out."
        )
        refuse_values(modality, matrix, lambda values: values % 1 != 0, cure)
    return True


def _stacking_weights(scores: Array) -> Array:
    """The mixture of the fits that predicts the rows best."""
    densities, n_fits = softmax(scores, axis=1), scores.shape[1]

    def loss_and_gradient(weights: Array) -> tuple[float, Array]:
        mixed = densities @ weights
        return -np.log(mixed).mean(), -(densities / mixed[:, None]).mean(0)

    return minimize(
        loss_and_gradient,
        np.full(n_fits, 1 / n_fits),
        method="SLSQP",
        jac=True,
        bounds=[(1e-9, 1)] * n_fits,  # At 0, a row that only this fit explains has infinite loss.
        constraints=LinearConstraint(np.ones(n_fits), 1, 1),
        tol=1e-12,
    ).x
