"""Multinomials whose probabilities are factorised, and whose rows have their own totals."""

from typing import Any

import numpy as np
import torch
from pyro.distributions import constraints
from torch import Tensor

from pyro_mmlda.data.batch import Values
from pyro_mmlda.data.sparse_rows import SparseRows
from pyro_mmlda.distributions.given_proportions import GivenProportions
from pyro_mmlda.kernels.pieces import grams, mixture_log_kernels
from pyro_mmlda.kernels.sparse import (
    SMALLEST_PROBABILITY,
    matmul,
    mixture_log_kernel,
    products_at,
    row_sums,
)

_LEAST_ROOT = 1e-14
"""Keeps a count divided by the square of its probability finite in float32."""


class FactorisedMultinomial(GivenProportions):
    """Counts from (..., categories) `proportions` and (categories, features) `components`.

    `log_prob` takes the total from the value, which may be fractional, and dense or `SparseRows`.
    `totals` is what `sample` and `mean` use.
    """

    support = constraints.independent(constraints.nonnegative, 1)

    def __init__(self, proportions: Tensor, components: Tensor, totals: Tensor | float = 1) -> None:
        self.proportions, self.components = proportions, components
        self.totals = torch.as_tensor(totals, dtype=components.dtype, device=components.device)
        batch_shape = proportions.shape[:-1]
        if self.totals.shape != batch_shape:
            batch_shape = torch.broadcast_shapes(batch_shape, self.totals.shape)
        super().__init__(batch_shape, components.shape[-1:], validate_args=False)

    @property
    def probs(self) -> Tensor:
        raise NotImplementedError

    def log_kernel(self, value: Values) -> Tensor:
        """The sum of each count times its log-probability."""
        raise NotImplementedError

    def curvature(self, value: Values) -> Tensor:
        """(rows, categories, categories): minus the Hessian of `log_prob` in the proportions."""
        raise NotImplementedError

    @property
    def mean(self) -> Tensor:
        return self.totals[..., None] * self.probs

    def log_prob(self, value: Values) -> Tensor:
        quickest = (
            value.quickest(self.proportions.dim() > 2) if isinstance(value, SparseRows) else value
        )
        return log_coefficient(value) + self.log_kernel(quickest)

    def sample(self, sample_shape: Any = ()) -> Tensor:
        # PyTorch has no sampler for unequal totals, and its cost grows with the total.
        rng = np.random.default_rng(int(torch.randint(2**62, ())))
        probs = self.probs.detach().cpu().double()
        counts = rng.multinomial(
            self.totals.round().long().cpu().numpy(),
            (probs / probs.sum(-1, keepdim=True)).numpy(),
            (*sample_shape, *self.batch_shape),
        )
        return torch.from_numpy(counts).to(self.components)

    def _combine(self) -> Tensor:
        if self.components.dim() == 2:
            return self.proportions @ self.components
        # Components that are sampled have leading dimensions of their own.
        return torch.einsum("...l,...lv->...v", self.proportions, self.components)


class MixtureMultinomial(FactorisedMultinomial):
    """`Multinomial(proportions @ components)`, in which each row has its own total.

    Args:
        proportions: (..., categories) shares, which sum to 1.
        components: (categories, features) probabilities, which sum to 1 in each category.
        totals: Each row's number of tokens, for `sample` and `mean`. `log_prob` takes the total
            from its value, which may be fractional or sparse.

    >>> components = torch.tensor([[1.0, 0.0], [0.5, 0.5]])
    >>> MixtureMultinomial(torch.tensor([0.5, 0.5]), components, totals=8).mean.tolist()
    [6.0, 2.0]
    """

    @property
    def probs(self) -> Tensor:
        return self._combine()

    def log_kernel(self, value: Values) -> Tensor:
        if not isinstance(value, SparseRows):
            return (value * (self._combine() + SMALLEST_PROBABILITY).log()).sum(-1)
        if self.proportions.dim() < 3:
            proportions = self.proportions.expand(value.shape[0], -1)
            return mixture_log_kernel(value, proportions, self.components)
        return mixture_log_kernels(value, self.proportions, self.components.T.contiguous())

    def curvature(self, value: Values) -> Tensor:
        by_feature = self.components.T.contiguous()
        value = value.quickest() if isinstance(value, SparseRows) else value
        if isinstance(value, Tensor):
            return grams(value / (self._combine() + _LEAST_ROOT).square(), by_feature)
        probabilities = products_at(value, self.proportions, by_feature) + _LEAST_ROOT
        return grams(value.with_values(value.values / probabilities.square()), by_feature)


class ShiftedMixture(MixtureMultinomial):
    """A mixture in which each row adds its own (features,) `shift` to every component's logits."""

    def __init__(
        self, proportions: Tensor, components: Tensor, totals: Tensor | float, shift: Tensor
    ) -> None:
        self.shift = shift - shift.detach().amax(-1, keepdim=True)
        self.gains = self.shift.exp()
        # Normalising the shifted components is the same as dividing the proportions.
        self.sums = self.gains @ components.T
        super().__init__(proportions / self.sums, components, totals)

    @property
    def probs(self) -> Tensor:
        return self._combine() * self.gains

    def log_kernel(self, value: Values) -> Tensor:
        return super().log_kernel(value) + (value.to_dense() * self.shift).sum(-1)

    def curvature(self, value: Values) -> Tensor:
        return super().curvature(value) / (self.sums[:, :, None] * self.sums[:, None])


class ProductMultinomial(FactorisedMultinomial):
    """`Multinomial(softmax(proportions @ components))`, where the components are logits."""

    @property
    def probs(self) -> Tensor:
        return self._combine().softmax(-1)

    def log_kernel(self, value: Values) -> Tensor:
        if isinstance(value, SparseRows):
            scores = (self.proportions * matmul(value, self.components.T)).sum(-1)
            return scores - row_sums(value, value.values) * self._combine().logsumexp(-1)
        return (value * self._combine().log_softmax(-1)).sum(-1)

    def curvature(self, value: Values) -> Tensor:
        # Centred, since a softmax sees only differences, and the two terms would nearly cancel.
        by_feature = (self.components - self.components.mean(0)).T
        probs, totals = self.probs, self.totals[:, None, None]
        means = probs @ by_feature
        return totals * (grams(probs, by_feature) - means[:, :, None] * means[:, None])


class ShiftedProduct(ProductMultinomial):
    """A product in which each row adds its own (features,) `shift` to the logits."""

    def __init__(
        self, proportions: Tensor, components: Tensor, totals: Tensor | float, shift: Tensor
    ) -> None:
        self.shift = shift
        super().__init__(proportions, components, totals)

    def log_kernel(self, value: Values) -> Tensor:
        return super().log_kernel(value.to_dense())

    def _combine(self) -> Tensor:
        return super()._combine() + self.shift


def log_coefficient(counts: Values) -> Tensor:
    """The logarithm of the number of orders in which each row's tokens could have come."""
    if isinstance(counts, Tensor):
        return (counts.sum(-1) + 1).lgamma() - (counts + 1).lgamma().sum(-1)
    return counts.keep(
        "log_coefficient",
        lambda x: (row_sums(x, x.values) + 1).lgamma() - row_sums(x, (x.values + 1).lgamma()),
    )
