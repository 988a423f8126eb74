"""All that is kept of the rows for one node, and what it says of further rows."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from pyro_mmlda.data.matrices import Array
from pyro_mmlda.online.drift import Drift, Misses, fading
from pyro_mmlda.online.moments import TINY, Moments, Points, padded
from pyro_mmlda.online.prototypes import Prototypes

COMPARED_ROWS = 256
"""At most so many rows are compared with one another, pair by pair."""
_MARGIN = 20.0
"""In logits, by which a category's mean row prefers it to a typical other one."""
_LINK_ROWS = 0.5
"""So many imaginary rows of each category have their children's categories at random."""
_STRAY_SHARE = 0.03
"""So many rows have a child's category at random, and call for no category of their own."""
_MOST_ODDNESS = 6.0
_NEAR = 0.02
"""Distances below this share of the whole spread are all alike."""
_USUAL_DEVIATION, _DEVIATION_ROWS = 0.15, 2.0
"""The prior of the deviation of a known row's log-distance, and its weight in rows."""


@dataclass(frozen=True)
class Rows:
    """Some rows as one node sees them."""

    points: dict[str, Points]
    """For each of its modalities."""
    below: dict[str, Array]
    """For each child, one-hot (rows, categories), with zeros where nothing below it is seen."""

    @cached_property
    def present(self) -> Array:
        seen = [x.seen for x in self.points.values()] + [x.any(1) for x in self.below.values()]
        return np.any(seen, axis=0)

    def __len__(self) -> int:
        return len(self.present)

    def __getitem__(self, rows: Array) -> "Rows":
        points = {name: x[rows] for name, x in self.points.items()}
        return Rows(points, {child: x[rows] for child, x in self.below.items()})


@dataclass(frozen=True)
class Verdict:
    """What a tally says of some rows."""

    logits: Array
    """(rows, categories)."""
    excess: Array
    """(rows, categories, modalities): the logarithm of a distance over the usual one."""
    link_surprise: Array
    """(rows, categories): the nats by which a new category would explain the children better."""


@dataclass(frozen=True)
class Tally:
    sizes: Array
    moments: dict[str, Moments]
    links: dict[str, Array]
    """For each child, (categories, its categories) counts of rows."""
    says: Array
    """Each modality's, as the start found them."""
    habits: Array
    """Sums of products of the known rows' `_traits`, which say how much their distances vary."""
    drift: Drift
    suspicion: float = 0.0
    """In nats, that the latest rows are of a category that is not yet known."""

    @classmethod
    def empty(
        cls, size: int, widths: Mapping[str, int], below: Mapping[str, int], says: Array
    ) -> "Tally":
        moments = {name: Moments.empty(size, width) for name, width in widths.items()}
        links = {child: np.zeros((size, n)) for child, n in below.items()}
        drift = Drift({name: np.zeros(width) for name, width in widths.items()}, np.zeros(2))
        return cls(np.zeros(size), moments, links, says, np.zeros((3, len(widths)) * 2), drift)

    def __len__(self) -> int:
        return len(self.sizes)

    def joined(self, rows: Rows, members: Array) -> "Tally":
        """With these rows, weighted by (rows, categories) `members`, which may add categories."""
        size = members.shape[1]
        return replace(
            self,
            sizes=padded(self.sizes, size) + members.sum(0),
            moments={m: x.joined(rows.points[m], members) for m, x in self.moments.items()},
            links={
                child: padded(self.links[child], size, x.shape[1]) + members.T @ x
                for child, x in rows.below.items()
            },
        )

    def begun(self, rows: Rows, members: Array) -> "Tally":
        """With the first rows, which also show how far known rows lie from their categories."""
        tally = self.joined(rows, members)
        has_others = members @ tally.sizes > 1
        if not self.moments or not has_others.any():
            return tally
        some = np.flatnonzero(has_others)
        some = some[np.argsort(np.sin(some))[:COMPARED_ROWS]]  # As good as a shuffle.
        rows, members, weights = rows[some], members[some], np.ones(len(some))
        excess = tally.judge(rows, members).excess[members > 0]
        drift = tally.drift.accustomed(tally.drift.echoes(tally.misses(rows, members)), weights)
        tally = tally.accustomed(rows, excess, weights)
        return replace(tally, drift=replace(tally, drift=drift).drifted(rows, members))

    def widened(self, modality: str, width: int, places: Array) -> "Tally":
        """With further columns of counts around the present ones' `places`, if it has any."""
        if modality not in self.moments:
            return self

        def spread(by_feature: Array) -> Array:
            wider = np.zeros((*by_feature.shape[:-1], width))
            wider[..., places] = by_feature
            return wider

        old, directions = self.moments[modality], self.drift.directions
        wide = Moments(old.sizes, old.tokens, *map(spread, (old.means, old.scatters, old.presence)))
        drift = replace(
            self.drift, directions=directions | {modality: spread(directions[modality])}
        )
        return replace(self, moments=self.moments | {modality: wide}, drift=drift)

    def extended(self, blank: "Tally") -> "Tally":
        """With the further modalities that a blank tally has after these."""
        drift = replace(self.drift, directions=blank.drift.directions | self.drift.directions)
        habits, moments = padded(self.habits, *blank.habits.shape), blank.moments | self.moments
        return replace(self, moments=moments, says=blank.says, habits=habits, drift=drift)

    def accustomed(self, rows: Rows, excess: Array, weights: Array) -> "Tally":
        """Having noted how far these known rows were from their categories."""
        traits = self._traits(rows, excess)
        products = np.einsum("r,ram,rbn->ambn", weights, traits, traits, optimize=True)
        return replace(self, habits=self.habits + products)

    @cached_property
    def prototypes(self) -> dict[str, Prototypes]:
        return {m: Prototypes(x, bool(x.tokens.any())) for m, x in self.moments.items()}

    @cached_property
    def shares(self) -> Array:
        """How much each modality's distances count."""
        return self.says * [x.pointlike * x.moments.sizes.any() for x in self.prototypes.values()]

    @cached_property
    def doubting_shares(self) -> Array:
        """The same, for whether a row is of a new category. A new name alone does not show that."""
        weights = self.shares * [x.breadth for x in self.prototypes.values()]
        return weights * self.shares.sum() / (weights.sum() + TINY)

    @cached_property
    def within(self) -> float:
        """The distance of a typical row from its category's mean."""
        return self.shares @ [x.within for x in self.prototypes.values()] + TINY

    @cached_property
    def spreads(self) -> Array:
        """That of each category's rows."""
        return self.shares @ [x.spreads for x in self.prototypes.values()]

    @cached_property
    def between(self) -> float:
        """The distance between two typical categories."""
        return 2 * self.shares @ [x.between for x in self.prototypes.values()] + TINY

    def votes(self, modality: str) -> tuple[Array, Array]:
        """The weight and the bias of a modality's share of the logits."""
        prototypes = self.prototypes[modality]
        scale = _MARGIN * self.shares[list(self.moments).index(modality)] / self.between
        weight, bias = prototypes.nearness
        words = prototypes.word_votes if prototypes.are_counts else 0.0
        return scale * weight + words, scale * bias

    def judge(self, rows: Rows, own: Array) -> Verdict:
        """`own` is (rows, categories): 1 where the tally holds the row, which is then left out."""
        logits, surprise = np.zeros(own.shape), np.zeros(own.shape)
        excess = np.zeros((*own.shape, len(self.moments)))
        for number, (name, prototypes) in enumerate(self.prototypes.items()):
            points = rows.points[name]
            if not (self.shares[number] and points.seen.any()):
                continue
            found, usual, doubt = prototypes.distances(points, own)
            seen = points.seen[:, None]
            excess[..., number] = np.log((found + _NEAR) / (usual + _NEAR)) * seen
            # The youngest category has the benefit of the doubt, so that it gathers its class.
            found[:, -1] -= doubt[:, -1]
            logits -= _MARGIN * self.shares[number] / self.between * found * seen
        for child, x in rows.below.items():
            counts, has = padded(self.links[child], len(self), x.shape[1]), x.sum(1, keepdims=True)
            together, left_out = x @ counts.T - own * has, counts.sum(1) - own * has
            alike = together.sum(1, keepdims=True).clip(min=0) + _LINK_ROWS / x.shape[1]
            chance = alike / (left_out.sum(1, keepdims=True) + _LINK_ROWS)
            likelihood = (together.clip(min=0) + _LINK_ROWS * chance) / (left_out + _LINK_ROWS)
            logits += np.log(likelihood) * has
            surprise -= np.log(likelihood * x.shape[1] + _STRAY_SHARE) * has
        return Verdict(logits, excess, surprise)

    def oddness(self, rows: Rows, excess: Array) -> Array:
        """From (rows, modalities) `excess`, in deviations of the known rows' that are as long."""
        seen, _, lengths = self._traits(rows, excess).transpose(1, 0, 2)
        own = np.einsum("ambm->abm", self.habits)
        n_rows = own[0, 0] + _DEVIATION_ROWS
        slopes, means = own[1, 2] / (own[2, 2] + 1), own[0, 1] / n_rows
        mix = np.stack([-means, np.ones_like(means), -slopes])
        scatter = np.einsum("am,ambn,bn->mn", mix, self.habits, mix)
        scatter += _DEVIATION_ROWS * _USUAL_DEVIATION**2 * np.eye(len(means))
        covariance = scatter / np.sqrt(np.outer(n_rows, n_rows))
        scales, weights = np.sqrt(covariance.diagonal()), seen * self.doubting_shares
        each = ((excess - means - slopes * lengths) / scales).clip(-_MOST_ODDNESS, _MOST_ODDNESS)
        variances = ((weights / scales) @ covariance * weights / scales).sum(1)
        return (weights * each).sum(1) / (np.sqrt(variances.clip(min=0)) + TINY)

    def misses(self, rows: Rows, members: Array) -> Misses:
        """Over all modalities, in units of the spread within a category."""
        products, along = np.zeros((len(rows), len(rows))), np.zeros(len(rows))
        for share, (name, prototypes) in zip(
            self.doubting_shares, self.prototypes.items(), strict=True
        ):
            found = prototypes.misses(rows.points[name], members, self.drift.directions[name])
            products += share / self.within * found.products
            along += share / self.within * found.along
        return Misses(products, along)

    def drifted(self, rows: Rows, members: Array) -> Drift:
        """The drift after these rows."""
        sums = {}
        for name, moments in self.moments.items():
            points = rows.points[name]
            weights, seen = fading(len(rows)), members * points.seen[:, None]
            x = points.filled(seen, moments.means)
            sums[name] = x.T @ (weights * seen.sum(1)) - weights @ seen @ moments.means
        return self.drift.moved(sums, len(rows))

    def separations(self, category: int) -> Array:
        """The distances from one category's true mean to each one's."""
        found = [x.separations(category) for x in self.prototypes.values()]
        return self.shares @ found

    def _traits(self, rows: Rows, excess: Array) -> Array:
        """(rows, 3, modalities): whether each is seen, its excess, and its log-length."""
        traits = np.zeros((len(rows), 3, len(self.moments)))
        for number, (name, prototypes) in enumerate(self.prototypes.items()):
            points = rows.points[name]
            lengths = np.log((points.tokens + 1) / (prototypes.length + 1))
            traits[..., number] = np.stack([np.ones(len(rows)), excess[:, number], lengths], 1)
            traits[..., number] *= points.seen[:, None]
        return traits
