"""The integral of a row's likelihood over its Dirichlet proportions, by importance sampling.

The proportions are written as independent gamma masses, which are counted in tokens. The proposal
draws one mass after another. A normal approximation of the likelihood says what the earlier ones
leave for the next, which is then drawn from two gammas: a spike at 0, as in the prior, and a slab
about its most likely value. All rows use the same quantiles, so none depends on another.
"""

import functools
import math
from typing import NamedTuple

import numpy as np
from scipy import special

from pyro_mmlda.data.matrices import Array
from pyro_mmlda.kernels.compiling import kernel

_CHUNK = 32
"""Draws are made this many at a time, side by side."""
_SHAPE_RATIO, _N_SHAPES, _N_LEVELS = 1.25, 140, 512
_EM_STEPS, _NEWTON_STEPS = 6, 60
_SPARE_MASS = 0.1
"""It keeps the centre off the very edge, where the likelihood's curvature says little."""
_LONGEST_PRODUCT = 12
"""So many ratios of probabilities can be multiplied without overflow."""


class Gammas(NamedTuple):
    """A table of gamma distributions of unit rate. The first is the prior, and the spike."""

    shapes: Array
    log_normalisers: Array
    """Relative to the first."""
    spike_odds: Array
    """Against each slab, if the likelihood were as high at 0 as at the slab's peak."""
    quantiles: Array
    """(shapes, levels), at evenly spaced levels."""
    log_quantiles: Array


@functools.lru_cache(maxsize=8)
def gamma_table(alpha: float) -> Gammas:
    tokens = _SHAPE_RATIO ** np.arange(_N_SHAPES) - 1
    shapes, levels = alpha + tokens, (np.arange(_N_LEVELS) + 0.5) / _N_LEVELS
    log_normalisers = special.gammaln(shapes) - special.gammaln(alpha)
    # A slab of few tokens covers most of the spike itself.
    odds = np.exp(special.xlogy(tokens, shapes) - shapes - log_normalisers) * tokens / shapes / 2
    quantiles = special.gammaincinv(shapes[:, None], levels) + 1e-200
    return Gammas(shapes, log_normalisers, odds, quantiles, np.log(quantiles))


@kernel
def integrate(
    offsets: Array,
    columns: Array,
    counts: Array,
    by_feature: Array,
    gammas: Gammas,
    levels: Array,
    enough: float,
) -> Array:
    """(candidates, rows): the log of the mean of `prod((by_feature[c, column] @ theta)**count)`.

    The first candidate shapes the proposal. A row takes the (draws, topics) uniform `levels` in
    turn, until its weights amount to `enough` draws.
    """
    n_candidates, _, n_topics = by_feature.shape
    found, alpha = np.zeros((n_candidates, len(offsets) - 1)), gammas.shapes[0]
    masses, log_weights = np.empty((n_topics, _CHUNK)), np.empty((n_candidates, len(levels)))
    for row in range(len(offsets) - 1):
        own, x = columns[offsets[row] : offsets[row + 1]], counts[offsets[row] : offsets[row + 1]]
        centre = _centre(_gather(by_feature[0], own, np.arange(n_topics)), x, alpha + _SPARE_MASS)
        order = np.argsort(-centre)
        slopes, curvatures = _expand(_gather(by_feature[0], own, order), x, centre[order])
        # Until a mass is drawn, a normal of this precision stands in for its prior.
        stand_ins = (alpha + _SPARE_MASS) / centre[order] ** 2
        proposal = centre, order, slopes, _cholesky(curvatures, stand_ins), stand_ins
        n = 0
        while n < len(levels) and (n == 0 or _effective_size(log_weights[0, :n]) < enough):
            log_ratios = _propose(*proposal, gammas, levels[n : n + _CHUNK], masses)
            for c in range(n_candidates):
                log_likelihoods = _log_likelihoods(by_feature[c], own, x, centre, masses)
                for draw in range(_CHUNK):
                    log_weights[c, n + draw] = log_ratios[draw] + log_likelihoods[draw]
            n += _CHUNK
        # The masses' total is independent of the proportions, so its moment divides out.
        log_moment = math.lgamma(n_topics * alpha + x.sum()) - math.lgamma(n_topics * alpha)
        for c in range(n_candidates):
            peak = log_weights[c, :n].max()
            found[c, row] = peak + np.log(np.exp(log_weights[c, :n] - peak).mean()) - log_moment
    return found


@kernel
def _gather(by_feature: Array, columns: Array, topics: Array) -> Array:
    odds = np.empty((len(columns), len(topics)))
    for entry, column in enumerate(columns):
        for k, topic in enumerate(topics):
            odds[entry, k] = by_feature[column, topic]
    return odds


@kernel
def _effective_size(log_weights: Array) -> float:
    weights = np.exp(log_weights - log_weights.max())
    return weights.sum() ** 2 / _dot(weights, weights)


@kernel
def _centre(odds: Array, counts: Array, barrier: float) -> Array:
    """The masses that maximise the log-likelihood plus `barrier * sum(log(masses))`."""
    n_topics = odds.shape[1]
    masses = np.full(n_topics, barrier + counts.sum() / n_topics)
    for _ in range(_EM_STEPS):
        owed = np.zeros(n_topics)
        for entry in range(len(counts)):
            ratio = counts[entry] / _dot(odds[entry], masses)
            for k in range(n_topics):
                owed[k] += ratio * odds[entry, k]
        masses = barrier + masses * owed
    for _ in range(_NEWTON_STEPS):
        slopes, curvatures = _expand(odds, counts, masses)
        factor = _cholesky(curvatures, np.maximum(barrier / masses, -slopes) / masses)
        steps = slopes + barrier / masses
        for k in range(n_topics):
            steps[k] = (steps[k] - _dot(factor[k, :k], steps[:k])) / factor[k, k]
        gain = _dot(steps, steps)
        for k in range(n_topics - 1, -1, -1):
            steps[k] = (steps[k] - _dot(factor[k + 1 :, k], steps[k + 1 :])) / factor[k, k]
        masses = np.maximum(masses + steps, np.maximum(masses / 8, barrier))
        if gain < 0.1:
            break
    return masses


@kernel
def _expand(odds: Array, counts: Array, masses: Array) -> tuple[Array, Array]:
    """The slopes of `counts @ log(odds @ masses) - sum(masses)`, and its curvatures."""
    n_topics = len(masses)
    slopes, curvatures = np.full(n_topics, -1.0), np.zeros((n_topics, n_topics))
    for entry in range(len(counts)):
        inverse = 1 / _dot(odds[entry], masses)
        for k in range(n_topics):
            slope = counts[entry] * inverse * odds[entry, k]
            slopes[k] += slope
            for j in range(n_topics):
                curvatures[k, j] += slope * inverse * odds[entry, j]
    return slopes, curvatures


@kernel
def _cholesky(matrix: Array, diagonal: Array) -> Array:
    """The lower factor of `matrix + diag(diagonal)`, where the matrix may be singular."""
    factor = np.zeros_like(matrix)
    for k in range(len(matrix)):
        for j in range(k):
            factor[k, j] = (matrix[k, j] - _dot(factor[k, :j], factor[j, :j])) / factor[j, j]
        rest = max(matrix[k, k] - _dot(factor[k, :k], factor[k, :k]), 1e-12 * matrix[k, k])
        factor[k, k] = np.sqrt(rest + diagonal[k])
    return factor


@kernel
def _propose(
    centre: Array,
    order: Array,
    slopes: Array,
    factor: Array,
    stand_ins: Array,
    gammas: Gammas,
    levels: Array,
    masses: Array,
) -> Array:
    """Fill in (topics, draws) masses, the smallest first. Returns log(prior / proposal)."""
    log_ratios, pulls = np.zeros(_CHUNK), np.zeros((len(order), _CHUNK))
    ceiling = 2 * centre.sum()
    for k in range(len(order) - 1, -1, -1):
        topic, curvature = order[k], max(factor[k, k] ** 2 - stand_ins[k], 1e-9 * stand_ins[k])
        for draw in range(_CHUNK):
            tilt = slopes[k] + curvature * centre[topic] - factor[k, k] * pulls[k, draw]
            mass, log_ratio = _draw_mass(tilt, curvature, ceiling, gammas, levels[draw, k])
            masses[topic, draw] = mass
            log_ratios[draw] += log_ratio
        for j in range(k):
            for draw in range(_CHUNK):
                pulls[j, draw] += factor[k, j] * (masses[topic, draw] - centre[topic])
    return log_ratios


@kernel
def _draw_mass(
    tilt: float, curvature: float, ceiling: float, gammas: Gammas, level: float
) -> tuple[float, float]:
    """One for `mass**(alpha - 1) exp(tilt mass - curvature mass**2 / 2)`, and its log ratio."""
    alpha = gammas.shapes[0]
    root = np.sqrt(tilt * tilt + 4 * curvature * alpha)
    peak = min((root + tilt) / (2 * curvature) if tilt > 0 else 2 * alpha / (root - tilt), ceiling)
    # The slab has the peak and the curvature that this density has in the mass's logarithm.
    slab = min(int(np.log(1 + curvature * peak**2) / np.log(_SHAPE_RATIO) + 0.5), _N_SHAPES - 1)
    rate, spike_share, log_mixture = gammas.shapes[slab] / peak, 0.0, 0.0
    if slab:
        log_height = peak * (tilt - curvature * peak / 2)
        spike_share = 1 - 1 / (1 + gammas.spike_odds[slab] * np.exp(-log_height))
    if level < spike_share:
        cell = 0, int(level / spike_share * _N_LEVELS)
    else:
        cell = slab, int((level - spike_share) / (1 - spike_share) * _N_LEVELS)
    if slab:
        tokens = gammas.shapes[slab] - alpha
        by_slab = tokens * gammas.log_quantiles[cell] - gammas.log_normalisers[slab]
        mixed = spike_share + (1 - spike_share) * np.exp(min(by_slab, 50.0))
        log_mixture = np.log(mixed + 1e-300) + max(by_slab - 50, 0.0)
    mass = gammas.quantiles[cell] / rate
    return mass, (rate - 1) * mass - alpha * np.log(rate) - log_mixture


@kernel
def _log_likelihoods(
    by_feature: Array, columns: Array, counts: Array, centre: Array, masses: Array
) -> Array:
    """Logarithms are slow, so it takes them of products of several tokens' probabilities."""
    totals, ratios, products = np.zeros(_CHUNK), np.empty(_CHUNK), np.ones(_CHUNK)
    at_centre, n_factors = 0.0, 0
    for entry, column in enumerate(columns):
        count, usual = counts[entry], _dot(by_feature[column], centre)
        at_centre += count * np.log(usual)
        ratios[:] = 1e-20
        for k in range(len(centre)):
            share = by_feature[column, k] / usual
            for draw in range(_CHUNK):
                ratios[draw] += share * masses[k, draw]
        if count > _LONGEST_PRODUCT or count != int(count):
            for draw in range(_CHUNK):
                totals[draw] += count * np.log(ratios[draw])
            continue
        for _ in range(int(count)):
            for draw in range(_CHUNK):
                products[draw] *= ratios[draw]
            n_factors += 1
            if n_factors % _LONGEST_PRODUCT == 0:
                for draw in range(_CHUNK):
                    totals[draw] += np.log(products[draw])
                products[:] = 1.0
    return totals + at_centre + np.log(products)


@kernel
def _dot(left: Array, right: Array) -> float:
    total = 0.0
    for k in range(len(left)):
        total += left[k] * right[k]
    return total
