"""Deep-mMLDA and RSB-mMLDA once they are fitted: a model and its amortized guide."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Self

import torch
from pyro import poutine
from scipy import sparse
from torch import Tensor, nn

from pyro_mmlda.data.batch import Batch, Batcher
from pyro_mmlda.data.multimodal import MultimodalData
from pyro_mmlda.data.sample import fingerprint
from pyro_mmlda.data.schema import Schema
from pyro_mmlda.engines.base import Engine
from pyro_mmlda.guides.deep import DeepGuide
from pyro_mmlda.guides.encoders import UserEncoder
from pyro_mmlda.mcmc.nuts import run_precise_nuts
from pyro_mmlda.mcmc.sampling import Draws, Sampling
from pyro_mmlda.models.calls import calling, rows_plate
from pyro_mmlda.models.deep import DeepModel
from pyro_mmlda.models.effects import PrevalenceEffects
from pyro_mmlda.models.graph import Proportions
from pyro_mmlda.models.likelihoods import BUILT_IN, Mixture
from pyro_mmlda.models.registered import Registered
from pyro_mmlda.models.traces import Program, Sites, is_per_row, trace_sites
from pyro_mmlda.posterior import importance
from pyro_mmlda.posterior.guide_draws import draw_from_guide, pareto_k
from pyro_mmlda.posterior.proportions import SharedNoise, draw_proportions, proportions_from
from pyro_mmlda.runtime.isolation import isolated, seeded

_N_DRAWS = 32
_N_EXPORTED_DRAWS = 200


class AmortizedEngine(Engine):
    model: DeepModel

    def __init__(self, schema: Schema, guide: DeepGuide) -> None:
        super().__init__(schema, guide.model, {})
        self.guide = guide
        self._own_encoders = {m for m, e in guide.encoders.items() if isinstance(e, UserEncoder)}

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
        likelihoods = {type(likelihood) for _, likelihood in self.model.likelihoods.items()}
        return self._infers_without_pyro() and likelihoods <= set(BUILT_IN.values())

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
        model, guide = self._programs_for(batch)
        if not thorough:
            return draw_proportions(model, guide, batch, _N_DRAWS, at_once=not guide.follows)
        refined = importance.refine(model, guide, batch)
        return Proportions.stack([proportions_from(model, refined, batch) for _ in range(_N_DRAWS)])

    def log_evidence(self, batch: Batch) -> Tensor:
        return importance.log_evidence(*self._programs_for(batch), batch)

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

    def n_exported_draws(self, n_draws: int | None) -> int:
        return n_draws or _N_EXPORTED_DRAWS

    def posterior(self, batch: Batch, n_draws: int | None, with_stats: bool) -> Draws:
        draws = draw_from_guide(*self._programs_for(batch), batch, self.n_exported_draws(n_draws))
        if with_stats:
            # Not in the log_likelihood group: with point estimates, az.loo would only see the fit.
            runs = (poutine.condition(self.model, draw) for draw in draws.each(batch.rows.device))
            rows = [importance.row_log_likelihood(run, batch, draws.latents) for run in runs]
            draws.stats["conditional_log_likelihood"] = torch.stack(rows)[None]
        return draws

    def nuts(self, rows: Batcher, sampling: Sampling) -> Draws:
        starts = self.posterior(rows.whole(), sampling.chains, False).each(rows.device)
        precise, fitted = self.precise(), {}
        if self.guide.follows and fingerprint(rows.data) != self.facts.get("fingerprint"):
            # New rows add to what training has learnt of the shared latents.
            found = precise._shared_sites(precise.empty_rows(2))
            fitted = {name: site["fn"] for name, site in found.items()}
        return run_precise_nuts(precise.model, rows, sampling, starts, fitted)

    def why_no_loo(self, rows: Batcher, refitted: bool) -> str | None:
        return "the decoders are point estimates, so LOO would repeat the training fit"

    def stock_programs(self) -> tuple[Program, Program]:
        return Registered("model", self.model), Registered("guide", self.guide)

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
