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

_PRIOR_SCALE = 2.5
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
        return dist.Normal(torch.zeros_like(self.weight), _PRIOR_SCALE).to_event(2)

    def draw_about_estimate(self, information: Tensor) -> Tensor:
        """Weights from their posterior, given all rows' information about the outputs.

        That is a matrix, or its diagonal. The intercept stays, since other sites play its part.
        """
        strengths, contrasts = torch.linalg.eigh(self.gram[:-1, :-1])
        known, outputs = (
            torch.linalg.eigh(information) if information.dim() > 1 else (information, None)
        )
        precisions = (strengths[:, None] * known).clamp_min(0) + _PRIOR_SCALE**-2
        # What no row's design can show, such as a shift of all levels alike, means nothing.
        moves = (strengths > 1e-5)[:, None] * torch.randn_like(precisions) * precisions.rsqrt()
        moves = contrasts @ (moves if outputs is None else moves @ outputs.T)
        return self.weight + pad(moves, (0, 0, 0, 1))

    def log_prior(self) -> Tensor:
        return self.weight.square().sum() * (-0.5 / _PRIOR_SCALE**2)

    def per_unit(self) -> dict[str, Tensor]:
        """For each covariate, (columns, outputs): the effect of 1 more, in its own units."""
        slopes = self._present_weight()[:-1] / self.scale[:, None]
        widths = [len(encoding.centre) for encoding in self.encodings.values()]
        return dict(zip(self.encodings, slopes.split(widths), strict=True))

    def _present_weight(self) -> Tensor:
        weight = drawn(self.site)
        return self.weight if weight is None else weight


class PrevalenceEffects(Effects):
    """They explain some of the latent's spread, and would be inflated to fill all of it."""

    def __init__(self, encodings: Mapping[str, Encoding], n_latents: int) -> None:
        super().__init__(encodings, n_latents)
        self.site = sites.weights(None)
        self.unexplained = nn.Parameter(torch.tensor(1.0))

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
