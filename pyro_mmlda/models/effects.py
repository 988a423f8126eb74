"""The effects of covariates: on a row's logits, or on a modality's features."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from pyro_mmlda.data.batch import Batch
from pyro_mmlda.data.covariates import Encoding

_PRIOR_SCALE = 2.5
"""Of the effect of one level, or of one standard deviation. It only restrains rare features."""


class Effects(nn.Module):
    """A linear map from some standardised covariates, with an intercept."""

    step_scale = 4.0
    centre: Tensor
    scale: Tensor

    def __init__(self, encodings: Mapping[str, Encoding], n_outputs: int) -> None:
        super().__init__()
        self.encodings = encodings
        for name in "centre", "scale":
            values = np.concatenate([getattr(encoding, name) for encoding in encodings.values()])
            self.register_buffer(name, torch.tensor(values, dtype=torch.float32))
        self.weight = nn.Parameter(torch.zeros(len(self.centre) + 1, n_outputs))

    def design(self, batch: Batch) -> Tensor:
        """(rows, columns), of which the last is all ones."""
        columns = torch.cat([batch.covariates[name] for name in self.encodings], 1)
        return pad((columns - self.centre) / self.scale, (0, 1), value=1.0)

    def forward(self, batch: Batch) -> Tensor:
        return self.design(batch) @ self.weight

    def log_prior(self) -> Tensor:
        return self.weight.square().sum() * (-0.5 / _PRIOR_SCALE**2)

    def per_unit(self) -> dict[str, Tensor]:
        """For each covariate, (columns, outputs): the effect of 1 more, in its own units."""
        slopes = self.weight.detach()[:-1] / self.scale[:, None]
        widths = [len(encoding.centre) for encoding in self.encodings.values()]
        return dict(zip(self.encodings, slopes.split(widths), strict=True))


class PrevalenceEffects(Effects):
    """They explain some of the latent's spread, and would be inflated to fill all of it."""

    def __init__(self, encodings: Mapping[str, Encoding], n_latents: int) -> None:
        super().__init__(encodings, n_latents)
        self.unexplained = nn.Parameter(torch.tensor(1.0))

    def remaining_spread(self) -> Tensor:
        """A share of the prior's scale. It is at most 1, which rows of one class would exceed."""
        return (2 * self.unexplained).sigmoid()


class ContentEffects(Effects):
    """They add to real values, and to the logarithms of counts."""

    unit: Tensor

    def __init__(self, encodings: Mapping[str, Encoding], width: int, is_real: bool) -> None:
        super().__init__(encodings, width)
        self.is_real, self.step_scale = is_real, 1.0
        self.register_buffer("unit", torch.ones(width))

    def forward(self, batch: Batch) -> Tensor:
        shift = super().forward(batch)
        return shift * self.unit if self.is_real else shift

    def per_unit(self) -> dict[str, Tensor]:
        return {name: slopes * self.unit for name, slopes in super().per_unit().items()}
