"""The multinomial likelihoods."""

from collections.abc import Mapping

import pyro.distributions as dist
from pyro.distributions import TorchDistribution
from torch import Tensor, nn

from pyro_mmlda.data.batch import Values
from pyro_mmlda.data.schema import Kind
from pyro_mmlda.distributions import MixtureMultinomial, ProductMultinomial
from pyro_mmlda.distributions.multinomial import (
    FactorisedMultinomial,
    ShiftedMixture,
    ShiftedProduct,
)
from pyro_mmlda.models import sites
from pyro_mmlda.models.calls import drawn
from pyro_mmlda.models.categories import Categories
from pyro_mmlda.models.likelihoods.base import BuiltIn, Usage

_LEAST_PROBABILITY = 1e-30


class _Multinomial(BuiltIn):
    kind: Kind = "tokens"
    concentration: Tensor

    def setup(self, start: Categories) -> None:
        self.logits = nn.Parameter(start.frequencies().log())
        self.register_buffer("concentration", start.beta + start.anchor * start.counts())

    def log_prior(self) -> Tensor:
        # Over logits, a Dirichlet's density has the concentration as its exponent, not 1 less.
        return (self.concentration * self.logits.log_softmax(-1)).sum()

    def site_priors(self, beta: float) -> dict[str, TorchDistribution]:
        prior = dist.Dirichlet(self.logits.new_tensor(beta).expand(self.logits.shape))
        return {sites.components(self.modality): prior.to_event(1)}

    def estimates(self) -> dict[str, Tensor]:
        return {sites.components(self.modality): self.logits.softmax(-1)}

    def components(self, values: Mapping[str, Tensor]) -> Tensor:
        return values[sites.components(self.modality)]

    def draw_about_estimates(self, usage: Usage, beta: Tensor) -> dict[str, Tensor]:
        means, tokens = self._means_and_tokens(usage, beta)
        found = means * dist.Gamma(tokens + beta, tokens + beta).sample()
        found = (found / found.sum(1, keepdim=True)).clamp_min(_LEAST_PROBABILITY)
        return {sites.components(self.modality): found}

    def _means_and_tokens(self, usage: Usage, beta: Tensor) -> tuple[Tensor, Tensor]:
        """Each probability's posterior mean, and the count that would make it as well known."""
        raise NotImplementedError

    def curvature(self, row: FactorisedMultinomial, x: Values) -> Tensor:
        return row.curvature(x)

    def add_features(self, places: Tensor, priors: Tensor, tokens: Tensor) -> None:
        """Around the old ones' `places`, as if they had been 0 in each category's `tokens`.

        `priors` has the prior count of every feature, old or new.
        """
        logits, priors = self.logits.detach(), priors.to(self.logits)
        totals = tokens.to(logits) + priors[places].sum()
        unseen = (logits.logsumexp(1) - totals.log())[:, None] + priors.log()
        self.logits = nn.Parameter(unseen.index_copy_(1, places, logits))
        wider = priors.repeat(len(logits), 1)
        self.concentration = wider.index_copy_(1, places, self.concentration)

    def remember(self, rows: Tensor, length: float) -> None:
        self.concentration = (rows[:, None] * length + 1) * self.logits.detach().softmax(-1)


class Mixture(_Multinomial):
    """`Multinomial(theta softmax(W))`, mMLDA's own likelihood. Its cost follows the non-zeros."""

    step_scale = 8.0  # A rare feature's logit has far to go.

    def forward(self, proportions: Tensor, totals: Tensor) -> TorchDistribution:
        phi = drawn(sites.components(self.modality))
        phi = self.logits.softmax(-1) if phi is None else phi
        if isinstance(shift := self.content_shift(), Tensor):
            return ShiftedMixture(proportions, phi, totals, shift)
        return MixtureMultinomial(proportions, phi, totals)

    def _means_and_tokens(self, usage: Usage, beta: Tensor) -> tuple[Tensor, Tensor]:
        phi = self.logits.softmax(-1)
        variances = (usage.surroundings @ phi + _LEAST_PROBABILITY) / usage.weights
        # Other categories may hide a feature's tokens, and then even an estimate of 0 is unsure.
        return phi + beta.clamp_max(0.5) * variances.sqrt(), phi.square() / variances

    def expected(self, draws: Tensor) -> Tensor:
        return super().expected(draws.mean(0, keepdim=True))  # It is linear in the proportions.


class Product(_Multinomial):
    """`Multinomial(softmax(theta W))`, eq. 1 of the paper. Its cost follows rows x features."""

    step_scale = 2.0

    def forward(self, proportions: Tensor, totals: Tensor) -> TorchDistribution:
        phi = drawn(sites.components(self.modality))
        logits = self.logits if phi is None else phi.log()
        if isinstance(shift := self.content_shift(), Tensor):
            return ShiftedProduct(proportions, logits, totals, shift)
        return ProductMultinomial(proportions, logits, totals)

    def _means_and_tokens(self, usage: Usage, beta: Tensor) -> tuple[Tensor, Tensor]:
        return self.logits.softmax(-1), usage.weights * (usage.surroundings @ self.logits).softmax(
            -1
        )
