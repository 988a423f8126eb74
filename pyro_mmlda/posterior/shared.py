"""A posterior over the decoders, links and effects, about their fitted values."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from pyro_mmlda.data.batch import Batch
from pyro_mmlda.models import sites
from pyro_mmlda.models.bayesian import BayesianModel
from pyro_mmlda.models.effects import PRIOR_SCALE
from pyro_mmlda.models.likelihoods import Mixture
from pyro_mmlda.models.likelihoods.base import Usage
from pyro_mmlda.models.priors import normal_scale
from pyro_mmlda.posterior.information import Experience, Mixing, simulated_information
from pyro_mmlda.posterior.row_density import Tensors

_MOST_LEAKING_CATEGORIES = 50
_LEAK_SCALE = 0.15
"""The prior's, for all of a category's leaks together. No probability may fall below 0."""


class SharedPosterior:
    """Each feature has an error of its own, and beside it moves with the whole `Mixing`."""

    def __init__(
        self,
        bayesian: BayesianModel,
        parts: list[str],
        blank_batch: Callable[[int], Batch],
        shared: Tensors,
        experience: Experience,
        feature_priors: Tensors,
    ) -> None:
        """`parts` are the concepts whose rows mix their categories."""
        self.bayesian, model, structure = bayesian, bayesian.model, bayesian.structure
        self.feature_priors = feature_priors
        self.mixing = Mixing(
            bayesian.parents, list(filter(self._may_leak, parts)), model.prevalence_effects
        )
        found = simulated_information(model, blank_batch, shared, experience, self.mixing)
        self.of_content, self.usages = found.of_content, {}
        for name, decoder in bayesian.decoders.items():
            shares = model.mix(name, found.shares)
            total = experience.n_observed[name] * experience.token_weight(name, decoder.kind)
            self.usages[name] = Usage.of(shares, total / len(shares))
        self.shapes = self.mixing.shapes(structure.sizes)
        self.root = self._covariance_root(found.of_mixing)

    @torch.no_grad()
    def draw(self) -> Tensors:
        """A value for each of the `BayesianModel`'s own sites."""
        model = self.bayesian.model
        values: Tensors = {}
        for name, decoder in self.bayesian.decoders.items():
            values |= decoder.draw_about_estimates(self.usages[name], self.feature_priors[name])
        for effects in (x for x in model.effects().values() if x.site in self.of_content):
            known = effects.contrasts()[0][:, None] * self.of_content[effects.site].float()
            values[effects.site] = effects.moved(
                torch.randn_like(known) / (known + PRIOR_SCALE**-2).sqrt()
            )
        matrices = iter(self._draw_mixing())
        for child, parent in self.mixing.links.items():
            logits = model.nodes[parent].present_logits()[child] + next(matrices)
            values[sites.links(child)] = logits.softmax(1)
        for concept, leaks in zip(self.mixing.leaks, matrices, strict=False):
            for site in map(sites.components, model.structure.members[concept]):
                values[site] = _leaked(values[site], leaks)
        if prevalence := self.mixing.prevalence:
            values[prevalence.site] = prevalence.moved(next(matrices))
        return values

    def _may_leak(self, concept: str) -> bool:
        structure, decoders = self.bayesian.structure, self.bayesian.decoders
        names = structure.members[concept]
        are_plain = all(
            isinstance(decoders.get(m), Mixture) and len(structure.owners(m)) == 1 for m in names
        )
        return bool(names) and are_plain and structure.sizes[concept] <= _MOST_LEAKING_CATEGORIES

    def _covariance_root(self, information: Tensor) -> Tensor:
        priors, sizes = self.bayesian.model.priors, self.bayesian.structure.sizes
        scales = [normal_scale(priors.alpha_c[c], sizes[c]) for c in self.mixing.links]
        scales += [_LEAK_SCALE / sizes[c] for c in self.mixing.leaks]
        scales += [PRIOR_SCALE] * bool(self.mixing.prevalence)
        counts = torch.tensor([math.prod(shape) for shape in self.shapes], dtype=torch.long)
        of_priors = information.new_tensor(scales).pow(-2).repeat_interleave(counts)
        if information.dim() == 1:
            return (information + of_priors).rsqrt().float()
        return torch.linalg.cholesky(information + of_priors.diag()).inverse().T.float()

    def _draw_mixing(self) -> list[Tensor]:
        noise = torch.randn(len(self.root))
        entries = self.root @ noise if self.root.dim() > 1 else self.root * noise
        parts = entries.split([math.prod(shape) for shape in self.shapes])
        return [part.view(shape) for part, shape in zip(parts, self.shapes, strict=True)]


def _leaked(phi: Tensor, leaks: Tensor) -> Tensor:
    change = leaks @ phi - leaks.sum(1, keepdim=True) * phi
    # A probability that is smaller than its change hardly moves, since it could only rise.
    ratios = (change / phi).clamp(-1e6, 1e6)
    found = phi * (1 + ratios / (1 + ratios.square()))
    return found / found.sum(1, keepdim=True)
