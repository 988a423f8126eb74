"""Whether chains have converged, judged by what no numbering of the categories changes.

R-hat and the effective sample size are the rank-normalised ones of Vehtari et al. (2021), which
Stan and ArviZ use. Pyro's are not, and so fail on probabilities that are mostly near 0.
"""

import math

import numpy as np
import pandas as pd
from scipy import fft, special, stats

from pyro_mmlda.data.matrices import Array
from pyro_mmlda.mcmc.sampling import Draws
from pyro_mmlda.models import sites
from pyro_mmlda.models.dirichlet import DirichletModel

GOOD_R_HAT = 1.05
GOOD_ESS = 100
GOOD_LOW_ESS = 50
"""About what the R-hat implies. With less, a good R-hat would be luck."""
GOOD_SHARE = 0.95
"""Among thousands of entries a few look bad by chance, however well the chains mix."""
_MAX_ENTRIES = 4000
_FEWEST_DRAWS = 4


def diagnose(draws: Draws, model: DirichletModel) -> pd.DataFrame:
    """A row for each modality's `psi phi` and for each statistic, from draws that are matched."""
    site = sites.top_features if model.structure.parents else sites.components
    quantities = {site(m): x for m, x in model.features(draws.latents).items()} | draws.stats
    rows = {}
    for name, values in quantities.items():
        entries = values.reshape(*draws.shape, -1).numpy()
        # They need not be random, but a regular stride could meet the same few features.
        chosen = np.random.default_rng(0).permutation(entries.shape[2])[:_MAX_ENTRIES]
        r_hat, ess = r_hat_and_ess(entries[..., chosen].astype(float))
        rows[name] = {
            "r_hat": np.quantile(r_hat, GOOD_SHARE, method="higher"),
            "worst_r_hat": r_hat.max(),
            "ess": np.median(ess),
            "low_ess": np.quantile(ess, 1 - GOOD_SHARE, method="lower"),
        }
    table = pd.DataFrame.from_dict(rows, orient="index").rename_axis("quantity")
    return table.assign(converged=(table["r_hat"] <= GOOD_R_HAT) & (ess_reached(table) >= 1))


def ess_reached(table: pd.DataFrame) -> pd.Series:
    """The share of the wanted effective draws that each quantity has."""
    return (table["ess"] / GOOD_ESS).clip(upper=table["low_ess"] / GOOD_LOW_ESS)


def describe_failure(table: pd.DataFrame) -> str:
    r_hat, poorest = table["r_hat"], table.loc[ess_reached(table).idxmin()]
    return (
        f"{GOOD_SHARE:.0%} of the entries of {r_hat.idxmax()} have an R-hat of at most "
        f"{r_hat.max():.3f} (wanted: {GOOD_R_HAT}). The effective sample size (ESS) of "
        f"{poorest.name} is {poorest['ess']:.0f} at the median (wanted: {GOOD_ESS}), and at least "
        f"{poorest['low_ess']:.0f} for {GOOD_SHARE:.0%} (wanted: {GOOD_LOW_ESS})."
    )


def r_hat_and_ess(x: Array) -> tuple[Array, Array]:
    """Those of each entry of (chains, draws, entries). Too few draws give infinity and 0."""
    if x.shape[1] < _FEWEST_DRAWS:
        return np.full(x.shape[2], np.inf), np.zeros(x.shape[2])
    half = x.shape[1] // 2
    halves = np.concatenate([x[:, :half], x[:, -half:]]).transpose(2, 0, 1).copy()
    bulk = _normal_scores(halves)
    tails = _normal_scores(abs(halves - np.median(halves, (1, 2), keepdims=True)))
    with np.errstate(divide="ignore", invalid="ignore"):
        r_hat, ess = np.fmax(_r_hat(bulk), _r_hat(tails)), _ess(bulk)
    is_constant = np.ptp(halves, axis=(1, 2)) == 0
    return np.where(is_constant, 1.0, r_hat), np.where(is_constant, halves[0].size, ess)


def _normal_scores(x: Array) -> Array:
    """Like the functions below, it takes (entries, chains, draws)."""
    ranks = stats.rankdata(x.reshape(len(x), -1), axis=1)
    return special.ndtri((ranks - 3 / 8) / (ranks.shape[1] + 1 / 4)).reshape(x.shape)


def _variances(x: Array) -> tuple[Array, Array]:
    """Within a chain, and over all chains."""
    return x.var(2, ddof=1).mean(1), x.var(2).mean(1) + x.mean(2).var(1, ddof=1)


def _r_hat(x: Array) -> Array:
    within, overall = _variances(x)
    return np.sqrt(overall / within)


def _ess(x: Array) -> Array:
    (within, overall), n_draws, n_all = _variances(x), x.shape[2], x[0].size
    padded = fft.next_fast_len(2 * n_draws, real=True)
    power = abs(fft.rfft(x - x.mean(2, keepdims=True), padded)) ** 2
    covariances = fft.irfft(power.mean(1), padded)[:, : n_draws // 2 * 2] / n_draws
    correlations = 1 - (within[:, None] - covariances) / overall[:, None]
    correlations[:, 0] = 1
    # Geyer's estimate: the sums of neighbouring lags, for as long as they are positive and fall.
    pairs = np.minimum.accumulate((correlations[:, ::2] + correlations[:, 1::2]).clip(0), 1)
    return n_all / np.maximum(2 * pairs.sum(1) - 1, 1 / math.log10(n_all))
