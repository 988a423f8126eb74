"""Deep-mMLDA and RSB-mMLDA once they are fitted: a model and its amortized guide."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from pyro import poutine
from torch import Tensor

from pyro_mmlda.data.batch import Batch, Batcher
from pyro_mmlda.data.schema import Schema
from pyro_mmlda.engines.base import Engine
from pyro_mmlda.guides.deep import DeepGuide
from pyro_mmlda.guides.encoders import UserEncoder
from pyro_mmlda.mcmc.nuts import run_precise_nuts
from pyro_mmlda.mcmc.sampling import Draws, Sampling
from pyro_mmlda.models.calls import calling
from pyro_mmlda.models.deep import DeepModel
from pyro_mmlda.models.graph import Proportions
from pyro_mmlda.models.likelihoods import BUILT_IN, Mixture
from pyro_mmlda.models.registered import Registered
from pyro_mmlda.posterior import importance
from pyro_mmlda.posterior.guide_draws import draw_from_guide, pareto_k
from pyro_mmlda.posterior.proportions import proportions_from
from pyro_mmlda.runtime.isolation import isolated
from pyro_mmlda.svi.elbo import Program

_N_DRAWS = 32
_N_EXPORTED_DRAWS = 200


class AmortizedEngine(Engine):
    model: DeepModel

    def __init__(self, schema: Schema, guide: DeepGuide) -> None:
        super().__init__(schema, guide.model, {})
        self.guide = guide
        self._own_encoders = {m for m, e in guide.encoders.items() if isinstance(e, UserEncoder)}

    def is_built_in(self) -> bool:
        """Whether every step is known to take the same path."""
        likelihoods = {type(likelihood) for _, likelihood in self.model.likelihoods.items()}
        return self._infers_without_pyro() and likelihoods <= set(BUILT_IN.values())

    def dense_width(self) -> int:
        return sum(
            width
            for name, width in self.model.structure.widths.items()
            if type(self.model.likelihoods[name]) is not Mixture or name in self._own_encoders
        )

    def proportions(self, batch: Batch) -> Proportions:
        if self._infers_without_pyro():
            with torch.inference_mode():
                return self.guide.proportions_at_means(batch)
        with isolated(0, batch.rows.device):
            return proportions_from(self.model, self.guide, batch)

    def draws(self, batch: Batch, thorough: bool = False) -> Proportions:
        if not thorough:
            return proportions_from(self.model, self.guide, batch, _N_DRAWS)
        refined = importance.refine(*self._programs_for(batch), batch)
        return Proportions.stack(
            [proportions_from(self.model, refined, batch) for _ in range(_N_DRAWS)]
        )

    def log_evidence(self, batch: Batch) -> Tensor:
        return importance.log_evidence(*self._programs_for(batch), batch)

    def pareto_k(self, batch: Batch) -> Tensor:
        return pareto_k(*self._programs_for(batch), batch)

    @contextmanager
    def at_fit(self, batch: Batch) -> Iterator[None]:
        with calling(batch):
            yield

    def draw_shared(self) -> dict[str, Tensor]:
        return {}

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
        return run_precise_nuts(self.precise().model, rows, sampling, starts)

    def why_no_loo(self, rows: Batcher, refitted: bool) -> str | None:
        return "the decoders are point estimates, so LOO would repeat the training fit"

    def stock_programs(self) -> tuple[Program, Program]:
        return Registered("model", self.model), Registered("guide", self.guide)

    def _infers_without_pyro(self) -> bool:
        """Whether a prediction runs none of the user's code, which might use Pyro or noise."""
        is_plain = type(self.model) is DeepModel and type(self.guide) is DeepGuide
        return is_plain and not self._own_encoders

    def _programs_for(self, batch: Batch) -> tuple[DeepModel, DeepGuide]:
        return self.model, self.guide.settled_on(batch)
