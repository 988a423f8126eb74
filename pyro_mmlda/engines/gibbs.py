"""The Dirichlet model, fitted by Gibbs sampling."""

import uuid
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, ClassVar

import pandas as pd
import torch
from pyro.infer.autoguide import AutoNormal, init_to_value
from pyro.nn import PyroModule
from torch import Tensor

from pyro_mmlda.data.batch import Batch, Batcher
from pyro_mmlda.data.checks import refuse_unused
from pyro_mmlda.data.matrices import row_totals
from pyro_mmlda.data.schema import Kind, Schema
from pyro_mmlda.data.structure import TOPICS, Structure
from pyro_mmlda.engines import stages
from pyro_mmlda.engines.base import Engine, Problem, why_tempered
from pyro_mmlda.engines.label_classifier import LabelClassifier
from pyro_mmlda.mcmc.chains import FIT
from pyro_mmlda.mcmc.diagnostics import diagnose
from pyro_mmlda.mcmc.matching import renumber
from pyro_mmlda.mcmc.nuts import run_precise_nuts
from pyro_mmlda.mcmc.representative import representative
from pyro_mmlda.mcmc.sampling import Draws, Sampling
from pyro_mmlda.mcmc.stopping import best_chain, run_chains
from pyro_mmlda.models import sites
from pyro_mmlda.models.calls import calling
from pyro_mmlda.models.categories import Categories
from pyro_mmlda.models.dirichlet import DirichletModel
from pyro_mmlda.models.graph import Proportions
from pyro_mmlda.models.likelihoods import LikelihoodsOption, resolve_likelihoods
from pyro_mmlda.models.named import NamedTensors
from pyro_mmlda.models.priors import Concentrations, Priors, refuse_beta_of_reals
from pyro_mmlda.models.traces import Program
from pyro_mmlda.posterior.dirichlet_rows import add_categories, add_theta
from pyro_mmlda.posterior.dirichlet_scores import log_evidence
from pyro_mmlda.posterior.fold_in import fold_in
from pyro_mmlda.posterior.information import Experience
from pyro_mmlda.runtime.isolation import torch_generator
from pyro_mmlda.start.choices import Choice, stated_kinds
from pyro_mmlda.start.memberships import Start, link_frequencies
from pyro_mmlda.svi.training import Record

_CONJUGATE = ["mixture", "gaussian"]


class GibbsEngine(Engine):
    """Predictions use the best chain's `representative`, which `model.estimates` holds."""

    model: DirichletModel
    chains: NamedTensors
    classifier: LabelClassifier

    def stored_draws(self) -> Draws:
        latents = self.chains.as_dict()
        fit = latents.pop(FIT)
        return Draws("Gibbs", latents, {FIT: fit})

    def diagnostics(self) -> pd.DataFrame:
        return diagnose(self.stored_draws(), self.model)

    def proportions(self, batch: Batch) -> Proportions:
        return self.classifier(batch, fold_in(self.model, batch))

    def draws(self, batch: Batch, thorough: bool = False) -> Proportions:
        # New tokens follow theta psi, whatever the categories of the row's other tokens were.
        top = self.model.structure.top
        return self.spread(top, self.proportions(batch)[top][None])

    def log_evidence(self, batch: Batch) -> Tensor:
        return log_evidence(self.model, [self.draw_shared()], batch)[0]

    def at_fit(self, batch: Batch) -> AbstractContextManager[None]:
        return calling(batch, self.draw_shared())

    def draw_shared(self) -> dict[str, Tensor]:
        return self.model.estimates.as_dict()

    def n_exported_draws(self, n_draws: int | None) -> int:
        n_chains, n_each = self.stored_draws().thinned(n_draws).shape
        return n_chains * n_each

    def posterior(
        self, batch: Batch, n_draws: int | None, with_stats: bool, experience: Experience
    ) -> Draws:
        draws = add_theta(self.model, self.stored_draws().thinned(n_draws), batch)
        return add_categories(self.model, draws, batch)

    def nuts(self, rows: Batcher, sampling: Sampling, shared: bool) -> Draws:
        if not shared:
            raise ValueError("NUTS always samples a Gibbs fit's psi and phi. Leave shared out.")
        # Gibbs draws lie at the simplex's very edge, where NUTS's coordinates lose all precision.
        starts = add_theta(self.model, self.stored_draws().thinned(1), batch := rows.whole()).each()
        for start in starts:
            for name in start.keys() - self.model.normal_sites():
                start[name] = 0.99 * start[name] + 0.01 * start[name].mean(-1, keepdim=True)
        draws = run_precise_nuts(self.precise().model, rows, sampling, starts)
        renumber(draws, self.model, self.model.estimates.as_dict())
        return add_categories(self.model, draws, batch)

    def why_no_loo(self, rows: Batcher, refitted: bool) -> str | None:
        data = rows.data
        if not refitted and data.digest() != self.facts["digest"]:
            return "X is not the data that the chains saw; only weights=None leaves outliers in it"
        if reason := why_tempered(rows):
            return reason
        counts = (x for name, x in data.matrices.items() if name not in self.model.gaussians)
        fractions = (row_totals(x, lambda values: values % 1) for x in counts)
        if not refitted and any(found.any() for found in fractions):
            return "the chains saw fractional counts rounded to tokens"
        return None

    def row_log_likelihood(self, draws: Draws, batch: Batch) -> Tensor:
        scores = log_evidence(self.model, [self.draw_shared(), *draws.each()], batch)
        return scores[1:].unflatten(0, draws.shape)

    def stock_programs(self) -> tuple[Program, Program]:
        # Every AutoNormal has the same name in Pyro's store, where two would share parameters.
        named = PyroModule(f"guide_{uuid.uuid4().hex[:8]}")
        named.guide = AutoNormal(self.model, init_loc_fn=init_to_value(values=self.draw_shared()))
        return self.model, named.guide

    def dense_width(self) -> int:
        return sum(self.schema.width(name) for name in self.model.gaussians)


@dataclass(frozen=True)
class GibbsFitter:
    default_priors: ClassVar[Priors] = Priors(alpha=0.1, alpha_c=0.1, beta=0.1, anchor=0)
    priors: Priors
    sampling: Sampling
    likelihoods: LikelihoodsOption = None

    def structure(self, concepts: Any, n_topics: Any, widths: Mapping[str, int]) -> Structure:
        self.sampling.check()
        if self.priors.anchor:
            refuse_unused(self.priors, ["anchor"], "Gibbs sampling has no anchor")
        structure = Structure.resolve(concepts, n_topics, widths, grows=False)
        refuse_beta_of_reals(self.priors, self.kinds(widths))
        return structure

    def kinds(self, modalities: Iterable[str]) -> dict[str, Kind]:
        option = {} if self.likelihoods is None else self.likelihoods
        for choice in option.values() if isinstance(option, Mapping) else [option]:
            if not isinstance(choice, str) or choice not in _CONJUGATE:
                raise ValueError(
                    f"Gibbs sampling takes only the likelihoods {_CONJUGATE}, by name, not "
                    f"{choice!r}. Use one of those, or DeepMMLDA."
                )
        return {m: x.kind for m, x in resolve_likelihoods(option, modalities).items()}

    def start(self, problem: Problem) -> GibbsEngine:
        structure, kinds = problem.structure, stated_kinds(problem.structure)
        start = Start.find(problem.rows, structure, torch_generator(), kinds, labels=problem.labels)
        for concept in problem.labels:
            start.choices[concept]["estimates"] = Choice(
                "held", "The chains see no labels, so predictions keep the start's."
            )
        categories = {name: start.categories(name, problem.priors) for name in structure.widths}
        classifier = LabelClassifier(problem.rows.schema, structure, problem.labels, categories)
        for concept in classifier.concepts:
            stages.fit_votes(classifier.encoders, concept, start)
        reals = {name: categories.pop(name) for name in _real_modalities(problem.rows.schema)}
        model, members = DirichletModel(structure, problem.priors, reals), dict(start.members)
        for name, found in categories.items():
            model.estimates[sites.components(name)] = found.frequencies()
        if structure.n_topics:
            roots = {name: members[name] for name in structure.children[TOPICS]}
            members[TOPICS] = start.cluster_topics(roots, structure.n_topics)
        for child, parent in structure.parents.items():
            model.estimates[sites.links(child)] = link_frequencies(
                members[parent].T @ members[child]
            )
        engine = GibbsEngine(problem.rows.schema, model, {"start": start.choices})
        engine.classifier = classifier
        return engine

    def fit(self, problem: Problem) -> tuple[GibbsEngine, list[Record]]:
        if problem.validation is not None:
            raise ValueError("Gibbs sampling does not stop early, so it takes no validation rows.")
        engine = self.start(problem)
        model, batch = engine.model, problem.rows.whole()
        draws, history = run_chains(model, batch, self.sampling)
        lengths = {m: float((batch.row_weights(m) * n).mean()) for m, n in batch.totals.items()}
        if problem.labels:
            renumber(draws, model, model.estimates.as_dict())  # The labels go by those numbers.
        chosen = representative(model, draws, best_chain(draws), lengths, problem.labels)
        for name, value in chosen.items():
            model.estimates[name] = value
        renumber(draws, model, model.estimates.as_dict())
        stored = draws.latents | draws.stats
        engine.chains = NamedTensors({name: x.contiguous() for name, x in stored.items()})
        engine.facts |= {"draw_shape": list(draws.shape), "digest": problem.rows.data.digest()}
        return engine, history

    def blank(
        self, schema: Schema, structure: Structure, priors: Concentrations, facts: dict[str, Any]
    ) -> GibbsEngine:
        categories = {
            name: Categories.blank(structure.total_categories(name), width)
            for name, width in structure.widths.items()
        }
        reals = {name: categories[name] for name in _real_modalities(schema)}
        engine = GibbsEngine(schema, DirichletModel(structure, priors, reals), facts)
        labelled = [c for c in structure.members if "labels" in facts["start"].get(c, ())]
        engine.classifier = LabelClassifier(schema, structure, labelled, categories)
        shape = facts["draw_shape"]
        draws = {name: torch.empty(*shape, *x.shape) for name, x in engine.draw_shared().items()}
        engine.chains = NamedTensors(draws | {FIT: torch.empty(shape, dtype=torch.float64)})
        return engine


def _real_modalities(schema: Schema) -> list[str]:
    return [name for name, kind in schema.kinds.items() if kind == "real"]
