"""A normal for each category, over standardised rows in which NaN is a value that is missing."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

WIDEST_FULL = 12
"""Beyond this many features, a category's covariance is diagonal."""
STRAY_SHARE, STRAY_SCALE = 1e-4, 3.0
"""So many rows come from one broad normal in place of their category's, and so do not move it."""
SUSPECTED_SHARE = 0.05
"""A first estimate allows for far more strays, or a cluster would be spent on them."""
_FULL_FLOOR, _DIAGONAL_FLOOR = 1e-5, 2.5e-3
"""Of a variance. Among many features, one that is constant in a category must not decide all."""
_LOG_ROOT_TAU = 0.5 * math.log(2 * math.pi)


class Normals(NamedTuple):
    means: Tensor
    """(categories, features)."""
    factors: Tensor
    """(categories, features, features) Cholesky factors, or (categories, features) deviations."""

    @classmethod
    def of(cls, x: Tensor, members: Tensor, steps: Tensor | float = 0.0) -> "Normals":
        """From one-hot memberships, without the rows that turn out to be strays.

        `steps` are those between each feature's values. A normal is kept so wide that a single
        value of a discrete feature gains nothing by having its own.
        """
        found = cls._moments(x, members, steps)
        # Among many features, too many rows have a value that is rare in their category.
        for _ in range(3 * found.is_full):
            squares, volumes = found.rough_distances(x)
            own = ((-0.5 * squares - volumes) * members).sum(1, keepdim=True)
            belongs = (own - stray_log_density(x, SUSPECTED_SHARE)).sigmoid()
            if (members.sum(1, keepdim=True) * (belongs < 0.5)).sum() == 0:
                break
            found = cls._moments(x, members * belongs, steps)
        return found

    @classmethod
    def _moments(cls, x: Tensor, members: Tensor, steps: Tensor | float) -> "Normals":
        known, values, width = (~x.isnan()).to(x), x.nan_to_num(), x.shape[1]
        counts = members.T @ known
        means = members.T @ values / (counts + 1e-3)
        gaps = (values - means[members.argmax(1)]) * known
        if width > WIDEST_FULL:
            return cls(
                means, (_shrunk(members.T @ gaps.square(), counts, width) + _DIAGONAL_FLOOR).sqrt()
            )
        scatter = (members.T.double() @ _products(gaps.double())).unflatten(1, (width, width))
        # Dividing by the roots of two features' counts keeps the matrix positive definite.
        counts = (counts[:, :, None] * counts[:, None]).sqrt()
        floor = torch.eye(width).to(x) * (_FULL_FLOOR + steps**2 / (2 * math.pi))
        return cls(means, torch.linalg.cholesky(_shrunk(scatter, counts, width) + floor).to(x))

    @property
    def is_full(self) -> bool:
        return self.factors.dim() > self.means.dim()

    def variances(self) -> Tensor:
        return self.factors.square().sum(-1) if self.is_full else self.factors.square()

    def pooled(self, sizes: Tensor) -> "Normals":
        """With the categories' mean covariance in place of each one's own."""
        factors, shares = self.factors.double(), (sizes / sizes.sum()).double()
        if self.is_full:
            pooled = torch.linalg.cholesky(torch.tensordot(shares, factors @ factors.mT, 1))
        else:
            pooled = (shares @ factors.square()).sqrt()
        return Normals(self.means, pooled.to(self.means).expand_as(self.factors))

    def moved(self, moves: Tensor, stretches: Tensor) -> "Normals":
        """By unconstrained numbers in its own units, of the shapes of its means and factors."""
        if not self.is_full:
            return Normals(self.means + self.factors * moves, self.factors * stretches.exp())
        change = stretches.tril(-1) + torch.diag_embed(stretches.diagonal(0, 1, 2).exp())
        return Normals(
            self.means + (self.factors @ moves[..., None])[..., 0], self.factors @ change
        )

    def imaginary_log_likelihood(
        self, like: "Normals", mean_rows: Tensor, spread_rows: Tensor
    ) -> Tensor:
        """A normal-inverse-Wishart prior, as so many rows with the means and spreads of `like`."""
        gaps, factors = like.means - self.means, self.factors
        if self.is_full:
            both = torch.cat([gaps[..., None], like.factors], 2)
            solved = torch.linalg.solve_triangular(factors, both, upper=False)
            gaps, ratios = solved[..., 0], solved[..., 1:].flatten(1)
            factors = factors.diagonal(0, 1, 2)
        else:
            gaps, ratios = gaps / factors, like.factors / factors
        spreads = 0.5 * ratios.square().sum(1) + factors.log().sum(1)
        return -0.5 * mean_rows @ gaps.square().sum(1) - spread_rows @ spreads

    def distances(self, x: Tensor, holes: bool = True) -> tuple[Tensor, Tensor]:
        """(rows, categories): squared Mahalanobis distances, and logarithms of the normalisers.

        Both are those of the known values' marginal. Without `holes`, all must be known.
        """
        known, values = (~x.isnan()).to(x), x.nan_to_num()
        if not self.is_full:
            precisions = self.factors.pow(-2)
            squares = values.square() @ precisions.T - 2 * values @ (self.means * precisions).T
            squares = squares + known @ (self.means.square() * precisions).T
            return squares, known @ (self.factors.log() + _LOG_ROOT_TAU).T
        if not holes:
            # Two matrix products, in double precision since their large terms nearly cancel.
            identity = torch.eye(x.shape[1], dtype=torch.float64, device=x.device)
            inverses = torch.linalg.solve_triangular(self.factors.double(), identity, upper=False)
            precisions, means = inverses.mT @ inverses, self.means.double()
            pulls, rows = (precisions @ means[..., None])[..., 0], values.double()
            squares = (
                _products(rows) @ precisions.flatten(1).T
                - 2 * rows @ pulls.T
                + (pulls * means).sum(1)
            )
            volumes = (self.factors.diagonal(0, 1, 2).log() + _LOG_ROOT_TAU).sum(1)
            return squares.to(x), volumes.expand(len(x), -1)
        # A missing value becomes an independent one at its mean, which adds nothing.
        gaps, masked = (
            (values - self.means[:, None]) * known,
            self.factors[:, None] * known[:, :, None],
        )
        factors = torch.linalg.cholesky_ex(masked @ masked.mT + torch.diag_embed(1 - known)).L
        whitened = torch.linalg.solve_triangular(factors, gaps[..., None], upper=False)[..., 0]
        volumes = factors.diagonal(0, -2, -1).log().sum(-1) + known.sum(1) * _LOG_ROOT_TAU
        return whitened.square().sum(-1).T, volumes.T

    def rough_distances(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Many times quicker for rows with NaN, whose correlations it ignores."""
        found, has_holes = self.distances(x, holes=False), x.isnan().any(1, keepdim=True)
        if not (self.is_full and has_holes.any()):
            return found
        squares, volumes = Normals(self.means, self.variances().sqrt()).distances(x)
        return squares.where(has_holes, found[0]), volumes.where(has_holes, found[1])

    def log_densities(self, x: Tensor, holes: bool | None = None) -> Tensor:
        squares, volumes = self.distances(x, bool(x.isnan().any()) if holes is None else holes)
        return -0.5 * squares - volumes


def prior_rows(width: int) -> int:
    """A category's covariance is shrunk to the pooled one by this many imaginary rows."""
    return width + 2


def stray_log_density(x: Tensor, share: float) -> Tensor:
    """(rows, 1): that of the broad normal, times its odds."""
    # NaN must go before the square, or it would come back in the gradient.
    terms = 0.5 * (x.nan_to_num() / STRAY_SCALE).square() + (math.log(STRAY_SCALE) + _LOG_ROOT_TAU)
    return math.log(share / (1 - share)) - (terms * ~x.isnan()).sum(1, keepdim=True)


def with_strays(log_densities: Tensor, x: Tensor, share: float) -> Tensor:
    return log_densities.logaddexp(stray_log_density(x, share)) + math.log1p(-share)


def _products(x: Tensor) -> Tensor:
    """(rows, features squared): those of each pair of features."""
    return (x[:, :, None] * x[:, None]).flatten(1)


def _shrunk(scatter: Tensor, counts: Tensor, width: int) -> Tensor:
    pooled, rows = scatter.sum(0) / counts.sum(0).clamp_min(1e-3), prior_rows(width)
    if scatter.dim() == 2:
        return (scatter + rows * pooled) / (counts + rows)
    totals = (counts.diagonal(0, 1, 2) + rows).sqrt()
    return (scatter + rows * pooled) / (totals[:, :, None] * totals[:, None])
