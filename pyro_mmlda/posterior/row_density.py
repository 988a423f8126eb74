"""Each row's joint density as a function of its latents, found by running the Pyro program."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, NamedTuple

import torch
from pyro.distributions.util import scale_and_mask
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor
from torch.distributions import biject_to

from pyro_mmlda.data.batch import Batch
from pyro_mmlda.data.sparse_rows import SparseRows
from pyro_mmlda.models.calls import calling
from pyro_mmlda.models.deep import DeepModel
from pyro_mmlda.models.likelihoods import Mixture
from pyro_mmlda.models.traces import Sites, is_per_row

Tensors = dict[str, Tensor]

_CACHED_NUMBERS = 1 << 19


class Frame(NamedTuple):
    """For each row, a map from standard normal noise to its latents' unconstrained numbers.

    A site is at its part of `origin + blockdiag(factors) @ noise`, plus `gains[site]` times the
    mean of its prior. So a child follows its parent, although their link is curved.
    """

    origin: Tensor
    """(rows, numbers): all sites side by side."""
    factors: list[Tensor]
    """(rows, size, size) blocks."""
    log_volume: Tensor
    gains: Tensors

    def points(self, noise: Tensor) -> Tensor:
        """From (..., rows or 1, numbers) noise."""
        parts = noise.split([factor.shape[-1] for factor in self.factors], -1)
        return self.origin + torch.cat(list(map(times, self.factors, parts)), -1)

    def log_proposal(self, noise: Tensor) -> Tensor:
        return -0.5 * (noise.square() + math.log(2 * math.pi)).sum(-1) - self.log_volume

    def widened(self, ratio: float) -> "Frame":
        log_volume = self.log_volume + self.origin.shape[1] * math.log(ratio)
        return self._replace(factors=[ratio * x for x in self.factors], log_volume=log_volume)

    def select(self, rows: Tensor) -> "Frame":
        factors, gains = (
            [x[rows] for x in self.factors],
            {n: x[rows] for n, x in self.gains.items()},
        )
        return Frame(self.origin[rows], factors, self.log_volume[rows], gains)

    def overwrite(self, rows: Tensor, other: "Frame") -> None:
        for ours, theirs in zip(self._tensors(), other._tensors(), strict=True):
            ours[rows] = theirs

    def _tensors(self) -> list[Tensor]:
        return [self.origin, *self.factors, self.log_volume, *self.gains.values()]


class Run(NamedTuple):
    """One run of the program."""

    numbers: Tensor
    """(..., rows, numbers): where the latents were, with any gains applied."""
    sites: Sites
    """Those that each row has."""
    log_volumes: list[Tensor]
    """Of the maps from unconstrained numbers to the latents."""

    def log_density(self) -> Tensor:
        """(..., rows), of those numbers and the data together."""
        terms = self.log_volumes + [site_log_density(site) for site in self.sites.values()]
        return reduce(torch.add, map(sum_by_row, terms) if self.numbers.dim() == 2 else terms)


class Slopes(NamedTuple):
    noise: Tensor
    numbers: Tensor
    log_density: Tensor
    """(rows, 1)."""
    slopes: Tensor
    """Those of the log-density in the noise."""


@dataclass(frozen=True)
class RowDensity:
    model: DeepModel
    batch: Batch
    """It must be a whole data set, or the plate would scale the densities."""
    sizes: dict[str, int]
    """How many unconstrained numbers a row has at each of its latent sites."""
    shared: Tensors
    """The values of sites that all rows share. A built-in one that it lacks is at its estimate."""

    @staticmethod
    def numbers_of(found: Sites) -> Tensors:
        """The (rows, size) unconstrained numbers of each latent site that rows have."""
        return {
            name: _by_row(biject_to(site["fn"].support).inv(site["value"]), site["fn"])
            for name, site in found.items()
            if is_per_row(site) and not site["is_observed"]
        }

    def run(self, points: Tensor, gains: Mapping[str, Tensor]) -> Run:
        placing = _Placing(self.split(points), gains, self.shared)
        with placing, calling(self.batch, self.shared):
            self.model.forward(self.batch)
        numbers = torch.cat(list(placing.points.values()), -1) if gains else points
        return Run(numbers, placing.sites, placing.log_volumes)

    def log_densities(self, frame: Frame, noise: Tensor) -> Tensor:
        """(draws, rows), for (draws, rows or 1, numbers) noise."""
        if not self.model.is_built_in():  # A user's program need not take many draws at once.
            return torch.stack(
                [self.run(frame.points(x), frame.gains).log_density() for x in noise]
            )
        widths = list(map(self._dense_width, self.batch.values))
        # A sparse modality gathers its features' vectors in each run, which more draws repay.
        numbers = _CACHED_NUMBERS * (1 if all(widths) else 4)
        groups = noise.split(
            max(1, numbers // (max(noise.shape[-1], 1, *widths) * len(self.batch)))
        )
        return torch.cat([self.run(frame.points(x), frame.gains).log_density() for x in groups])

    def slopes(self, frame: Frame, noise: Tensor) -> Slopes:
        """At (rows, numbers) noise."""
        with torch.enable_grad():
            run = self.run(frame.points(leaf := noise.detach().requires_grad_()), frame.gains)
            log_density = run.log_density()[:, None]
            (slopes,) = torch.autograd.grad(log_density.sum(), leaf)
        return Slopes(noise, run.numbers.detach(), log_density.detach(), slopes)

    def split(self, numbers: Tensor) -> Tensors:
        return dict(zip(self.sizes, numbers.split(list(self.sizes.values()), -1), strict=True))

    def select(self, rows: Tensor) -> "RowDensity":
        return replace(self, batch=self.batch.select(rows))

    def _dense_width(self, modality: str) -> int:
        x, likelihood = self.batch.values[modality], self.model.likelihoods[modality]
        is_plain = isinstance(likelihood, Mixture) and not likelihood.content_effects
        is_sparse = isinstance(x, SparseRows) and x.quickest(many_draws=True) is x
        return 0 if is_plain and is_sparse else x.shape[1]


class _Placing(Messenger):
    """Puts the latents at given values, and notes the sites that each row has."""

    def __init__(self, points: Tensors, gains: Mapping[str, Tensor], shared: Tensors) -> None:
        super().__init__()
        self.points, self.gains, self.shared = points, gains, shared
        self.sites: Sites = {}
        self.log_volumes: list[Tensor] = []

    def _pyro_sample(self, msg: Any) -> None:
        name, prior = msg["name"], msg["fn"]
        if name in self.shared:
            msg["value"] = self.shared[name]
        if name not in self.points:
            return
        if name in self.gains:
            self.points[name] = self.points[name] + times(self.gains[name], prior.mean)
        if is_vector(prior):
            msg["value"] = self.points[name]
            return
        transform = biject_to(prior.support)
        shape, rows_at = list(transform.inverse_shape(prior.shape())), len(prior.batch_shape) - 1
        free = self.points[name].reshape(shape.pop(rows_at), *shape).movedim(0, rows_at)
        msg["value"] = transform(free)
        log_volume = transform.log_abs_det_jacobian(free, msg["value"])
        self.log_volumes.append(_by_row(log_volume, prior).sum(1))

    def _pyro_post_sample(self, msg: Any) -> None:
        if is_per_row(msg) and not site_is_subsample(msg):
            self.sites[msg["name"]] = msg


def is_vector(prior: Any) -> bool:
    """Whether a row's value is any one real vector."""
    support = getattr(prior.support, "base_constraint", None)
    return prior.event_dim == 1 and support is torch.distributions.constraints.real


def times(matrices: Tensor, vectors: Tensor) -> Tensor:
    """Each row's (rows, a, b) matrix times its (..., rows or 1, b) vectors."""
    return torch.einsum("rab,...rb->...ra", matrices, vectors)


def site_log_density(site: Any) -> Tensor:
    return scale_and_mask(site["fn"].log_prob(site["value"]), site["scale"], site["mask"])


def sum_by_row(terms: Tensor) -> Tensor:
    return terms.reshape(-1, terms.shape[-1]).sum(0) if terms.dim() > 1 else terms


def _by_row(values: Tensor, prior: Any) -> Tensor:
    """(rows, the rest), for values of a site, whose last batch dimension is the rows."""
    return values.movedim(len(prior.batch_shape) - 1, 0).reshape(prior.batch_shape[-1], -1)
