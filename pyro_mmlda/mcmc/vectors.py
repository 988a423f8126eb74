"""The Gibbs sampler's steps for a real modality, in which a row's vector is a token."""

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor
from torch.nn.functional import one_hot

from pyro_mmlda.data.batch import Batch
from pyro_mmlda.data.matrices import Array
from pyro_mmlda.distributions.inverse_wishart import InverseWishartFactor
from pyro_mmlda.kernels.assignments import assign
from pyro_mmlda.kernels.normals import WIDEST_FULL, Normals
from pyro_mmlda.models.sampled_normals import SampledNormals


class Vectors:
    """A modality's rows in standard units, which no step changes."""

    def __init__(self, likelihood: SampledNormals, batch: Batch) -> None:
        self.likelihood, self.tempering = likelihood, likelihood.tempering(batch)
        name, centre = likelihood.modality, likelihood.centre.double()
        if name in batch.values:
            values, observed = batch.dense(name), batch.observed[name].numpy()
        else:
            values, observed = centre.expand(len(batch), -1), np.zeros(len(batch), bool)
        self.x = (values - centre) / likelihood.unit
        self.n_tokens = observed.astype(np.int64) * self.tempering.n_tokens
        self.has_holes = self.x.isnan().any(1).numpy() & observed

    def densities(self, normals: Normals) -> Array:
        """(rows, categories): those of a row's tokens, up to a factor for each row."""
        return _odds(*self.tempering.log_terms(normals, self.x))

    def assign(
        self, rows: slice, proportions: Array, normals: Normals, rng: Generator
    ) -> tuple[Array, Array]:
        """(rows, categories) counts of the tokens, and of those that are not strays.

        Unknown values are integrated out here, so they never hold a row in its category.
        """
        usual, stray = self.tempering.log_terms(normals, self.x[rows])
        odds = _odds(usual, stray)
        # Each row is a feature of its own, whose probabilities are its densities.
        layout = np.arange(len(odds) + 1), np.arange(len(odds), dtype=np.int32), self.n_tokens[rows]
        tokens = assign(*layout, proportions, odds, np.zeros(odds.shape, np.int64), rng)
        return tokens, rng.binomial(tokens, (usual - stray).sigmoid().numpy())

    def draw_normals(self, members: Array, normals: Normals, rng: Generator) -> Normals:
        """New normals, given the (rows, categories) tokens that came from the present ones."""
        x, weights = self.x, torch.from_numpy(members).double()
        if self.likelihood.is_full and self.has_holes.any():
            x, weights = self._completed(members, normals, rng)
        means, factors = _draw_blocks(self.likelihood, x, weights * self.tempering.power, rng)
        return Normals(means.view_as(normals.means), factors.reshape(normals.factors.shape))

    def _completed(self, members: Array, normals: Normals, rng: Generator) -> tuple[Tensor, Tensor]:
        """Vectors and their memberships, with a draw of its unknown values for each token."""
        if self.tempering.power != 1:
            raise ValueError(
                f"Modality {self.likelihood.modality!r} has missing values among at most "
                f"{WIDEST_FULL} features, which Gibbs sampling cannot combine with a fractional "
                "weight. Give it a whole number as its weight, or use DeepMMLDA."
            )
        cells = np.nonzero(members * self.has_holes[:, None])
        rows, categories = (torch.from_numpy(index.repeat(members[cells])) for index in cells)
        own = Normals(normals.means[categories], normals.factors[categories])
        whole = ~self.has_holes & (self.n_tokens > 0)
        x = torch.cat([self.x[whole], _fill_holes(self.x[rows], own, rng)])
        weights = [torch.from_numpy(members[whole]), one_hot(categories, members.shape[1])]
        return x, torch.cat(weights).double()


def _odds(usual: Tensor, stray: Tensor) -> Array:
    return usual.logaddexp(stray).softmax(1).contiguous().numpy()


def _fill_holes(x: Tensor, own: Normals, rng: Generator) -> Tensor:
    """Draw each row's NaN from its own normal, given the row's other values."""
    known, covariances = (~x.isnan()).to(x), own.factors @ own.factors.mT
    # A free draw becomes a conditional one by regression on its gaps to the known values.
    free = own.means + (own.factors @ _noise((*x.shape, 1), rng))[..., 0]
    among_known = covariances * _outer(known, known) + torch.diag_embed(1 - known)
    slopes = torch.linalg.solve(among_known, (x - free).nan_to_num()[..., None])
    return free + (covariances @ slopes)[..., 0]


def _draw_blocks(
    likelihood: SampledNormals, x: Tensor, weights: Tensor, rng: Generator
) -> tuple[Tensor, Tensor]:
    """The conjugate posterior's means and factors, for each block of features that covary.

    A block's values are known together or not at all.
    """
    prior = likelihood.spread_prior()
    blocks, prior_factors = x.unflatten(1, (-1, prior.event_shape[0])), prior.scale_factor.double()
    values = blocks.nan_to_num()
    n_rows = weights.T @ (~blocks[..., 0].isnan()).to(x)
    sums, squares = (torch.tensordot(weights.T, y, 1) for y in (values, _outer(values, values)))
    mean_rows = (n_rows + likelihood.mean_rows)[..., None]
    scatter = prior_factors @ prior_factors.mT + squares - _outer(sums, sums / mean_rows)
    posterior = InverseWishartFactor(prior.freedom + n_rows, torch.linalg.cholesky(scatter))
    chi_squares = torch.from_numpy(rng.chisquare(posterior.bartlett_freedoms().numpy()))
    factors = posterior.from_noise(chi_squares, _noise(scatter.shape, rng))
    steps = (factors @ _noise((*sums.shape, 1), rng))[..., 0]
    return sums / mean_rows + steps / mean_rows.sqrt(), factors


def _outer(left: Tensor, right: Tensor) -> Tensor:
    return left[..., :, None] * right[..., None, :]


def _noise(shape: tuple[int, ...], rng: Generator) -> Tensor:
    return torch.from_numpy(rng.standard_normal(shape))
