"""Each row's own posterior, refined from a guide's answer: its evidence, its mean and its draws."""

import copy
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from scipy.special import gammaincinv
from torch import Tensor

from pyro_mmlda.data.batch import Batch
from pyro_mmlda.data.slices import even_slices
from pyro_mmlda.data.sparse_rows import SparseRows
from pyro_mmlda.models import sites
from pyro_mmlda.models.bayesian import BayesianModel
from pyro_mmlda.models.calls import calling
from pyro_mmlda.models.deep import DeepModel
from pyro_mmlda.posterior import curvature
from pyro_mmlda.posterior.laplace import find_modes
from pyro_mmlda.posterior.row_density import Frame, RowDensity, Run, Tensors

_MOST_NUMBERS = 1 << 23
"""In the matrices of the rows that are refined together."""
_MOST_SINGLE_TOKENS = 1e4
"""A log-likelihood is the small difference of two terms that grow with a row's length."""
_WIDENING = 0.4
"""A posterior has longer tails than its normal, but a proposal's cost grows with its dimensions."""


@dataclass(frozen=True)
class RowPosteriors:
    """The density of some rows, and a frame about its mode in which it is roughly standard."""

    density: RowDensity
    frame: Frame

    @classmethod
    def find(cls, density: RowDensity, points: Tensor) -> Self:
        """Beginning at (rows, numbers) points."""
        is_known = density.model.is_built_in()
        reframe = curvature.from_graph if is_known else curvature.by_differences
        # Under tokens a short step shows that the mode is near. Under one real vector it need not.
        are_tokens = all(x.kind == "tokens" for _, x in density.model.likelihoods.items())
        with calling(density.batch, density.shared):
            return cls(density, find_modes(density, points, reframe, 0.01 if are_tokens else 0.002))

    @classmethod
    def in_turns(
        cls, model: DeepModel, batch: Batch, latents: Tensors, shared: Tensors
    ) -> Iterator[Self]:
        """For consecutive parts of a batch, each of which fits in memory."""
        sizes, points = (
            {n: x.shape[1] for n, x in latents.items()},
            torch.cat([*latents.values()], 1),
        )
        blocks = list(sizes.values()) if model.is_built_in() else [points.shape[1]]
        n_entries = sum(len(x.values) for x in batch.values.values() if isinstance(x, SparseRows))
        per_row = sum(size**2 for size in blocks) + max(sizes.values()) * n_entries // len(batch)
        model = copy.deepcopy(model).requires_grad_(False)
        if model.is_built_in() and any(
            x.abs().max() > _MOST_SINGLE_TOKENS for x in batch.totals.values()
        ):
            model, batch, points = model.double(), batch.double(), points.double()
            shared = {name: value.double() for name, value in shared.items()}
        shared = BayesianModel(model).estimates() | shared  # Computed once, and not in every run.
        for part in even_slices(slice(0, len(batch)), max(1, _MOST_NUMBERS // per_row)):
            rows = torch.arange(part.start, part.stop, device=points.device)
            yield cls.find(RowDensity(model, batch.select(rows), sizes, shared), points[part])

    @torch.no_grad()
    def proposal_frame(self) -> Frame:
        is_known = self.density.model.is_built_in()
        frame = curvature.towards_means(self.density, self.frame) if is_known else self.frame
        return frame.widened(1 + _WIDENING / frame.origin.shape[1] ** 0.5)

    def proposals(self, n_draws: int) -> "Proposals":
        """The same base draws for every row, so that its results owe nothing to its place."""
        noise = _balanced_noise(n_draws, self.frame.origin.shape[1]).to(self.frame.origin)
        return Proposals(self.density, self.proposal_frame(), noise[:, None])

    @torch.no_grad()
    def mean_proportions(self, n_draws: int) -> Tensors:
        """By node."""
        proposals, nodes = self.proposals(n_draws), self.density.model.structure.sizes
        means: dict[str, Any] = dict.fromkeys(nodes, 0.0)
        for run, share in proposals.weighted():
            for node in nodes:
                means[node] += share * run.sites[sites.proportions(node)]["value"]
        return {node: mean.float() for node, mean in means.items()}


@dataclass(frozen=True)
class Proposals:
    """Draws from a frame, for importance sampling."""

    density: RowDensity
    frame: Frame
    noise: Tensor
    """(draws, rows or 1, numbers)."""

    def log_weights(self, shared: Sequence[Tensors] = ()) -> Tensor:
        """(draws, rows). Each draw may have its own values of what the rows share."""
        if shared:
            pairs = zip(shared, self.noise.split(1), strict=True)
            runs = [replace(self.density, shared=x).log_densities(self.frame, e) for x, e in pairs]
            return torch.cat(runs) - self.frame.log_proposal(self.noise)
        found = self.density.log_densities(self.frame, self.noise)
        return found - self.frame.log_proposal(self.noise)

    def log_evidence(self, shared: Sequence[Tensors] = ()) -> Tensor:
        """(rows,). It errs on the low side."""
        return self.log_weights(shared).double().logsumexp(0) - math.log(len(self.noise))

    def weighted(self) -> Iterator[tuple[Run, Tensor]]:
        """A run at each draw, with its (rows, 1) share of the posterior."""
        for noise, share in zip(self.noise, self.log_weights().softmax(0), strict=True):
            yield self.density.run(self.frame.points(noise), self.frame.gains), share[:, None]


def _balanced_noise(n_draws: int, size: int) -> Tensor:
    """(draws, size) standard normal draws, spread as evenly as so few can be.

    They come in opposite pairs, along axes at right angles, with lengths at even quantiles.
    """
    generator, n_pairs = torch.Generator().manual_seed(0), n_draws // 2
    n_sets, n_axes = math.ceil(n_pairs / size), min(size, n_pairs)
    axes = torch.linalg.qr(torch.randn(n_sets, size, n_axes, generator=generator)).Q
    quantiles = (torch.randperm(n_pairs, generator=generator) + 0.5) / n_pairs
    lengths = torch.from_numpy(2 * gammaincinv(size / 2, quantiles.numpy())).sqrt()
    half = axes.mT.reshape(-1, size)[:n_pairs] * lengths[:, None]
    return torch.cat([half, -half])
