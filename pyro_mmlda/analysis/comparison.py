"""Ranking fits on rows that none of them has seen."""

from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np
import pandas as pd
from scipy.optimize import LinearConstraint, minimize
from scipy.special import softmax

from pyro_mmlda.data.matrices import Array
from pyro_mmlda.data.multimodal import MultimodalData, as_multimodal
from pyro_mmlda.data.schema import Schema


class Scored(Protocol):
    schema_: Schema

    def score_samples(self, X: Any) -> Array: ...


def compare(fits: Mapping[str, Scored], held_out: Any) -> pd.DataFrame:
    """A table like that of `az.compare` in ArviZ 0.23, best first.

    `elpd` is the sum of the rows' marginal log-likelihoods and `se` its standard error. `elpd_diff`
    is the shortfall from the best fit, `dse` its standard error, and `weight` is by stacking.
    ArviZ 1 gives `elpd_diff` the opposite sign.
    """
    data = as_multimodal(held_out)
    if not fits or len(data) < 2:
        raise ValueError(f"compare needs fits and 2 rows, but has {len(fits)} and {len(data)}.")
    for name, fit in fits.items():
        if not hasattr(fit, "score_samples") or not hasattr(fit, "schema_"):
            raise ValueError(f"{name!r} is not a fitted topic model, so it has no likelihood.")
    data = data.with_covariates({name for fit in fits.values() for name in fit.schema_.encodings})
    _check_comparable(fits, list(data.matrices))
    scores = pd.DataFrame({name: _scores(fit, data) for name, fit in fits.items()})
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


def _scores(fit: Scored, data: MultimodalData) -> Array:
    """Each fit gets its own covariates, so that one with them can be ranked against one without."""
    own = data.select(data.matrices)
    own.tables = {name: x for name, x in data.tables.items() if name in fit.schema_.encodings}
    return fit.score_samples(own)


def _check_comparable(fits: Mapping[str, Scored], modalities: list[str]) -> None:
    for modality in modalities:
        kinds = {name: fit.schema_.kinds.get(modality) for name, fit in fits.items()}
        if lacking := [name for name, kind in kinds.items() if kind is None]:
            raise ValueError(f"{lacking} did not fit {modality!r}. Leave it out of held_out.")
        if len(set(kinds.values())) > 1:
            raise ValueError(
                f"The fits treat modality {modality!r} differently: {kinds}. Tokens are scored "
                "given their row's total, counts with it, and real values by a density, so the "
                "numbers cannot be compared. Leave that modality out of held_out."
            )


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
