"""The Gaussian likelihood of the Dirichlet model, whose means and covariances are sample sites."""

from collections.abc import Mapping

import pyro.distributions as dist
import torch
from torch import Tensor

from pyro_mmlda.data.batch import Batch
from pyro_mmlda.data.schema import Kind
from pyro_mmlda.distributions.inverse_wishart import InverseWishartFactor, scale_prior
from pyro_mmlda.distributions.normal_mixture import NormalMixture
from pyro_mmlda.distributions.tempered_mixture import TemperedMixture, Tempering
from pyro_mmlda.kernels.normals import Normals, prior_rows
from pyro_mmlda.models import sites
from pyro_mmlda.models.calls import current_call
from pyro_mmlda.models.categories import Categories
from pyro_mmlda.models.likelihoods import Likelihood


class SampledNormals(Likelihood):
    """`sum_l theta_l Normal(mu_l, Sigma_l)` in standard units, under a conjugate prior:

    Sigma_l ~ InverseWishart, whose mean is the start's pooled covariance
    mu_l    ~ Normal(0, Sigma_l / mean_rows)

    Where Sigma is diagonal, each feature has that prior by itself. All categories have the same
    one, so they can be renumbered.
    """

    kind: Kind = "real"
    takes_holes = True
    centre: Tensor
    unit: Tensor
    pooled_factors: Tensor
    mean_rows: Tensor

    def __init__(self, modality: str, start: Categories) -> None:
        super().__init__()
        assert start.normals is not None
        self.modality, self.is_full = modality, start.normals.is_full
        pooled, width = start.normals.pooled(start.sizes), len(start.variances)
        # The prior lets the means lie as far apart as the start's do. A narrower one would
        # take their distance from 0 for spread, and widen every tight category.
        squares, _ = pooled.distances(pooled.means.new_zeros(1, width), holes=False)
        separation = squares[0] @ start.sizes / (start.sizes.sum() * width)
        self.register_buffer("centre", start.overall_mean())
        self.register_buffer("unit", start.overall_scale())
        self.register_buffer("pooled_factors", pooled.factors.contiguous())
        self.register_buffer("mean_rows", 1 / (1 + separation))

    def forward(self, proportions: Tensor, totals: Tensor) -> NormalMixture:
        normals, holes = self.read(current_call.get().shared), self.modality in self.batch.holes
        plain = NormalMixture(proportions, normals, self.centre, self.unit, holes)
        tempering = self.tempering(self.batch)
        return plain if tempering.power == 1 else TemperedMixture(plain, tempering)

    def tempering(self, batch: Batch) -> Tempering:
        return Tempering.of(float(batch.weights.get(self.modality, 1.0)))

    def spread_prior(self) -> InverseWishartFactor:
        """Over each category's `diagonal_blocks`."""
        rows, blocks = prior_rows(len(self.unit)), diagonal_blocks(self.pooled_factors)
        return InverseWishartFactor(
            blocks.new_tensor(rows + blocks.shape[-1] + 1), blocks * rows**0.5
        )

    def sample_normals(self) -> dict[str, Tensor]:
        """Draw the means and the scales through their sites, and return them by name."""
        of_scales = scale_prior(self.pooled_factors, prior_rows(len(self.unit)))
        scales = self.sample_shared(sites.scales(self.modality), of_scales)
        origins, root = torch.zeros_like(self.centre), self.mean_rows.sqrt()
        if self.is_full:
            prior = dist.MultivariateNormal(origins, scale_tril=scales / root).to_event(1)
        else:
            prior = dist.Normal(origins, scales / root).to_event(2)
        return self.named(Normals(self.sample_shared(sites.means(self.modality), prior), scales))

    def named(self, normals: Normals) -> dict[str, Tensor]:
        return {
            sites.means(self.modality): normals.means,
            sites.scales(self.modality): normals.factors,
        }

    def read(self, values: Mapping[str, Tensor]) -> Normals:
        """The normals among the values of sites, less the dimensions of 1 that Pyro may add."""
        means, scales = values[sites.means(self.modality)], values[sites.scales(self.modality)]
        if means.shape[:-2].numel() > 1:
            raise ValueError(
                f"Gaussian modality {self.modality!r} takes one draw of its normals at a time. "
                "Leave out parallel=True and vectorize_particles=True."
            )
        return Normals(means.reshape(means.shape[-2:]), scales.reshape(self.pooled_factors.shape))

    def centres(self, values: Mapping[str, Tensor]) -> Tensor:
        """The means in the data's units."""
        return self.centre + values[sites.means(self.modality)] * self.unit


def diagonal_blocks(factors: Tensor) -> Tensor:
    """(categories, blocks, size, size): one block if it is full, or else one for each feature."""
    return factors[:, None] if factors.dim() == 3 else factors[..., None, None]
