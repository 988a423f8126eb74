"""The effects of covariates: on a row's logits, or on a modality's features."""

from collections.abc import Iterable, Mapping

import numpy as np
import pyro.distributions as dist
import torch
from pyro.distributions import TorchDistribution
from torch import Tensor, nn
from torch.nn.functional import pad

from pyro_mmlda.data.batch import Batch
from pyro_mmlda.data.covariates import Encoding
from pyro_mmlda.data.schema import Schema
from pyro_mmlda.models import sites
from pyro_mmlda.models.calls import drawn

PRIOR_SCALE = 2.5
"""Of the effect of one level, or of one standard deviation. It only restrains rare features."""


class Effects(nn.Module):
    """A linear map from some standardised covariates, with an intercept."""

    step_scale = 4.0
    centre: Tensor
    scale: Tensor
    gram: Tensor
    """The mean outer product of the training rows' designs."""

    def __init__(self, encodings: Mapping[str, Encoding], n_outputs: int) -> None:
        super().__init__()
        self.encodings, self.site = encodings, ""
        for name in "centre", "scale":
            values = np.concatenate([getattr(encoding, name) for encoding in encodings.values()])
            self.register_buffer(name, torch.tensor(values, dtype=torch.float32))
        self.weight = nn.Parameter(torch.zeros(len(self.centre) + 1, n_outputs))
        self.register_buffer("gram", torch.eye(len(self.weight)))

    def design(self, batch: Batch) -> Tensor:
        """(rows, columns), of which the last is all ones."""
        columns = torch.cat([batch.covariates[name] for name in self.encodings], 1)
        return pad((columns - self.centre) / self.scale, (0, 1), value=1.0)

    def forward(self, batch: Batch) -> Tensor:
        return self.design(batch) @ self._present_weight()

    @torch.no_grad()
    def note_design(self, batches: Iterable[Batch]) -> None:
        design = torch.cat([self.design(batch) for batch in batches])
        self.gram = design.T @ design / len(design)

    def site_prior(self) -> TorchDistribution:
        return dist.Normal(torch.zeros_like(self.weight), PRIOR_SCALE).to_event(2)

    def contrasts(self) -> tuple[Tensor, Tensor]:
        """The variances of the training design along its axes, and the (columns, axes) themselves.

        What no row can show, such as a shift of all of a covariate's levels alike, has no axis.
        """
        variances, axes = torch.linalg.eigh(self.gram[:-1, :-1])
        return variances[variances > 1e-5], axes[:, variances > 1e-5]

    def moved(self, moves: Tensor) -> Tensor:
        """The weights after (axes, outputs) moves. Other sites play the intercept's part."""
        return self.weight + pad(self.contrasts()[1] @ moves, (0, 0, 0, 1))

    def log_prior(self) -> Tensor:
        return self.weight.square().sum() * (-0.5 / PRIOR_SCALE**2)

    def per_unit(self) -> dict[str, Tensor]:
        """For each covariate, (columns, outputs): the effect of 1 more, in its own units."""
        slopes = self._present_weight()[:-1] / self.scale[:, None]
        return self._by_covariate(slopes, 0)

    def _by_covariate(self, joined: Tensor, dim: int) -> dict[str, Tensor]:
        widths = [len(encoding.centre) for encoding in self.encodings.values()]
        return dict(zip(self.encodings, joined.split(widths, dim), strict=True))

    def _present_weight(self) -> Tensor:
        weight = drawn(self.site)
        return self.weight if weight is None else weight


class PrevalenceEffects(Effects):
    """They explain some of the latent's spread, and would be inflated to fill all of it."""

    def __init__(self, encodings: Mapping[str, Encoding], n_latents: int) -> None:
        super().__init__(encodings, n_latents)
        self.site = sites.weights(None)
        self.unexplained = nn.Parameter(torch.tensor(1.0))

    def drawn_covariates(self, n_rows: int) -> dict[str, Tensor]:
        """Normal ones, with the means and covariances of the training rows'."""
        variances, axes = self.contrasts()
        design = torch.randn(n_rows, len(variances)) * variances.sqrt() @ axes.T
        return self._by_covariate(self.centre + design * self.scale, 1)

    def remaining_spread(self) -> Tensor:
        """A share of the prior's scale. It is at most 1, which rows of one class would exceed."""
        return (2 * self.unexplained).sigmoid()


class ContentEffects(Effects):
    """They add to real values, and to the logarithms of counts."""

    unit: Tensor

    def __init__(self, modality: str, schema: Schema) -> None:
        names, width = schema.covariates.content[modality], schema.width(modality)
        super().__init__({name: schema.encodings[name] for name in names}, width)
        self.site, is_real = sites.weights(modality), schema.kinds[modality] == "real"
        self.is_real, self.step_scale = is_real, 1.0
        self.register_buffer("unit", torch.ones(width))

    def forward(self, batch: Batch) -> Tensor:
        shift = super().forward(batch)
        return shift * self.unit if self.is_real else shift

    def per_unit(self) -> dict[str, Tensor]:
        return {name: slopes * self.unit for name, slopes in super().per_unit().items()}
