"""Deep-mMLDA."""

import copy
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
import torch
from pyro import poutine
from torch import Tensor, nn

from pyro_mmlda.data import processes
from pyro_mmlda.data.batch import Batch, Batcher
from pyro_mmlda.data.epochs import Epochs
from pyro_mmlda.data.matrices import Array
from pyro_mmlda.data.multimodal import MultimodalData, as_multimodal
from pyro_mmlda.data.sample import check_same_everywhere
from pyro_mmlda.data.structure import Concept, refuse_unused
from pyro_mmlda.data.weights import WeightsOption
from pyro_mmlda.engines import stages
from pyro_mmlda.estimators.base import check_encoders, reads_fit
from pyro_mmlda.estimators.bayesian import BayesianEstimator
from pyro_mmlda.guides.deep import DeepGuide
from pyro_mmlda.guides.encoders import CountEncoder, RealEncoder, UserEncoder
from pyro_mmlda.mcmc.sampling import Draws
from pyro_mmlda.models.base import Proportions
from pyro_mmlda.models.categories import Categories
from pyro_mmlda.models.deep import DeepModel
from pyro_mmlda.models.likelihoods import (
    BUILT_IN,
    Gaussian,
    Likelihood,
    LikelihoodsOption,
    Mixture,
    resolve_likelihoods,
)
from pyro_mmlda.models.links import SoftmaxTopics
from pyro_mmlda.models.priors import Priors
from pyro_mmlda.models.registered import Registered
from pyro_mmlda.posterior import importance
from pyro_mmlda.posterior.guide_draws import draw_from_guide, pareto_k
from pyro_mmlda.posterior.proportions import proportions_from
from pyro_mmlda.runtime.isolation import in_turn, isolated, resolve_seed
from pyro_mmlda.start.memberships import CLASSES_ANCHOR, Start, cluster_topics
from pyro_mmlda.svi.elbo import Program
from pyro_mmlda.svi.loop import DEFAULTS, SVILoop
from pyro_mmlda.svi.training import Training

_MAX_TRAINING_ROWS, _MAX_TRAINING_ENTRIES = 16_384, 2_000_000
_N_DRAWS = 32
_PRETRAINING_STEPS, _PARTIAL_STEPS = 20, 30
_HIDING = 0.1
_N_EXPORTED_DRAWS = 200


class DeepMMLDA(BayesianEstimator):
    """Multilayered multimodal LDA with an amortized guide, fitted by SVI (Aoki et al.).

    `concepts` maps names to `Concept`s, tied together by `n_topics` topics (by default as many as
    the largest concept has categories). An integer in its place gives a flat model: MLDA, or LDA.

    >>> from pyro_mmlda.datasets import make_smart_house
    >>> house = make_smart_house(inputs=4)
    >>> mmlda = DeepMMLDA(house.concepts, n_topics=17, random_state=0).fit(house.X)
    >>> mmlda.predict_modality({"angles": house.X["angles"]}, "object_word").shape
    (446, 31)
    """

    _default_priors = Priors(alpha=0.5, alpha_c=0.4, beta=0.1, anchor=CLASSES_ANCHOR)
    model_class: ClassVar[type[DeepModel]] = DeepModel
    guide_class: ClassVar[type[DeepGuide]] = DeepGuide
    _replaceable = frozenset({"model_class", "guide_class"})

    def __init__(
        self,
        concepts: Mapping[str, Concept] | int,
        n_topics: int | None = None,
        *,
        likelihoods: LikelihoodsOption = None,
        encoders: Mapping[str, nn.Module] | None = None,
        weights: WeightsOption = "auto",
        priors: Priors = Priors(),
        training: Training = Training(),
        device: str | torch.device = "auto",
        random_state: Any = None,
    ) -> None:
        self.concepts = concepts
        self.n_topics = n_topics
        self.likelihoods = likelihoods
        self.encoders = encoders
        self.weights = weights
        self.priors = priors
        self.training = training
        self.device = device
        self.random_state = random_state

    @property
    def guide_(self) -> Any:
        return self.modules_["guide"]

    @in_turn()
    @processes.together()
    def partial_fit(self, X: Any, y: Any = None) -> Self:
        """Learn from more rows, without the earlier ones. The first call is `fit`.

        The categories and topics keep their numbers. The rows move them in proportion to their
        share of all rows so far, so the first call should hold some of every category.
        """
        if not hasattr(self, "modules_"):
            return self.fit(X)
        for name, value in self.get_params(deep=False).items():
            if name != "training" and value != self.fitted_parameters_[name]:
                raise ValueError(f"partial_fit cannot follow a change of {name}. Call fit.")
        self._check_training()
        updated, seed = copy.copy(self), resolve_seed([self.seed_, self.n_rows_])
        with isolated(seed, self.device_), self._stoppable():
            check_same_everywhere(data := self._further_rows(X))
            updated.modules_ = copy.deepcopy(self.modules_)
            updated._learn_more(data)
            self.__dict__ = updated.__dict__
        return self

    @reads_fit
    def pareto_k(self, X: Any) -> Array:
        """For each row, how far the guide is from its posterior.

        Below 0.5 it is close. Above 0.7 its draws miss part of the posterior, so use `nuts` where
        the row's uncertainty matters.
        """
        return self._map(self._check(X), lambda batch: pareto_k(*self._programs_for(batch), batch))

    def _fit(self, X: Any, validation: Any) -> None:
        batcher = self._prepare_options(X)
        held_out = None if validation is None else self._batcher(self._further_rows(validation))
        start = self._start_concepts(batcher)
        traceable = not self._is_variant()
        loop = SVILoop(self.model_, self.guide_, self.training, traceable, self.checkpoint_)
        epochs = self._epochs(batcher)
        self._train(loop, start, epochs, None if held_out is None else self._epochs(held_out))
        self.history_ = pd.DataFrame(loop.history)
        self._count_categories(batcher.data)

    def _train(
        self, loop: SVILoop, start: Start, epochs: Epochs, validation: Epochs | None
    ) -> None:
        self._pretrain(loop, epochs)
        if self.structure_.n_topics:
            self._start_topics(stages.current_members(self.guide_, start))
        loop.converge(epochs, validation)

    def _pretrain(self, loop: SVILoop, epochs: Epochs) -> None:
        n_steps = self.training.pretraining_steps
        if n_steps is None:
            n_steps = _PRETRAINING_STEPS if self.structure_.n_topics else 0
        loop.run_steps(epochs, n_steps, "pretraining")

    def _learn_more(self, data: MultimodalData) -> None:
        history, earlier_sizes = self.history_, self.category_sizes_
        self.n_rows_ += len(data)
        self.fitted_parameters_ = self.get_params(deep=False)
        self.guide_.hiding = self._hiding()
        for name, likelihood in self.model_.likelihoods.items():
            sizes = [earlier_sizes[owner] for owner in self.structure_.owners(name)]
            rows = self.model_.origin.new_tensor(np.concatenate(sizes)) / len(sizes)
            likelihood.remember(self.weights_[name] * rows, self.row_lengths_[name])
        # The networks and links have no such prior, so a lower rate keeps what they know.
        rate = (self.training.learning_rate or DEFAULTS["learning_rate"]) * len(data) / self.n_rows_
        loop = SVILoop(self.model_, self.guide_, replace(self.training, learning_rate=rate))
        position = history.reindex(columns=["epoch", "step"]).max().fillna(0)
        loop.n_epochs, loop.n_steps = map(int, position)
        epochs = self._epochs(self._batcher(data))
        loop.run_steps(epochs, max(_PARTIAL_STEPS, 2 * len(epochs)), "partial")
        self.history_ = pd.concat([history, pd.DataFrame(loop.history)], ignore_index=True)
        self._count_categories(data)
        for concept, earlier in earlier_sizes.items():
            self.category_sizes_[concept] += earlier

    def _start(self, X: Any) -> None:
        start = self._start_concepts(self._prepare_options(X))
        if self.structure_.n_topics:
            self._start_topics(start.members)

    def _prepare_options(self, X: Any) -> Batcher:
        data = as_multimodal(X)
        check_encoders(self.encoders, "modality", data.matrices)
        likelihoods = resolve_likelihoods(self.likelihoods, data.matrices)
        batcher = self._prepare(data, {name: chosen.kind for name, chosen in likelihoods.items()})
        self._check_training()
        beta = self.priors.beta
        gaussian = {name for name, chosen in likelihoods.items() if isinstance(chosen, Gaussian)}
        if gaussian & set(beta) if isinstance(beta, Mapping) else gaussian == set(likelihoods):
            refuse_unused(self.priors, ["beta"], f"{sorted(gaussian)} are Gaussian, not counts")
        if not self.structure_.n_topics and self.model_class.topic_prior != DeepModel.topic_prior:
            raise ValueError(
                f"{self.model_class.__name__} overrides topic_prior, but a flat model has no "
                "topics. Override concept_priors, which gives the prior of its categories."
            )
        return batcher

    def _check_training(self) -> None:
        self.training.check()
        if self.training.hiding and len(self.structure_.widths) == 1:
            refuse_unused(self.training, ["hiding"], "the only modality is never hidden")

    def _hiding(self) -> float:
        return _HIDING if self.training.hiding is None else self.training.hiding

    def _start_concepts(self, batcher: Batcher) -> Start:
        start = self._find_start(batcher)
        if self.priors.anchor is None:
            start = start.with_admixtures()
            self.priors_ = self.priors_.with_anchors(start.anchors())
        self._create(
            {name: start.categories(name, self.priors_) for name in self.structure_.widths}
        )
        self.modules_.to(self.device_).eval()
        for name in self.encoders or {}:
            stages.teach_encoder(name, self.guide_.encoders[name], start)
        return start

    def _find_start(self, batcher: Batcher) -> Start:
        return Start.find(batcher, self.structure_)

    def _start_topics(self, members: dict[str, Tensor]) -> None:
        self._add_topics()
        stages.start_topics(self.guide_, cluster_topics(members, self.n_topics_), members)
        self.modules_.to(self.device_).eval()

    def _assemble(self) -> None:
        widths, size = self.structure_.widths, self.structure_.total_categories
        self._create({name: Categories.blank(size(name), widths[name]) for name in widths})
        if self.structure_.n_topics:
            self._add_topics()

    def _create(self, categories: Mapping[str, Categories]) -> None:
        """Create the model and the guide, as yet without an upper layer."""
        likelihoods = resolve_likelihoods(self.likelihoods, categories)
        for name, likelihood in likelihoods.items():
            likelihood.setup(categories[name])
        model = self.model_class(self.structure_, self.priors_, likelihoods)
        encoders = {name: self._encoder(name, found) for name, found in categories.items()}
        guide = self.guide_class(model, encoders, self._hiding())
        self.modules_ = nn.ModuleDict({"model": model, "guide": guide})

    def _encoder(self, modality: str, start: Categories) -> nn.Module:
        if self.encoders and modality in self.encoders:
            module = copy.deepcopy(self.encoders[modality])
            return UserEncoder(module, self.schema_.shapes[modality], len(start.means))
        return RealEncoder(start) if self.schema_.kinds[modality] == "real" else CountEncoder(start)

    def _add_topics(self) -> None:
        self.model_.topics = SoftmaxTopics(self.n_topics_, self.structure_, self.priors_)
        self.guide_.add_topics(self.n_topics_, self.n_topics_)

    def _epochs(self, batcher: Batcher) -> Epochs:
        # Each step also updates every parameter, which larger batches repay on large data.
        wanted = min(max(512, len(batcher) // 24), _MAX_TRAINING_ROWS)
        row_entries = 1 + batcher.n_entries() // len(batcher) + self._dense_width()
        automatic = min(wanted, max(_MAX_TRAINING_ENTRIES // row_entries, self._batch_rows()))
        return Epochs(batcher, self.training.batch_size or automatic)

    def _is_variant(self) -> bool:
        likelihoods = {type(likelihood) for _, likelihood in self.model_.likelihoods.items()}
        return self._infers_by_users_code() or not likelihoods <= set(BUILT_IN.values())

    def _infers_by_users_code(self) -> bool:
        is_built_in = (self.model_class, self.guide_class) == (DeepModel, DeepGuide)
        return not is_built_in or bool(self.fitted_parameters_["encoders"])

    def _dense_width(self) -> int:
        return sum(
            width
            for name, width in self.structure_.widths.items()
            if type(self._likelihood(name)) is not Mixture or name in (self.encoders or {})
        )

    def _proportions(self, batch: Batch) -> Proportions:
        if self._infers_by_users_code():
            with self._isolated():
                return proportions_from(self.model_, self.guide_, batch)
        with torch.inference_mode():
            return self.guide_.proportions_at_means(batch)

    def _draws(self, batch: Batch, thorough: bool = False) -> Proportions:
        if not thorough:
            return proportions_from(self.model_, self.guide_, batch, _N_DRAWS)
        refined = importance.refine(*self._programs_for(batch), batch)
        draws = [proportions_from(self.model_, refined, batch) for _ in range(_N_DRAWS)]
        return {level: torch.stack([draw[level] for draw in draws]) for level in draws[0]}

    def _log_evidence(self, batch: Batch) -> Tensor:
        return importance.log_evidence(*self._programs_for(batch), batch)

    def _programs_for(self, batch: Batch) -> tuple[DeepModel, DeepGuide]:
        return self.model_, self.guide_.settled_on(batch)

    def _likelihood(self, modality: str) -> Likelihood:
        return self.model_.likelihoods[modality]

    def _categories_given(self, concept: str, theta: Tensor) -> Tensor:
        return self.model_.concept_priors(theta)[concept].mean.softmax(-1)

    def _n_exported_draws(self, n_draws: int | None) -> int:
        return n_draws or _N_EXPORTED_DRAWS

    def _posterior(self, batch: Batch, n_draws: int | None, with_stats: bool) -> Draws:
        draws = draw_from_guide(*self._programs_for(batch), batch, self._n_exported_draws(n_draws))
        if with_stats:
            # Not in the log_likelihood group: with point estimates, az.loo would only see the fit.
            runs = (poutine.condition(self.model_, values) for values in draws.each(self.device_))
            rows = [importance.row_log_likelihood(run, batch, draws.latents) for run in runs]
            draws.stats["conditional_log_likelihood"] = torch.stack(rows)[None]
        return draws

    def _nuts_starts(self, batch: Batch, n_chains: int) -> list[dict[str, Tensor]]:
        return self._posterior(batch, n_chains, False).each(self.device_)

    def _why_no_loo(self, data: MultimodalData, refitted: bool) -> str | None:
        return "the decoders are point estimates, so LOO would repeat the training fit"

    def _stock_programs(self, modules: Any) -> tuple[Program, Program]:
        return Registered("model", modules["model"]), Registered("guide", modules["guide"])
