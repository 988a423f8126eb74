"""Deep-mMLDA's generative model, with the hooks that variants override."""

from collections.abc import Mapping
from typing import Any

import pyro
import torch
from pyro.distributions import TorchDistribution, constraints
from torch import Tensor

from pyro_mmlda.data.structure import TOPICS, Structure
from pyro_mmlda.distributions.normal import DiagonalNormal, shifted
from pyro_mmlda.models import sites
from pyro_mmlda.models.calls import drawn
from pyro_mmlda.models.effects import Effects, PrevalenceEffects
from pyro_mmlda.models.graph import NodePriors, TopicModel
from pyro_mmlda.models.likelihoods import BUILT_IN, Likelihood
from pyro_mmlda.models.links import SoftmaxLink
from pyro_mmlda.models.priors import Concentrations


class DeepModel(TopicModel):
    """Eq. 1-3 of Aoki et al., at any depth. For the top node, and a concept c with the parent p:

    z   ~ Normal(0, s)                  theta   = softmax(z)
    z_c ~ Normal(theta_p B_c, sigma_c)  theta_c = softmax(z_c)
    x_m ~ likelihood_m(theta_c)

    Called with a batch, it returns the proportions by concept. The topics are added after
    pre-training. Until then the root concepts are independent.

    To change it, override `topic_prior`, `concept_priors`, `child_priors` or `forward`, and name
    the subclass as an estimator's `model_class`. The estimator creates it.

    Args:
        structure: The checked tree of concepts.
        priors: The concentrations in use.
        likelihoods: Each modality's likelihood.

    >>> from pyro.distributions import StudentT
    >>> from pyro_mmlda import DeepMMLDA
    >>> class HeavyTailed(DeepModel):
    ...     def topic_prior(self):
    ...         return StudentT(5.0, self.origin.expand(self.topics.n_latents), 1.0).to_event(1)
    >>> class HeavyTailedMMLDA(DeepMMLDA):
    ...     model_class = HeavyTailed
    >>> model, guide, batch = HeavyTailedMMLDA(2).build([[9, 0], [8, 1], [0, 9]])
    >>> pyro.poutine.trace(model)(batch)["concept"].shape
    torch.Size([3, 2])
    """

    prevalence_effects: PrevalenceEffects | None

    def __init__(
        self, structure: Structure, priors: Concentrations, likelihoods: Mapping[str, Likelihood]
    ) -> None:
        super().__init__(structure, priors, likelihoods)
        for concept in structure.members:
            self.nodes[concept] = SoftmaxLink(concept, structure, priors)
        self.register_module("prevalence_effects", None)

    @property
    def topics(self) -> Any:
        """The link of the top node, once there is one."""
        return self.nodes.get(self.structure.top)

    def is_built_in(self) -> bool:
        """Whether none of it is the user's code, so that its form is known."""
        kinds = {type(likelihood) for _, likelihood in self.likelihoods.items()}
        return type(self) is DeepModel and kinds <= set(BUILT_IN.values())

    def topic_prior(self) -> TorchDistribution:
        """The prior of the top node's latent."""
        prior, effects = self.topics.prior(self.origin), self.prevalence_effects
        return (
            DiagonalNormal(prior.loc, prior.scale * effects.remaining_spread())
            if effects
            else prior
        )

    def concept_priors(self, theta: Tensor | None) -> NodePriors:
        """The prior of each root concept's logits, given the topic proportions if there are any."""
        if theta is not None:
            return self.topics.below(theta)
        if self.topics is not None:
            return {self.structure.top: self.topic_prior()}
        return {c: self.nodes[c].prior(self.origin) for c in self.structure.children[TOPICS]}

    def top_priors(self) -> NodePriors:
        priors = {TOPICS: self.topic_prior()} if TOPICS in self.nodes else self.concept_priors(None)
        _check_on_logits(priors)
        if self.prevalence_effects is None:
            return priors
        top = self.structure.top
        return {top: shifted(priors[top], self.prevalence_effects(self.batch))}

    def child_priors(self, node: str, theta: Tensor) -> NodePriors:
        priors = self.concept_priors(theta) if node == TOPICS else self.nodes[node].below(theta)
        _check_on_logits(priors)
        return priors

    def parameter_prior(self) -> None:
        """The ELBO's term for the sites of a `BayesianModel`, under a point mass on each."""
        terms = [
            likelihood.log_prior()
            for name, likelihood in self.likelihoods.items()
            if not _is_drawn(name, likelihood)
        ]
        terms += [effects.log_prior() for effects in self.effects().values()]
        if present := [term for term in terms if term is not None]:
            pyro.factor(sites.PARAMETER_PRIOR, torch.stack(present).sum())

    def effects_per_unit(self) -> dict[tuple[str, str | None], Tensor]:
        """By covariate and modality, which is None for prevalence."""
        return {
            (name, modality): self.topics.logit_shifts(slopes) if modality is None else slopes
            for modality, effects in self.effects().items()
            for name, slopes in effects.per_unit().items()
        }

    def effects(self) -> dict[str | None, Effects]:
        """Those on each modality and, under None, those on none of them but on prevalence."""
        found = {name: likelihood.content_effects for name, likelihood in self.likelihoods.items()}
        pairs = [(None, self.prevalence_effects), *found.items()]
        return {name: effects for name, effects in pairs if effects is not None}


def _is_drawn(modality: str, likelihood: Likelihood) -> bool:
    """Then its prior is a constant, which for a wide decoder takes long to compute."""
    return type(likelihood) in BUILT_IN.values() and drawn(sites.components(modality)) is not None


def _check_on_logits(priors: NodePriors) -> None:
    for node, prior in priors.items():
        support = prior.support
        while hasattr(support, "base_constraint"):
            support = support.base_constraint
        if prior.event_dim != 1 or not isinstance(support, type(constraints.real)):
            owner = "the topics" if node == TOPICS else f"concept {node!r}"
            raise ValueError(
                f"The prior of {owner} is over logits, so it must cover all real vectors, as "
                f"Normal(loc, scale).to_event(1) does. This {type(prior).__name__} has the support "
                f"{prior.support}."
            )
