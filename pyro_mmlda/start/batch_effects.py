"""A first estimate of covariates' effects on a modality, so that clusters need not follow them."""

import torch
from torch import Tensor

from pyro_mmlda.data.batch import Batch
from pyro_mmlda.data.schema import Schema
from pyro_mmlda.kernels.sparse import transposed_matmul
from pyro_mmlda.models.effects import ContentEffects

_PATTERNS = 256
_PRIOR_COUNT = 2.0


@torch.no_grad()
def estimate_effects(modality: str, batch: Batch, schema: Schema) -> ContentEffects:
    """By regressing the features on the covariates alone."""
    effects, x = ContentEffects(modality, schema), batch.values[modality]
    design = effects.design(batch) * batch.observed[modality][:, None]
    slopes = transposed_matmul(x, least_squares(design).T).T
    if effects.is_real:
        assert isinstance(x, Tensor)
        x, design = x[batch.observed[modality]], design[batch.observed[modality]]
        for column in x.isnan().any(0).nonzero()[:, 0]:
            slopes[:, column] = _regress_known(x[:, column], design)
        spread = (x - design @ slopes).square().nanmean(0).sqrt()
        effects.unit = torch.where(spread > 0, spread, 1.0)
        effects.weight[:-1] = slopes[:-1] / effects.unit
        return effects
    # The fitted rows give ratios, whose logarithms are regressed again. For levels this is exact.
    patterns = design[batch.observed[modality]].unique(dim=0)
    patterns = patterns[:: max(1, len(patterns) // max(_PATTERNS, design.shape[1]))]
    floor = _PRIOR_COUNT * design.shape[1] / batch.observed[modality].sum()
    ratios = ((patterns @ slopes).clamp_min(0) + floor) / (slopes[-1].clamp_min(0) + floor)
    effects.weight[:] = least_squares(patterns) @ ratios.log()
    return effects


def _regress_known(values: Tensor, design: Tensor) -> Tensor:
    """One feature's slopes and intercept, from the rows in which it is not NaN."""
    known, mean = ~values.isnan(), values.nanmean().nan_to_num()
    # Centred, or a level that never has the feature would take a share of its mean.
    slopes = least_squares(design[known]) @ (values[known] - mean)
    slopes[-1] += mean
    return slopes


def least_squares(design: Tensor) -> Tensor:
    """Least squares as a matrix. A covariate's levels sum to one, so the design is never full."""
    return torch.linalg.pinv(design.double(), rtol=1e-5).float()
