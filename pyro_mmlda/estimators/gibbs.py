"""mMLDA by Gibbs sampling."""

import uuid
from collections.abc import Mapping
from typing import Any

import pandas as pd
import torch
from pyro import poutine
from pyro.infer.autoguide import AutoNormal, init_to_value
from torch import Tensor, nn

from pyro_mmlda.data.batch import Batch, Batcher
from pyro_mmlda.data.matrices import row_totals
from pyro_mmlda.data.multimodal import MultimodalData, as_multimodal
from pyro_mmlda.data.structure import Concept, refuse_unused
from pyro_mmlda.data.weights import WeightsOption
from pyro_mmlda.estimators.bayesian import BayesianEstimator
from pyro_mmlda.mcmc.chains import FIT, run_chains
from pyro_mmlda.mcmc.matching import match_draws, renumber
from pyro_mmlda.mcmc.sampling import Draws, Sampling
from pyro_mmlda.models import sites
from pyro_mmlda.models.base import Proportions
from pyro_mmlda.models.dirichlet import DirichletModel
from pyro_mmlda.models.likelihoods import Likelihood, Mixture
from pyro_mmlda.models.named import NamedTensors
from pyro_mmlda.models.priors import Priors
from pyro_mmlda.posterior import fold_in
from pyro_mmlda.start.memberships import Start, cluster_topics, link_frequencies
from pyro_mmlda.svi.elbo import Program


class GibbsMMLDA(BayesianEstimator):
    """The original mMLDA, fitted by exact Gibbs sampling on the CPU.

    It starts where `DeepMMLDA` does and has the same methods, which use the posterior mean of the
    chain that fits best. An integer in place of `concepts` gives MLDA, or LDA.

    >>> from pyro_mmlda.datasets import load_digits
    >>> GibbsMMLDA(10, random_state=0).fit(load_digits().X).components_["top"].shape
    (10, 32)
    """

    _default_priors = Priors(alpha=0.1, alpha_c=0.1, beta=0.1, anchor=0)
    _facts = (*BayesianEstimator._facts, "draw_shape_", "training_digest_")

    def __init__(
        self,
        concepts: Mapping[str, Concept] | int,
        n_topics: int | None = None,
        *,
        weights: WeightsOption = "auto",
        priors: Priors = Priors(),
        sampling: Sampling = Sampling(),
        random_state: Any = None,
    ) -> None:
        self.concepts = concepts
        self.n_topics = n_topics
        self.weights = weights
        self.priors = priors
        self.sampling = sampling
        self.random_state = random_state

    @property
    def draws_(self) -> Draws:
        """Every chain's psi and phi, with categories and topics numbered alike throughout."""
        stored: Any = self.modules_["draws"]
        latents = stored.as_dict()
        fit = latents.pop(FIT)
        return Draws("Gibbs", latents, {FIT: fit})

    def _fit(self, X: Any, validation: Any) -> None:
        if validation is not None:
            raise ValueError("Gibbs sampling does not stop early, so it takes no validation rows.")
        self.sampling.check()
        batcher = self._start(X)
        draws, history = run_chains(self.model_, batcher.whole(), self.sampling)
        best = int(draws.stats[FIT].mean(1).argmax())
        for name, mean in match_draws(draws, self.model_, best).items():
            self.model_.estimates[name] = mean
        self.modules_["draws"] = NamedTensors(draws.latents | draws.stats)
        self.draw_shape_, self.history_ = list(draws.shape), pd.DataFrame(history)
        self.training_digest_ = batcher.data.digest()
        self._count_categories(batcher.data)

    def _start(self, X: Any) -> Batcher:
        data = as_multimodal(X)
        if self.priors.anchor:
            refuse_unused(self.priors, ["anchor"], "Gibbs sampling has no anchor")
        batcher = self._prepare(data, dict.fromkeys(data.matrices, "tokens"))
        start = Start.find(batcher, self.structure_)
        model = DirichletModel(self.structure_, self.priors_)
        for name in self.structure_.widths:
            model.estimates[sites.components(name)] = start.categories(
                name, self.priors_
            ).frequencies()
        if self.structure_.n_topics:
            topics = cluster_topics(start.members, self.n_topics_)
            for concept, members in start.members.items():
                model.estimates[sites.links(concept)] = link_frequencies(topics, members)
        self.modules_ = nn.ModuleDict({"model": model})
        return batcher

    def _assemble(self) -> None:
        model = DirichletModel(self.structure_, self.priors_)
        shapes = {
            name: (*self.draw_shape_, *x.shape) for name, x in model.estimates.as_dict().items()
        }
        draws = {name: torch.empty(shape) for name, shape in shapes.items()}
        draws[FIT] = torch.empty(self.draw_shape_, dtype=torch.float64)
        self.modules_ = nn.ModuleDict({"model": model, "draws": NamedTensors(draws)})

    def _proportions(self, batch: Batch) -> Proportions:
        return fold_in.fold_in(self.model_, batch)

    def _draws(self, batch: Batch, thorough: bool = False) -> Proportions:
        # New tokens follow theta psi, whatever the categories of the row's other tokens were.
        theta = self._proportions(batch)[self.model_.top]
        return self.model_.spread(theta[None], self.model_.estimates.as_dict())

    def _log_evidence(self, batch: Batch) -> Tensor:
        # Stored in float32 they sum to a little off 1, which a very long row would multiply.
        estimates = {n: x / x.sum(1, True) for n, x in self.model_.estimates.as_dict().items()}
        return fold_in.log_evidence(self.model_, [estimates], batch)[0]

    def _likelihood(self, modality: str) -> Likelihood:
        return Mixture.fixed_at(self.model_.estimates[sites.components(modality)])

    def _categories_given(self, concept: str, theta: Tensor) -> Tensor:
        return theta @ self.model_.estimates[sites.links(concept)]

    def _n_exported_draws(self, n_draws: int | None) -> int:
        return self.draw_shape_[0] * self.draws_.thinned(n_draws).shape[1]

    def _posterior(self, batch: Batch, n_draws: int | None, with_stats: bool) -> Draws:
        return fold_in.add_theta(self.model_, self.draws_.thinned(n_draws), batch)

    def _nuts_starts(self, batch: Batch, n_chains: int) -> list[dict[str, Tensor]]:
        # Gibbs draws lie at the simplex's very edge, where NUTS's coordinates lose all precision.
        draws = self._posterior(batch, 1, False).each()
        return [
            {n: 0.99 * x + 0.01 * x.mean(-1, keepdim=True) for n, x in d.items()} for d in draws
        ]

    def _align(self, draws: Draws) -> None:
        renumber(draws, self.model_, self.model_.estimates.as_dict())

    def _why_no_loo(self, data: MultimodalData, refitted: bool) -> str | None:
        if not refitted and data.digest() != self.training_digest_:
            return "X is not the data that the chains saw; only weights=None leaves outliers in it"
        if self.weighting_.row_lengths or set(self.weights_.values()) != {1.0}:
            return "the modality weights temper the posterior; fit with weights=None"
        if not refitted and any(
            row_totals(x, lambda v: v % 1).any() for x in data.matrices.values()
        ):
            return "the chains saw fractional counts rounded to tokens"
        return None

    def _row_log_likelihood(self, draws: Draws, batch: Batch) -> Tensor:
        return fold_in.log_evidence(self.model_, draws.each(), batch).unflatten(0, draws.shape)

    def _point_model(self) -> Program:
        return poutine.condition(self.model_, self.model_.estimates.as_dict())

    def _stock_programs(self, modules: Any) -> tuple[Program, Program]:
        model = modules["model"]
        guide = AutoNormal(model, init_loc_fn=init_to_value(values=model.estimates.as_dict()))
        # Every AutoNormal has the same name in Pyro's store, where two would share parameters.
        guide._pyro_name = f"guide_{uuid.uuid4().hex[:8]}"
        return model, guide
