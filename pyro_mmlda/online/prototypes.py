"""How near a row is to each category of one modality."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from pyro_mmlda.data.matrices import Array, dense
from pyro_mmlda.data.rarity import rarity_stress
from pyro_mmlda.online.drift import Misses
from pyro_mmlda.online.moments import TINY, Moments, Points

_LEAST_VARIANCE = 0.02
"""Of a real feature, beside that of the first fit."""
_LEAST_SPREAD = 0.02
"""Within categories and between them, as a share of the whole spread."""
_SPREAD_ROWS = 3.0
"""A category's spread is shrunk towards the pooled one by so many imaginary rows."""
_FEW_TOKENS = 10.0
"""With so many, a row is as much a few separate words as it is a point."""
_UNKNOWN_BETWEEN = 0.25
"""The share of the spread that categories are taken to explain while there is only one."""


class Distances(NamedTuple):
    """Each is (rows, categories)."""

    found: Array
    usual: Array
    """That which the row would have if it were of the category."""
    doubt: Array
    """The part of that which is due to the error of the category's mean."""


class Prototypes:
    """The categories' means, each drawn towards the centre as far as its rows leave it in doubt.

    All spreads and distances are squared ones, as shares of the spread of all rows.
    """

    def __init__(self, moments: Moments, are_counts: bool) -> None:
        self.moments, self.are_counts, sizes = moments, are_counts, moments.sizes
        n_rows, n_filled = sizes.sum() + TINY, np.minimum(sizes, 1).sum()
        self.centre = sizes @ moments.means / n_rows
        self.offsets = (moments.means - self.centre) * (sizes > 0)[:, None]
        squares = self.offsets**2
        variances = (moments.scatters.sum(0) + sizes @ squares) / n_rows
        if are_counts:
            metric = rarity_stress(moments.presence, sizes.sum()) ** 2
        else:
            metric = 1 / (variances + _LEAST_VARIANCE)
        self.variances, self.metric = variances, metric / max(variances @ metric, 1e-3)
        scatters, self.norms = moments.scatters @ self.metric, squares @ self.metric
        # One imaginary row, half as spread out as all rows, serves where categories are single.
        self.within = max((scatters.sum() + 0.5) / (n_rows - n_filled + 1), _LEAST_SPREAD)
        self.spreads = (scatters + _SPREAD_ROWS * self.within) / (
            (sizes - 1).clip(min=0) + _SPREAD_ROWS
        )
        mixing = 1 - sizes @ sizes / n_rows**2
        between = (sizes @ self.norms - (n_filled - 1) * self.within) / n_rows
        self.between = max((between + 1e-3 * _UNKNOWN_BETWEEN) / (mixing + 1e-3), _LEAST_SPREAD)
        self.length = moments.tokens.sum() / n_rows
        self.pointlike = self.length / (self.length + _FEW_TOKENS) if are_counts else 1.0
        """How far a row is a point near its category's mean, and not just a few words."""
        n_distinct = moments.presence.sum() / n_rows
        self.breadth = n_distinct / (n_distinct + _FEW_TOKENS) if are_counts else 1.0
        """The same by a row's distinct words, since one word may be repeated at any length."""

    def distances(self, points: Points, own: Array) -> Distances:
        """From each row to each category.

        `own` is 1 where the moments hold the row, which is then left out.
        """
        weighted, centre = self.offsets * self.metric, self.centre
        lengths = points.squares() @ self.metric
        scales = np.ones(len(lengths))
        if self.are_counts:
            # A row's length under the metric says only how rare its words are.
            usual = (self.variances + centre**2) @ self.metric
            scales = np.sqrt(usual / (lengths + TINY))
        at_centre = points.over_known((centre**2 * self.metric)[:, None])[:, 0]
        pulls, shifts = points.x @ weighted.T, points.over_known((weighted * centre).T)
        norms = points.over_known((weighted * self.offsets).T)
        towards = points.x @ (centre * self.metric)
        radii = (lengths - 2 * towards + at_centre)[:, None]
        own = own * points.seen[:, None]
        sizes, others = self.moments.sizes, self.moments.sizes - own
        stretch, removed = sizes / others.clip(min=TINY), own / others.clip(min=TINY)
        norms = stretch**2 * norms - 2 * stretch * removed * (pulls - shifts) + removed**2 * radii
        overlap = scales * (lengths - towards) - towards + at_centre
        products = stretch * (scales[:, None] * pulls - shifts) - removed * overlap[:, None]
        belief = self._belief(others, norms) * (others > 1e-6)
        radii = (scales**2 * lengths - 2 * scales * towards + at_centre)[:, None]
        found = radii - 2 * belief * products + belief**2 * norms
        # A row with missing cells is measured on those that it has.
        shares = self.variances * self.metric + TINY
        whole = shares.sum() / (points.over_known(shares[:, None]) + TINY)
        doubt = np.where(others > 1e-6, belief * self.within / others.clip(min=TINY), self.between)
        # Where categories explain little, a row that is far from the centre is as far from each.
        usual_radii = self.spreads + (self.norms - self.within / sizes.clip(min=1)).clip(min=0)
        aloofness = (self.within / (self.within + self.between)) ** 2
        usual = self.spreads + doubt + aloofness * (radii * whole - usual_radii)
        return Distances(found.clip(min=0) * whole, usual.clip(min=0), doubt)

    def misses(self, points: Points, members: Array, direction: Array) -> Misses:
        """The residuals of rows about the means of their one-hot (rows, categories) `members`."""
        members, means = members * points.seen[:, None], self.moments.means
        x = points.filled(members, means)
        weighted = x * self.metric
        crossed = (weighted @ means.T - members @ (means * self.metric @ means.T) / 2) @ members.T
        along = weighted @ direction - members @ (means @ (self.metric * direction))
        return Misses(dense(weighted @ x.T) - crossed - crossed.T, along)

    @cached_property
    def nearness(self) -> tuple[Array, Array]:
        """The (features, categories) weight and the bias of minus the distance, up to a shift."""
        belief = self._belief(self.moments.sizes, self.norms)
        weight = 2 * (self.offsets * belief[:, None] * self.metric).T
        return weight, -self.centre @ weight - belief**2 * self.norms

    @cached_property
    def word_votes(self) -> Array:
        """(features, categories): for short rows, how much likelier than usual a category finds
        each word. It is the same for a word that is heard thrice as for one that is heard daily.
        """
        sizes = self.moments.sizes[:, None]
        ratios = (sizes * self.moments.means / (self.centre + TINY) + 1) / (sizes + 1)
        scale = (1 - self.pointlike) * np.sqrt(self.length)
        return scale * (np.log(ratios) * (self.centre > 0)).T

    def separations(self, first: int) -> Array:
        """The distance from one category's true mean to each one's, without their noise."""
        gaps = (self.offsets - self.offsets[first]) ** 2 @ self.metric
        noise = self.spreads / self.moments.sizes.clip(min=TINY)
        return (gaps - noise - noise[first]).clip(min=0)

    def _belief(self, sizes: Array, norms: Array) -> Array:
        """The share of a mean's offset from the centre that is not noise."""
        noise = self.within / sizes.clip(min=TINY)
        signal = np.maximum(self.between, norms - noise)
        return signal / (signal + noise)
