"""Fitting Deep-mMLDA and RSB-mMLDA: the start, pre-training, the topics, and joint training."""

import copy
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import pandas as pd
from torch import nn

from pyro_mmlda.data.batch import Batcher, inference_rows
from pyro_mmlda.data.checks import refuse_unused
from pyro_mmlda.data.epochs import Epochs
from pyro_mmlda.data.label_codes import LabelCodes
from pyro_mmlda.data.label_counts import LabelCounts
from pyro_mmlda.data.matrices import Array
from pyro_mmlda.data.sample import fingerprint
from pyro_mmlda.data.schema import Kind, Schema
from pyro_mmlda.data.structure import Structure
from pyro_mmlda.engines import stages
from pyro_mmlda.engines.absorbing import Absorber
from pyro_mmlda.engines.amortized import AmortizedEngine
from pyro_mmlda.engines.base import Problem
from pyro_mmlda.engines.labelled import fix_trust, holding_labelled
from pyro_mmlda.engines.narrowing import narrowed, used_columns, widen
from pyro_mmlda.engines.polishing import polish_parts
from pyro_mmlda.engines.remembering import first_memory, has_closed_form
from pyro_mmlda.engines.settings import Settings
from pyro_mmlda.engines.sizing import FixedSizes, GrowingSizes
from pyro_mmlda.growth.controller import Growth
from pyro_mmlda.guides.deep import DeepGuide
from pyro_mmlda.guides.encoders import (
    Encoder,
    UserEncoder,
)
from pyro_mmlda.guides.unmixing import ShareEncoder
from pyro_mmlda.models.categories import Categories
from pyro_mmlda.models.deep import DeepModel
from pyro_mmlda.models.effects import ContentEffects
from pyro_mmlda.models.likelihoods import (
    BUILT_IN,
    Gaussian,
    Likelihood,
    LikelihoodsOption,
    Mixture,
    resolve_likelihoods,
)
from pyro_mmlda.models.named import check_encoders
from pyro_mmlda.models.priors import Concentrations, Priors, refuse_beta_of_reals
from pyro_mmlda.runtime.isolation import torch_generator
from pyro_mmlda.start.memberships import Start
from pyro_mmlda.svi.loop import DEFAULTS, SVILoop
from pyro_mmlda.svi.training import Record, Training

_MAX_TRAINING_ROWS, _MAX_TRAINING_ENTRIES = 16_384, 2_000_000
_PRETRAINING_STEPS, _ADAPTING_STEPS, _PARTIAL_STEPS = 20, 40, 30
_HIDING = 0.1
_USUAL_CATEGORIES = 50
_VARIANT_STOPPING = {"patience": 50, "tolerance": 0.02}
"""Effects on prevalence, and what a variant adds, are not at the start and gain little a step."""


@dataclass(frozen=True)
class VariationalFitter:
    default_priors: ClassVar[Priors] = Priors(0.5, alpha_c=0.4, beta=0.1, anchor=0.0)
    model_class: type[DeepModel]
    guide_class: type[DeepGuide]
    likelihoods: LikelihoodsOption
    encoders: Mapping[str, nn.Module]
    priors: Priors
    training: Training
    growth: Growth | None

    def structure(self, concepts: Any, n_topics: Any, widths: Mapping[str, int]) -> Structure:
        structure = Structure.resolve(concepts, n_topics, widths, grows=self.growth is not None)
        self._check_options(structure)
        check_encoders(self.encoders, "modality", widths)
        refuse_beta_of_reals(self.priors, self.kinds(widths))
        return structure

    def kinds(self, modalities: Iterable[str]) -> dict[str, Kind]:
        return {m: x.kind for m, x in resolve_likelihoods(self.likelihoods, modalities).items()}

    def start(self, problem: Problem) -> AmortizedEngine:
        sizing = self._sizing()
        engine, start = self._start_concepts(problem, sizing)
        if problem.structure.n_topics:
            sizing.add_topics(engine, start, start.members, None)
        return engine

    def fit(self, problem: Problem) -> tuple[AmortizedEngine, list[Record]]:
        if not (used := used_columns(problem, self._narrowable(problem))):
            return self._train(problem)[:2]
        engine, history, start = self._train(narrowed(problem, used))
        widen(engine, problem, used, start)
        return engine, history

    def _narrowable(self, problem: Problem) -> list[str]:
        """The modalities of plain counts, if nothing of the user's own depends on their width."""
        schema = problem.rows.schema
        likelihoods = resolve_likelihoods(self.likelihoods, schema.kinds)
        is_usual = (self.model_class, self.guide_class) == (DeepModel, DeepGuide)
        if not is_usual or self.encoders or self.priors.beta is not None:
            return []
        if any(type(x) not in BUILT_IN.values() for x in likelihoods.values()):
            return []
        shifted = schema.covariates.content
        return [m for m, x in likelihoods.items() if type(x) is Mixture and not shifted.get(m)]

    def _train(self, problem: Problem) -> tuple[AmortizedEngine, list[Record], Start]:
        sizing, has_topics = self._sizing(), bool(problem.structure.n_topics)
        engine, start = self._start_concepts(problem, sizing)
        training, guide = self.training, engine.guide
        is_variant = guide.follows or self.model_class is not DeepModel
        if is_variant or engine.schema.covariates.prevalence:
            training = training.with_defaults(**_VARIANT_STOPPING)
        # The loss has a term for each category, so with many it never levels off as closely.
        excess = max(1, max(start.structure.n_categories.values()) / _USUAL_CATEGORIES)
        training = training.with_defaults(tolerance=DEFAULTS["tolerance"] * excess)
        loop = SVILoop(engine.model, guide, training, engine.is_built_in(), problem.checkpoint)
        loop.history, loop.refresh = sizing.history, guide.invert_decoders
        epochs = self._epochs(engine, problem.rows)
        held_out = None if problem.validation is None else self._epochs(engine, problem.validation)
        n_steps = self.training.pretraining_steps
        n_steps = _PRETRAINING_STEPS * has_topics if n_steps is None else n_steps
        with guide.holding(), holding_labelled(guide, start):
            loop.run_steps(epochs, n_steps, "pretraining")
            if has_topics:
                members = stages.current_members(guide, start)
                sizing.add_topics(engine, start, members, (loop, epochs))
            loop.converge(epochs, held_out)
            sizing.finish(engine, start, (loop, epochs))
        # Set lengths, validation rows and a request to stop each say where training is to end.
        is_open_ended = training.early_stopping and held_out is None and not loop.stopped
        if is_open_ended and polish_parts(engine, start, problem.rows, self.priors):
            engine.model.requires_grad_(False)
            loop.run_steps(epochs, _ADAPTING_STEPS, "adapting")
            engine.model.requires_grad_(True)
        for effects in engine.model.effects().values():
            effects.note_design(start.sample.in_order(1024))
        if guide.follows:
            engine.facts["fingerprint"] = fingerprint(problem.rows.data)
        if has_closed_form(engine):
            engine.remember(first_memory(engine, start))
        return engine, loop.history, start

    def blank(
        self, schema: Schema, structure: Structure, priors: Concentrations, facts: dict[str, Any]
    ) -> AmortizedEngine:
        widths, size = structure.widths, structure.total_categories
        parts = {c for c, choices in facts["start"].items() if choices["kind"].value == "parts"}
        categories = {
            name: Categories.blank(size(name), width, parts.isdisjoint(structure.owners(name)))
            for name, width in widths.items()
        }
        effects = {m: ContentEffects(m, schema) for m in widths if schema.covariates.content.get(m)}
        engine = self._create(schema, structure, priors, categories, effects)
        engine.facts = facts
        _hold_classes(engine)
        if structure.n_topics:
            self._sizing().add_blank_topics(engine)
        return engine.complete(engine.empty_rows(2))

    def absorb(
        self,
        engine: AmortizedEngine,
        rows: Batcher,
        labels: Mapping[str, LabelCodes],
        label_counts: Mapping[str, LabelCounts],
    ) -> tuple[AmortizedEngine, list[Record], dict[str, LabelCounts]]:
        """Another engine that knows these rows too, by closed forms, and what has grown."""
        self._check_options(engine.model.structure)
        absorber = Absorber(engine, self.blank, self.growth, dict(label_counts))
        absorber.absorb(rows, labels)
        return absorber.engine, absorber.history, absorber.label_counts

    def learn_more(
        self,
        engine: AmortizedEngine,
        rows: Batcher,
        earlier: Mapping[str, tuple[Array, float]],
        share: float,
        history: pd.DataFrame,
    ) -> list[Record]:
        """Train on rows that are this `share` of all so far.

        `earlier` has, for each modality, the weighted rows of its categories and their length.
        """
        self._check_options(structure := engine.model.structure)
        if fixed := [concept for concept in structure.members if concept in structure.automatic]:
            warnings.warn(
                f"partial_fit adds no category to {fixed}, since this model learns by gradient "
                "steps (see docs/online.md). Fit again to find new ones.",
                stacklevel=2,
            )
        engine.guide.hiding = self._hiding()
        engine.facts.pop("fingerprint", None)
        for name, (sizes, length) in earlier.items():
            engine.model.likelihoods[name].remember(engine.model.origin.new_tensor(sizes), length)
        # The networks and links have no such prior, so a lower rate keeps what they know.
        rate = (self.training.learning_rate or DEFAULTS["learning_rate"]) * share
        training = replace(self.training, learning_rate=rate)
        loop = SVILoop(engine.model, engine.guide, training, engine.is_built_in())
        loop.refresh = engine.guide.invert_decoders
        position = history.reindex(columns=["epoch", "step"]).max().fillna(0)
        loop.n_epochs, loop.n_steps = map(int, position)
        epochs = self._epochs(engine, rows)
        loop.run_steps(epochs, max(_PARTIAL_STEPS, 2 * len(epochs)), "partial")
        return loop.history

    def _start_concepts(
        self, problem: Problem, sizing: FixedSizes
    ) -> tuple[AmortizedEngine, Start]:
        settings = self._settings(problem.structure)
        kinds = settings.kinds(problem.structure)
        sizing.check_room(problem.structure, problem.labels)
        start = Start.find(
            problem.rows, problem.structure, torch_generator(), kinds, sizing.search, problem.labels
        )
        structure, priors = start.structure, settings.priors(problem.priors, start)
        observed = [concept for concept, names in structure.members.items() if names]
        for concept in observed:
            start.choices[concept]["guide"] = settings.guide(concept, start)
        categories = {name: start.categories(name, priors) for name in structure.widths}
        engine = self._create(problem.rows.schema, structure, priors, categories, start.effects)
        engine.facts["start"] = start.choices
        _hold_classes(engine)
        stages.start_amounts(engine.guide, start)
        for concept in (concept for concept in observed if start.kind(concept) == "classes"):
            stages.start_classifier(engine.guide, concept, start)
        fix_trust(engine.guide, start)
        for concept in dict.fromkeys(structure.parent_concepts.values()):
            stages.start_link(engine.guide, concept, start.members)
        engine.to(problem.rows.device).eval()
        for name in (name for name, effects in start.effects.items() if not effects.is_real):
            stages.start_correction(engine.guide, name, start)
        for name in self.encoders:
            stages.teach_encoder(engine.guide, name, start)
        return engine.complete(start.some_rows()), start

    def _settings(self, structure: Structure) -> Settings:
        is_usual = self.model_class.forward is DeepModel.forward and self.guide_class is DeepGuide
        likelihoods = resolve_likelihoods(self.likelihoods, structure.widths)
        return Settings(likelihoods, self.priors, self.encoders if is_usual else structure.widths)

    def _create(
        self,
        schema: Schema,
        structure: Structure,
        priors: Concentrations,
        categories: Mapping[str, Categories],
        effects: Mapping[str, ContentEffects],
    ) -> AmortizedEngine:
        """The model and the guide, as yet without topics."""
        likelihoods = resolve_likelihoods(self.likelihoods, categories)
        for name, likelihood in likelihoods.items():
            likelihood.modality = name
            likelihood.content_effects = copy.deepcopy(effects.get(name))
            likelihood.setup(categories[name])
        model = self.model_class(structure, priors, likelihoods)
        encoders = {
            name: self._encoder(likelihoods[name], schema, found, len(structure.owners(name)) > 1)
            for name, found in categories.items()
        }
        return AmortizedEngine(schema, self.guide_class(model, encoders, self._hiding()))

    def _encoder(
        self, likelihood: Likelihood, schema: Schema, start: Categories, is_shared: bool
    ) -> Encoder:
        if (modality := likelihood.modality) in self.encoders:
            module = copy.deepcopy(self.encoders[modality])
            return UserEncoder(modality, module, schema.shapes[modality], len(start.means))
        is_linear = type(likelihood) is Mixture and not likelihood.content_effects
        if is_linear and not start.are_classes and not is_shared:
            return ShareEncoder(modality, start)
        return stages.voting_encoder(modality, schema, start, isinstance(likelihood, Gaussian))

    def _epochs(self, engine: AmortizedEngine, rows: Batcher) -> Epochs:
        # Each step also updates every parameter, which larger batches repay on large data.
        n_categories = max(engine.model.structure.n_categories.values())
        wanted = min(max(512, 2 * n_categories, len(rows) // 24), _MAX_TRAINING_ROWS)
        row_entries = 1 + rows.n_entries() // len(rows) + engine.dense_width()
        most = max(_MAX_TRAINING_ENTRIES // row_entries, inference_rows(engine.dense_width()))
        return Epochs(rows, self.training.batch_size or min(wanted, most))

    def _sizing(self) -> FixedSizes:
        return FixedSizes() if self.growth is None else GrowingSizes(self.growth)

    def _hiding(self) -> float:
        return _HIDING if self.training.hiding is None else self.training.hiding

    def _check_options(self, structure: Structure) -> None:
        self.training.check()
        if self.growth is not None:
            self.growth.check(structure.automatic)
        if self.training.hiding and len(structure.widths) == 1:
            refuse_unused(self.training, ["hiding"], "the only modality is never hidden")


def _hold_classes(engine: AmortizedEngine) -> None:
    for concept, choices in engine.facts["start"].items():
        if "guide" in choices and choices["guide"].value == "held":
            engine.guide.hold(concept)
