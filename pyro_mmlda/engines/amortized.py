"""Deep-mMLDA and RSB-mMLDA once they are fitted: a model and its amortized guide."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Self

import numpy as np
import torch
from pyro import poutine
from scipy import sparse
from torch import Tensor, nn

from pyro_mmlda.data.batch import Batch, Batcher
from pyro_mmlda.data.matrices import Array
from pyro_mmlda.data.multimodal import MultimodalData
from pyro_mmlda.data.sample import fingerprint
from pyro_mmlda.data.schema import Schema
from pyro_mmlda.engines.base import Engine, why_tempered
from pyro_mmlda.guides.deep import DeepGuide
from pyro_mmlda.guides.encoders import UserEncoder
from pyro_mmlda.mcmc.nuts import run_precise_nuts
from pyro_mmlda.mcmc.sampling import Draws, Sampling
from pyro_mmlda.models.bayesian import BayesianModel
from pyro_mmlda.models.calls import calling, rows_plate
from pyro_mmlda.models.deep import DeepModel
from pyro_mmlda.models.effects import PrevalenceEffects
from pyro_mmlda.models.graph import Proportions
from pyro_mmlda.models.likelihoods import Mixture
from pyro_mmlda.models.registered import Registered
from pyro_mmlda.models.traces import Program, Sites, is_per_row, trace_sites
from pyro_mmlda.online.memory import Memory
from pyro_mmlda.posterior.guide_draws import draw_from_guide, pareto_k, row_log_likelihood
from pyro_mmlda.posterior.information import Experience
from pyro_mmlda.posterior.proportions import SharedNoise, draw_proportions, proportions_from
from pyro_mmlda.posterior.row_chains import draws_given
from pyro_mmlda.posterior.row_density import RowDensity, Tensors
from pyro_mmlda.posterior.rows import RowPosteriors
from pyro_mmlda.posterior.shared import SharedPosterior
from pyro_mmlda.runtime.isolation import isolated, seeded

_N_DRAWS = 32
_N_EXPORTED_DRAWS = 200


class AmortizedEngine(Engine):
    model: DeepModel
    nuts_shares = False

    def __init__(self, schema: Schema, guide: DeepGuide) -> None:
        super().__init__(schema, guide.model, {})
        self.guide = guide
        self._own_encoders = {m for m, e in guide.encoders.items() if isinstance(e, UserEncoder)}

    @property
    def memory(self) -> Memory | None:
        """What `partial_fit` needs, if it has a closed form."""
        return self.facts.get("memory")

    def remember(self, memory: Memory) -> None:
        self.facts["memory"] = memory

    def complete(self, batch: Batch) -> Self:
        """Add what the model, as far as it is built, turns out to need on some typical rows."""
        model, names = self.model, self.schema.covariates.prevalence
        if names and model.topics is not None and model.prevalence_effects is None:
            encodings = {name: self.schema.encodings[name] for name in names}
            model.prevalence_effects = PrevalenceEffects(encodings, model.topics.n_latents)
        self.to(batch.rows.device).eval()
        if not self.is_built_in():
            with seeded(0, batch.rows.device):
                self.guide.find_latents(batch)
                _check_content_is_read(model, batch)
        return self

    def empty_rows(self, n_rows: int) -> Batch:
        """Rows with every modality's values, all zero, on which any variant can be run."""
        shapes = {name: (n_rows, self.schema.width(name)) for name in self.schema.kinds}
        data = MultimodalData({name: sparse.csr_array(shape) for name, shape in shapes.items()})
        origin = self.model.origin
        return Batcher(data, self.schema, None, origin.device, origin.dtype).whole()

    def is_built_in(self) -> bool:
        """Whether every step is known to take the same path."""
        return self._infers_without_pyro() and self.model.is_built_in()

    def has_own_encoder(self, modality: str) -> bool:
        return modality in self._own_encoders

    def feature_priors(self, modality: str) -> Array:
        """Each one's prior count. Those that a fit set aside share as much as its others have."""
        priors = np.full(self.model.structure.widths[modality], self.model.priors.beta[modality])
        if narrowed := self.facts.get("narrowed", {}).get(modality):
            used, width = narrowed["used"], narrowed["width"]
            priors[:width] *= len(used) / (width - len(used))
            priors[used] = self.model.priors.beta[modality]
        return priors

    def dense_width(self) -> int:
        return sum(
            width
            for name, width in self.model.structure.widths.items()
            if type(self.model.likelihoods[name]) is not Mixture
            or name in self._own_encoders
            or name in self.schema.covariates.content
        )

    def proportions(self, batch: Batch) -> Proportions:
        if self._infers_without_pyro():
            with torch.inference_mode():
                return self.guide.proportions_at_means(batch)
        with isolated(0, batch.rows.device):
            return proportions_from(self.model, self.guide, batch)

    def draws(self, batch: Batch, thorough: bool = False) -> Proportions:
        if thorough:
            means = [rows.mean_proportions(_N_DRAWS) for rows in self._refined(batch)]
            return Proportions(
                {node: torch.cat([x[node] for x in means])[None] for node in means[0]}
            )
        model, guide = self._programs_for(batch)
        return draw_proportions(model, guide, batch, _N_DRAWS, at_once=not guide.follows)

    def log_evidence(self, batch: Batch) -> Tensor:
        n_draws = self._n_proposals()
        shared = [self.draw_shared() for _ in range(n_draws)] if self._shared_means() else []
        parts = self._refined(batch.unweighted())
        return torch.cat([rows.proposals(n_draws).log_evidence(shared) for rows in parts])

    def pareto_k(self, batch: Batch) -> Tensor:
        return pareto_k(*self._programs_for(batch), batch)

    @contextmanager
    def at_fit(self, batch: Batch) -> Iterator[None]:
        if not self.guide.follows:
            with calling(batch):
                yield
            return
        # Shared latents are at their fitted means, and any that a row adds is at its prior's.
        with isolated(0, batch.rows.device), torch.no_grad(), SharedNoise():
            rows = replace(self.empty_rows(len(batch)), covariates=batch.covariates)
            shared = {name: site["value"] for name, site in self._shared_sites(rows).items()}
            with calling(batch, shared), poutine.condition(data=shared), rows_plate(batch):
                yield

    def draw_shared(self) -> dict[str, Tensor]:
        found = self._shared_sites(self.empty_rows(2)) if self.guide.follows else {}
        return {name: site["value"] for name, site in found.items()}

    def draw_latents(self, batch: Batch) -> dict[str, Tensor]:
        return draw_from_guide(self.model, self.guide, batch, 1).each(batch.rows.device)[0]

    def n_exported_draws(self, n_draws: int | None) -> int:
        return n_draws or _N_EXPORTED_DRAWS

    def exported_model(self, shared: bool) -> Program:
        return BayesianModel(self.model) if shared else self.model

    @torch.no_grad()
    def posterior(
        self, batch: Batch, n_draws: int | None, with_stats: bool, experience: Experience
    ) -> Draws:
        guide, device = self._shared_posterior(experience), batch.rows.device
        shared = [
            {name: x.to(device) for name, x in (guide.draw() | self.draw_shared()).items()}
            for _ in range(self.n_exported_draws(n_draws))
        ]
        draws = draws_given(shared, self._refined(batch))
        if with_stats:
            # Not in the log_likelihood group, since az.loo needs the row's latents integrated out.
            model = BayesianModel(self.model)
            runs = (poutine.condition(model, draw) for draw in draws.each(device))
            rows = [row_log_likelihood(run, batch, draws.latents) for run in runs]
            draws.stats["conditional_log_likelihood"] = torch.stack(rows)[None]
        return draws

    def nuts(self, rows: Batcher, sampling: Sampling, shared: bool) -> Draws:
        batch = rows.whole()
        starts = draw_from_guide(*self._programs_for(batch), batch, sampling.chains).each(
            rows.device
        )
        precise, fitted = self.precise(), {}
        if shared:
            model = BayesianModel(precise.model)
            starts = [start | model.estimates() for start in starts]
            return run_precise_nuts(model, rows, sampling, starts)
        if self.guide.follows and fingerprint(rows.data) != self.facts.get("fingerprint"):
            # New rows add to what training has learnt of the shared latents.
            found = precise._shared_sites(precise.empty_rows(2))
            fitted = {name: site["fn"] for name, site in found.items()}
        return run_precise_nuts(precise.model, rows, sampling, starts, fitted)

    def why_no_loo(self, rows: Batcher, refitted: bool) -> str | None:
        if not refitted:
            return (
                "the decoders are point estimates, or only approximate draws about those; "
                "nuts(X, shared=True) gives exact ones"
            )
        if BayesianModel(self.model).has_users_parameters():
            return "the parameters of your own code are point estimates"
        return why_tempered(rows)

    @torch.no_grad()
    def row_log_likelihood(self, draws: Draws, batch: Batch) -> Tensor:
        guided, n_draws, found = self.guided_numbers(batch), self._n_proposals(), []
        for draw in draws.each(batch.rows.device):
            shared = {name: value for name, value in draw.items() if name not in guided}
            parts = RowPosteriors.in_turns(self.model, batch, guided, shared)
            found.append(torch.cat([rows.proposals(n_draws).log_evidence() for rows in parts]))
        return torch.stack(found).unflatten(0, draws.shape)

    def stock_programs(self) -> tuple[Program, Program]:
        return Registered("model", self.model), Registered("guide", self.guide)

    def _n_proposals(self) -> int:
        """A posterior is less like its normal under links, and under a variant's own code."""
        return 192 if not self.model.is_built_in() else 96 if self.model.structure.parents else 64

    def _refined(self, batch: Batch) -> Iterator[RowPosteriors]:
        """The rows' posteriors, with what they share at its estimates."""
        shared = self._shared_means()
        return RowPosteriors.in_turns(self.model, batch, self.guided_numbers(batch), shared)

    @torch.no_grad()
    def guided_numbers(self, batch: Batch) -> Tensors:
        with SharedNoise():
            return RowDensity.numbers_of(trace_sites(self.model, self.guide, batch)[0])

    @torch.no_grad()
    def _shared_means(self) -> Tensors:
        with SharedNoise():
            return self.draw_shared()

    def _shared_posterior(self, experience: Experience) -> SharedPosterior:
        engine = copy.deepcopy(self).cpu()
        kinds = {concept: choices["kind"].value for concept, choices in self.facts["start"].items()}
        parts = [concept for concept, kind in kinds.items() if kind == "parts"]
        bayesian, shared = BayesianModel(engine.model), engine._shared_means()
        priors = {m: torch.from_numpy(self.feature_priors(m)).float() for m in bayesian.decoders}
        return SharedPosterior(bayesian, parts, engine.blank_batch, shared, experience, priors)

    def _shared_sites(self, batch: Batch) -> Sites:
        """The guide's. The model runs too, since a variant may keep their values in attributes."""
        _, found = trace_sites(self.model, self.guide, batch)
        return {
            n: site for n, site in found.items() if not (site["is_observed"] or is_per_row(site))
        }

    def _infers_without_pyro(self) -> bool:
        """Whether a prediction runs none of the user's code, which might use Pyro or noise."""
        is_plain = type(self.model) is DeepModel and type(self.guide) is DeepGuide
        return is_plain and not self._own_encoders and not self.guide.follows

    def _programs_for(self, batch: Batch) -> tuple[DeepModel, DeepGuide]:
        return self.model, self.guide.settled_on(batch)


def _check_content_is_read(model: DeepModel, batch: Batch) -> None:
    shifted = {m: x.content_effects for m, x in model.likelihoods.items() if x.content_effects}
    read: list[nn.Module] = []
    with ExitStack() as hooks, torch.no_grad():
        for effects in shifted.values():
            hooks.enter_context(effects.register_forward_hook(lambda x, *_: read.append(x)))
        poutine.trace(model)(batch)
    for name in (name for name, effects in shifted.items() if effects not in read):
        raise ValueError(
            f"Modality {name!r} has covariates of content, but its likelihood never calls "
            "self.content_shift(). Add that to its mean or log-rate, or leave them out."
        )
