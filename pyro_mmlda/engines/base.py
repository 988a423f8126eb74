"""What an estimator asks of a way to fit, and of the fit that it gives."""

import copy
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from typing import Any, ClassVar, NamedTuple, Protocol, Self

import torch
from torch import Tensor, nn

from pyro_mmlda.data.batch import Batch, Batcher, blank_batch
from pyro_mmlda.data.label_codes import LabelCodes
from pyro_mmlda.data.schema import Kind, Schema
from pyro_mmlda.data.structure import Structure
from pyro_mmlda.distributions.multinomial import FactorisedMultinomial
from pyro_mmlda.mcmc.sampling import Draws, Sampling
from pyro_mmlda.models.graph import Proportions
from pyro_mmlda.models.priors import Concentrations, Priors
from pyro_mmlda.models.traces import Program
from pyro_mmlda.posterior.information import Experience
from pyro_mmlda.svi.loop import Checkpoint
from pyro_mmlda.svi.training import Record


class Problem(NamedTuple):
    """The checked rows and options of a fit."""

    rows: Batcher
    structure: Structure
    priors: Concentrations
    labels: Mapping[str, LabelCodes]
    validation: Batcher | None = None
    checkpoint: Checkpoint | None = None


class Fitter(Protocol):
    """A user's options for one way to fit. An engine does not keep them, so it is easy to copy."""

    default_priors: ClassVar[Priors]

    def structure(self, concepts: Any, n_topics: Any, widths: Mapping[str, int]) -> Structure: ...

    def kinds(self, modalities: Iterable[str]) -> dict[str, Kind]: ...

    def start(self, problem: Problem) -> "Engine":
        """An engine at the start, without training."""

    def fit(self, problem: Problem) -> tuple["Engine", list[Record]]: ...

    def blank(
        self, schema: Schema, structure: Structure, priors: Concentrations, facts: dict[str, Any]
    ) -> "Engine":
        """An engine of the right shapes, ready to load a state."""


def why_tempered(rows: Batcher) -> str | None:
    weights = rows.weights
    if weights and (weights.row_lengths or set(weights.multipliers.values()) != {1.0}):
        return "the modality weights temper the posterior; fit with weights=None"
    return None


class Engine(nn.Module):
    """A fitted model, and how to infer with it. Only `proportions` runs outside isolation."""

    model: Any
    nuts_shares: ClassVar[bool] = True
    """Whether NUTS samples the sites that rows share, unless the user says otherwise."""

    def __init__(self, schema: Schema, model: nn.Module, facts: dict[str, Any]) -> None:
        """`facts` are the plain values that must be saved beside the tensors."""
        super().__init__()
        self.schema, self.model, self.facts = schema, model, facts

    def proportions(self, batch: Batch) -> Proportions:
        raise NotImplementedError

    def draws(self, batch: Batch, thorough: bool = False) -> Proportions:
        """(draws, rows, size) proportions. `thorough` may spend much more time on each row."""
        raise NotImplementedError

    def log_evidence(self, batch: Batch) -> Tensor:
        raise NotImplementedError

    def at_fit(self, batch: Batch) -> AbstractContextManager[None]:
        """Within it, the model's parts can be called alone, with what rows share as fitted."""
        raise NotImplementedError

    def draw_shared(self) -> dict[str, Tensor]:
        """Values of the latents that rows share, from which to generate new rows."""
        raise NotImplementedError

    def n_exported_draws(self, n_draws: int | None) -> int:
        """The number of draws, over all chains, that `posterior` will give."""
        raise NotImplementedError

    def exported_model(self, shared: bool) -> Program:
        """The program whose sites the draws are of, with or without those that rows share."""
        return self.model

    def posterior(
        self, batch: Batch, n_draws: int | None, with_stats: bool, experience: Experience
    ) -> Draws:
        raise NotImplementedError

    def nuts(self, rows: Batcher, sampling: Sampling, shared: bool) -> Draws:
        raise NotImplementedError

    def why_no_loo(self, rows: Batcher, refitted: bool) -> str | None:
        raise NotImplementedError

    def row_log_likelihood(self, draws: Draws, batch: Batch) -> Tensor:
        """(chains, draws, rows), with each row's own latents integrated out."""
        raise NotImplementedError

    def stock_programs(self) -> tuple[Program, Program]:
        """The model and a guide, for `pyro.infer.SVI`."""
        raise NotImplementedError

    def dense_width(self) -> int:
        """How many numbers a row takes in the modalities that are not handled sparsely."""
        return 0

    def precise(self) -> Self:
        """A copy in double precision."""
        return copy.deepcopy(self).double().requires_grad_(False)

    def blank_batch(self, n_rows: int, covariates: Mapping[str, Any] | None = None) -> Batch:
        return blank_batch(self.schema, n_rows, self.model.origin, covariates or {})

    @torch.no_grad()
    def spread(self, node: str, theta: Tensor) -> Proportions:
        """The typical proportions of all that lies below a node's."""
        with self.at_fit(self.blank_batch(theta.shape[-2])):
            return self.model.spread({node: theta})

    @torch.no_grad()
    def expected(
        self, modality: str, draws: Mapping[str, Tensor], batch: Batch, with_std: bool = False
    ) -> Tensor:
        """A modality's mean over (draws, rows, size) proportions of all or some of its owners.

        `with_std` gives (rows, 2, features): the means, and the standard deviations.
        """
        structure = self.model.structure
        like = next(iter(draws.values()))
        owners = structure.owners(modality)
        absent = {c: like.new_zeros(*like.shape[:-1], structure.sizes[c]) for c in owners}
        mixed = self.model.mix(modality, absent | dict(draws))
        with self.at_fit(batch):
            likelihood, mixed = (
                self.model.likelihoods[modality],
                mixed * (len(owners) / len(draws.keys() & owners)),
            )
            mean = likelihood.expected(mixed)
            return torch.stack([mean, likelihood.spread(mixed)], 1) if with_std else mean

    @torch.no_grad()
    def log_kernel(self, modality: str, draws: Proportions, batch: Batch) -> Tensor:
        """Each row's sum of counts times log-probabilities, at its mean proportions."""
        mean, ones = (
            self.model.mix(modality, draws).mean(0),
            torch.ones_like(batch.totals[modality]),
        )
        with self.at_fit(batch):
            likelihood = self.model.likelihoods[modality](mean, ones)
        if isinstance(likelihood, FactorisedMultinomial):
            return likelihood.log_kernel(batch.values[modality]).double()
        return batch.dense(modality).xlogy(likelihood.mean).sum(1).double()
