"""Evidence on the logits of parts, from tokens that are a mixture of them.

A row's expected frequencies are linear in its proportions, so a linear map estimates those with an
error that falls as the root of its tokens. That error is worked out and not learned, since the ELBO
would choose the width of the true posterior however far off the estimate is.
"""

from collections.abc import Iterable, Sequence
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import hardtanh

from pyro_mmlda.data.batch import Batch
from pyro_mmlda.data.sparse_rows import SparseRows
from pyro_mmlda.guides.encoders import Encoder
from pyro_mmlda.guides.evidence import HIDDEN_UNITS, Evidence
from pyro_mmlda.kernels.sparse import matmul
from pyro_mmlda.models.categories import Categories

_PRIOR_TOKENS = 1.5
"""For each part. They choose only the point about which the likelihood is taken to be normal."""
_SKEWED_TOKENS = 16.0
"""With fewer, a logit's likelihood is more a wall than a bell, and a normal must be wider."""
_FIRST_TRUST = -3.0
_LEAST_STRENGTH = 1e-5
"""Below this, single precision cannot tell a contrast between parts from none."""
_LEAST_PRECISION, _LEAST_PROBABILITY = 1e-6, 1e-12


class Reading(NamedTuple):
    """One modality's unbiased estimate of (rows, parts) proportions, in a form that adds up."""

    precision: Tensor
    """That of a row with equal proportions."""
    pull: Tensor
    """The precision times the estimate's distance from equal proportions."""
    crosstalk: Tensor
    """(parts, parts): how each part's proportion scales the variance of each estimate."""


class ShareEncoder(Encoder):
    """Lets each token vote for the parts that could have given it, and undoes their overlap.

    It follows from the decoder, and so has nothing to train. Its votes are along `axes`.
    """

    typical_vote = 1.0
    weight: Tensor
    axes: Tensor
    """(axes, parts): orthonormal contrasts between the parts."""
    strengths: Tensor
    """One token's Fisher information along each axis, at equal proportions."""
    crosstalk: Tensor

    def __init__(self, modality: str, start: Categories) -> None:
        super().__init__(modality)
        size, width = start.means.shape
        self.register_buffer("weight", torch.empty(width, size))
        self.register_buffer("axes", torch.empty(size, size))
        self.register_buffer("strengths", torch.empty(size))
        self.register_buffer("crosstalk", torch.empty(size, size))
        self.invert(start.frequencies())

    @torch.no_grad()
    def invert(self, components: Tensor) -> None:
        """Become the estimator for these (parts, features) probabilities."""
        # NaN would fail here, before the loop could report that training has diverged.
        components = components.nan_to_num() + _LEAST_PROBABILITY
        ratios = components / components.mean(0)
        # A GPU is slow at so small a decomposition.
        found = torch.linalg.eigh((components.double() @ ratios.double().T).cpu())
        strengths, axes = (x.to(components) for x in found)
        is_known, noise = strengths > _LEAST_STRENGTH, components @ ratios.square().T
        self.weight.copy_((ratios - 1).T @ (axes * is_known))
        self.axes.copy_(axes.T)
        self.strengths.copy_(strengths * is_known)
        self.crosstalk.copy_(noise / noise.mean(0))

    def forward(self, batch: Batch) -> Tensor:
        x, totals = batch.values[self.modality], batch.totals[self.modality]
        x = x.quickest() if isinstance(x, SparseRows) else x
        return matmul(x, self.weight) / totals.clamp_min(1e-30)[:, None]

    def read(self, votes: Tensor, tokens: Tensor) -> Reading:
        """By a Wiener filter for (rows, 1) tokens, which copes with parts that look alike.

        The filter's prior has a deviation of 1 / parts. Each part's own is divided out again,
        since the model's prior is still to come.
        """
        prior = len(self.axes) ** 2
        # The filter's variance along each axis, and then its precision for each part.
        variances = (self.strengths * tokens).add_(prior).reciprocal_()
        total = variances.mm(self.axes.square()).reciprocal_()
        pull = (votes * tokens).mul_(variances).mm(self.axes).mul_(total)
        return Reading(total.sub_(prior).clamp_(min=_LEAST_PRECISION), pull, self.crosstalk)


class PartsEvidence(nn.Module):
    """The factor that some readings imply, plus a hidden layer that learns to correct its mean.

    The correction is worth as many tokens as in a usual row, so it fades as rows grow. In a shorter
    row it is worth fewer, or it would swamp them.
    """

    step_scale = 2.0

    def __init__(self, n_modalities: int, n_latents: int) -> None:
        super().__init__()
        n_inputs = n_latents + n_modalities
        self.hidden = nn.Parameter(torch.randn(n_inputs, HIDDEN_UNITS) / n_inputs**0.5)
        self.correction = nn.Parameter(torch.zeros(HIDDEN_UNITS, n_latents))
        self.trust_in_others = nn.Parameter(torch.tensor(_FIRST_TRUST))

    def forward(
        self,
        readings: Sequence[Reading],
        seen: Sequence[Tensor],
        amount: Tensor,
        others: Evidence | None,
    ) -> Evidence:
        """`seen` has a (rows, 1) flag for each reading. `others` is from other modalities."""
        centre, variance = _centre_and_variance(readings)
        logits = centre.log()
        logits -= logits.mean(1, keepdim=True)
        step, precision = _newton_step(centre, variance)
        hidden = hardtanh(torch.cat([logits, *seen], 1).mm(self.hidden))
        correction = (hidden * amount.clamp_max(1)).mm(self.correction)
        mean = (correction / (precision + 1)).add_(step.add_(logits))
        any_seen = reduce(torch.maximum, seen)
        found = Evidence(mean, precision.mul_(any_seen))
        if others is None:
            return found
        # They learn a high precision from rows whose tokens are hidden and yet scored.
        trust = (self.trust_in_others * any_seen).exp()
        return found.times(others._replace(precision=others.precision * trust))


def _centre_and_variance(readings: Sequence[Reading]) -> tuple[Tensor, Tensor]:
    """A guess at the posterior's proportions, and the variance of the readings' joint estimate."""
    flat_variance = _sum(x.precision for x in readings).reciprocal()
    size = flat_variance.shape[1]
    shares = (_sum(x.pull for x in readings) * flat_variance).add_(1 / size)
    rough = shares.relu().add_(flat_variance, alpha=_PRIOR_TOKENS * size)
    rough /= rough.sum(1, keepdim=True)
    noise = _sum(rough.mm(x.crosstalk).mul_(x.precision) for x in readings)
    variance = noise.mul_(flat_variance).mul_(flat_variance)
    # Under a gamma prior of mean 1 / size, the mode of a log-share solves t^2 - 2 half t = product.
    product = _PRIOR_TOKENS * variance
    half = shares.sub_(product, alpha=size).mul_(0.5)
    larger = torch.addcmul(product, half, half).sqrt_().add_(half.abs())
    # The positive root, in a form that loses no digits.
    return product.div_(larger).add_(half.relu_(), alpha=2), variance


def _newton_step(centre: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
    """From the centre's logits to the mean of a normal like the likelihood, and its precision."""
    # At a mode, the likelihood's slope cancels the prior's.
    slope = (centre * (_PRIOR_TOKENS * centre.shape[1])).sub_(_PRIOR_TOKENS)
    # Against a wall the curvature equals the slope, where the tokens alone would give none.
    tokens = torch.maximum(centre.square().div_(variance), -slope)
    # All of the curvature for many tokens, and half of it for none.
    precision = (tokens + _SKEWED_TOKENS / 2).div_(tokens + _SKEWED_TOKENS).mul_(tokens)
    return slope.div_(precision), precision


def _sum(terms: Iterable[Tensor]) -> Tensor:
    return reduce(torch.add, terms)
