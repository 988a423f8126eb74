"""The methods that every topic model answers, however it was fitted."""

import copy
import sys
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from pyro import poutine
from torch import Tensor

from pyro_mmlda.analysis.export_plan import MAX_BYTES
from pyro_mmlda.analysis.summary import summarize
from pyro_mmlda.data.batch import Batch
from pyro_mmlda.data.checks import check_name, positive_integer
from pyro_mmlda.data.completion import split_tokens
from pyro_mmlda.data.label_counts import labelled_concept
from pyro_mmlda.data.matrices import Array, row_totals
from pyro_mmlda.data.structure import TOPICS, Structure
from pyro_mmlda.estimators.base import reads_fit
from pyro_mmlda.estimators.components import Components
from pyro_mmlda.estimators.exports import export_nuts, export_posterior
from pyro_mmlda.estimators.topic_fit import TopicFit
from pyro_mmlda.mcmc.sampling import Sampling
from pyro_mmlda.models import sites
from pyro_mmlda.models.traces import Program
from pyro_mmlda.posterior.information import Experience

_MAX_FLOAT32_TOKENS = 1e5
"""A log-likelihood is the small difference of two terms that grow with a row's length."""


class TopicEstimator(TopicFit):
    @reads_fit
    def transform(self, X: Any, concept: str | None = None) -> Array:
        """(rows, categories) proportions of a concept or, by default, of the top level."""
        data, node = self._check(X), self.structure_.node(concept)
        return _normalised(self._join(data, lambda batch: self.modules_.proportions(batch)[node]))

    def fit_transform(self, X: Any, y: Any = None, *, labels: Any = None) -> Array:
        return self.fit(X, labels=labels).transform(X)

    def predict(self, X: Any, concept: str | None = None) -> Array:
        """Each row's largest topic, or largest category of a concept."""
        return self.transform(X, concept).argmax(1)

    def fit_predict(self, X: Any, y: Any = None, *, labels: Any = None) -> Array:
        return self.fit(X, labels=labels).predict(X)

    @reads_fit
    def predict_label(self, X: Any, concept: str | None = None) -> Array:
        """Each row's likeliest label, among the values that a concept was given in `labels`.

        `concept` may be left out if only one has labels.
        """
        self._check_fitted()
        concept = labelled_concept(self.label_counts_, concept)
        return self.label_counts_[concept].predict(self.transform(X, concept))

    @reads_fit
    def predict_modality(
        self, X: Any, modality: str, concept: str | None = None, *, return_std: bool = False
    ) -> Any:
        """(rows, features) probabilities of a modality, from the others alone.

        For a modality that is not multinomial these are means, and `return_std` gives a pair of
        those and the standard deviations. For a shared modality, `concept` selects the part that
        this concept gives.
        """
        data, engine = self._check(X), self.modules_
        owners = self.structure_.owners(modality)
        if concept is not None:
            check_name(f"concept of modality {modality!r}", concept, owners)
        self.schema_.check_covariates(data.tables, [modality])
        if return_std and self.schema_.kinds[modality] == "tokens":
            raise ValueError(
                f"Modality {modality!r} is predicted as probabilities, which have no std."
            )

        def predict(batch: Batch) -> Tensor:
            draws = engine.draws(batch.without(modality))
            own = {c: draws[c] for c in owners if concept in (None, c)}
            return engine.expected(modality, own, batch, return_std)

        found = self._map(data, predict, self.schema_.width(modality))
        return (found[:, 0], found[:, 1]) if return_std else self._features(modality, found)

    @reads_fit
    def inverse_transform(self, theta: Any, modality: str, concept: Any = ...) -> Array:
        """From proportions, as `transform(X, concept)` gives them, to a modality's features.

        `concept=None` is the top level. It may be left out if only one level has this many columns.
        """
        self._check_fitted()
        structure, given = self.structure_, _in_category_order(theta)
        owners = structure.owners(modality)
        node = (
            _node_of_size(structure, given.shape[1]) if concept is ... else structure.node(concept)
        )
        if not any(node in structure.lineage(owner) for owner in owners):
            raise ValueError(
                f"These are categories of {node!r}, but modality {modality!r} belongs to {owners}. "
                "Pass the proportions of a level above it, or use predict_modality."
            )
        valid = np.isfinite(given).all() and (given >= 0).all() and given.any(-1).all()
        if given.shape[1:] != (structure.sizes[node],) or not valid:
            raise ValueError(
                f"theta must be (rows, {structure.sizes[node]}) proportions, none negative and no "
                f"row all zero, but has shape {given.shape}. Pass the `concept` of `transform`."
            )
        theta = torch.tensor(given / given.sum(1, keepdims=True), device=self.device_)
        return self._expected(modality, self.modules_.spread(node, theta))

    @reads_fit
    def score_samples(self, X: Any) -> Array:
        """Each row's marginal log-likelihood, of the raw values, by importance sampling."""
        data = self._check(X)
        scorer = self
        if max(data.totals(name).max() for name in data.matrices) > _MAX_FLOAT32_TOKENS:
            scorer = copy.copy(self)
            scorer.modules_ = self.modules_.precise()
        return np.where(data.has_any(), scorer._map(data, scorer.modules_.log_evidence), 0.0)

    def score(self, X: Any, y: Any = None) -> float:
        """The mean of `score_samples`."""
        return float(self.score_samples(X).mean())

    @reads_fit
    def perplexity(self, X: Any) -> float:
        """Per token, of a random half of each row's tokens given the other half."""
        given, held_out = split_tokens(self._check(X), self.schema_)
        n_tokens = sum(row_totals(matrix).sum() for matrix in held_out.matrices.values())
        if not n_tokens:
            raise ValueError(
                "X has too few tokens under a multinomial likelihood for a perplexity."
            )
        targets, engine = self._batcher(held_out), self.modules_

        def complete(batch: Batch) -> Tensor:
            draws, target = engine.draws(batch, True), targets.take(batch.rows.cpu().numpy())
            return torch.stack([engine.log_kernel(m, draws, target) for m in target.values]).sum(0)

        return float(np.exp(-self._map(given, complete).sum() / n_tokens))

    @reads_fit
    def sample(
        self,
        n_rows: int = 1,
        random_state: Any = None,
        *,
        covariates: Mapping[str, Any] | pd.DataFrame | None = None,
    ) -> dict[str, Array]:
        """New rows from the fitted model, each as long as a training row was on average.

        `covariates` has their values for these rows, or one scalar for all. Any that it lacks has
        its training mean.
        """
        self._check_fitted()
        given = {} if covariates is None else covariates
        tables = self.schema_.some_covariates(given, positive_integer("n_rows", n_rows))
        batch = self.modules_.blank_batch(n_rows, tables)
        totals = {name: length * batch.totals[name] for name, length in self.row_lengths_.items()}
        with self._isolated_draws(random_state), torch.no_grad():
            model = poutine.condition(self.model_, self.modules_.draw_shared())
            drawn = poutine.trace(model).get_trace(replace(batch, totals=totals)).nodes
        return {
            name: drawn[sites.observation(name)]["value"].cpu().numpy().reshape(n_rows, *shape)
            for name, shape in self.schema_.shapes.items()
        }

    @reads_fit
    def summary(self, n_top: int = 5) -> pd.DataFrame:
        """One row for each category and modality: the category's size and its top features."""
        self._check_fitted()
        return summarize(self, n_top)

    @reads_fit
    def build(self, X: Any) -> tuple[Program, Program, Batch]:
        """A Pyro model, its guide, and `X` as the dense batch that both are called with.

        They are copies of the fit or, before one, new ones at the start that `X` gives.
        """
        source = self
        if not hasattr(self, "modules_"):
            source = self._blank()
            with source._isolated():
                source._hold(source._fitter().start(source._pose(X)))
        batch = replace(source._batcher(source._check(X)), sparse=False).whole()
        model, guide = copy.deepcopy(source.modules_).stock_programs()
        return model, guide, batch

    @reads_fit
    def to_arviz(
        self,
        X: Any,
        *,
        groups: Iterable[str] | None = None,
        rows: Any = slice(None),
        n_draws: int | None = None,
        max_bytes: int = MAX_BYTES,
    ) -> Any:
        """The posterior for `X`, or for some `rows` of it, with at most `n_draws` in a chain.

        By default it has every group that is valid and has room within `max_bytes`, and its
        attributes say what was left out and why. What is asked for by name is given or refused.
        It has a log_likelihood only where `az.loo` may be used on it.
        """
        source = self._batcher(self._check(X))
        n_draws = None if n_draws is None else positive_integer("n_draws", n_draws)
        with self._isolated_draws():
            seen = Experience(self.n_rows_, self.n_observed_, self.row_lengths_, self.weights_)
            return export_posterior(self.modules_, seen, source, rows, groups, n_draws, max_bytes)

    @reads_fit
    def nuts(
        self,
        X: Any,
        sampling: Sampling = Sampling(),
        *,
        shared: bool | None = None,
        groups: Iterable[str] | None = None,
        max_bytes: int = MAX_BYTES,
    ) -> Any:
        """Run NUTS over the latent sites, starting from this fit. Returns as `to_arviz` does.

        With `shared`, it samples the decoders, links and effects too, from `X` and their priors
        alone. By default it does so for a Gibbs fit, and holds those of an SVI fit fixed.
        """
        source = self._batcher(self._check(X))
        sampling.check_for_nuts()
        shared = self.modules_.nuts_shares if shared is None else shared
        with self._isolated_draws():
            return export_nuts(self.modules_, source, sampling, shared, groups, max_bytes)

    @property
    @reads_fit
    def components_(self) -> Components:
        """For each modality, (categories, features) probabilities; means, if not multinomial."""
        self._check_fitted()
        matrices = {
            name: np.concatenate(
                [self._expected(name, {c: self._pure(c)}) for c in self.structure_.owners(name)]
            )
            for name in self.structure_.widths
        }
        return Components(self.structure_, matrices, self.schema_.columns)

    @property
    @reads_fit
    def links_(self) -> dict[str, Array]:
        """For each concept that has a parent, (the parent's categories, its own) probabilities."""
        self._check_fitted()
        parents = self.structure_.parents
        below = {node: self.modules_.spread(node, self._pure(node)) for node in parents.values()}
        return {c: _normalised(below[node][c].numpy(force=True)) for c, node in parents.items()}

    def _pure(self, node: str) -> Tensor:
        return torch.eye(self.structure_.sizes[node], dtype=torch.float32, device=self.device_)

    def _expected(self, modality: str, proportions: Mapping[str, Tensor]) -> Array:
        draws = {node: theta[None] for node, theta in proportions.items()}
        batch = self.modules_.blank_batch(len(next(iter(proportions.values()))))
        return self._features(
            modality, self.modules_.expected(modality, draws, batch).numpy(force=True)
        )

    def _features(self, modality: str, values: Array) -> Array:
        is_tokens = self.schema_.kinds[modality] == "tokens"
        return _normalised(values) if is_tokens else values.astype(float)


def _node_of_size(structure: Structure, size: int) -> str:
    fitting = [node for node, own in structure.sizes.items() if own == size]
    if len(fitting) > 1:
        meanings = " or ".join(
            "topics (concept=None)" if node == TOPICS else f"categories (concept={node!r})"
            for node in fitting
        )
        raise ValueError(
            f"{size} proportions could be {meanings}. Pass the `concept` that `transform` had."
        )
    return fitting[0] if fitting else structure.top


def _in_category_order(theta: Any) -> Array:
    """A frame whose labels are the categories' numbers may hold them in any order."""
    if isinstance(theta, pd.Series):
        theta = theta.to_frame().T
    if isinstance(theta, pd.DataFrame):
        numbers = [str(number) for number in range(theta.shape[1])]
        if set(map(str, theta.columns)) == set(numbers):
            theta = theta.rename(columns=str)[numbers]
    return np.array(theta, dtype=np.float32, ndmin=2)


def _normalised(rows: Array) -> Array:
    """In float64, where NumPy's samplers insist on a sum of 1."""
    rows = rows.astype(float, copy=False)
    rows /= rows.sum(1, keepdims=True) + sys.float_info.min
    return rows
