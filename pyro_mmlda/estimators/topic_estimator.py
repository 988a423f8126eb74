"""The methods that every topic model answers, however it was fitted."""

import copy
import sys
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from pyro import poutine
from torch import Tensor

from pyro_mmlda.analysis.summary import summarize
from pyro_mmlda.data.batch import Batch
from pyro_mmlda.data.completion import split_tokens
from pyro_mmlda.data.matrices import Array, row_totals
from pyro_mmlda.data.structure import check_name, positive_integer
from pyro_mmlda.distributions.multinomial import FactorisedMultinomial
from pyro_mmlda.estimators.base import reads_fit
from pyro_mmlda.estimators.components import Components
from pyro_mmlda.estimators.topic_fit import TopicFit
from pyro_mmlda.models import sites
from pyro_mmlda.models.base import Proportions
from pyro_mmlda.models.likelihoods import Likelihood
from pyro_mmlda.svi.elbo import Program

_MAX_FLOAT32_TOKENS = 1e5
"""A log-likelihood is the small difference of two terms that grow with a row's length."""


class TopicEstimator(TopicFit):
    """Subclasses say how to fit, and how to infer one batch's proportions."""

    @reads_fit
    def transform(self, X: Any, concept: str | None = None) -> Array:
        """(rows, topics) proportions, or (rows, categories) for a concept or a flat model."""
        data, level = self._check(X), self._level(concept)
        return _normalised(self._join(data, lambda batch: self._proportions(batch)[level]))

    def fit_transform(self, X: Any, y: Any = None) -> Array:
        return self.fit(X).transform(X)

    def predict(self, X: Any, concept: str | None = None) -> Array:
        """Each row's largest topic, or largest category of a concept."""
        return self.transform(X, concept).argmax(1)

    def fit_predict(self, X: Any, y: Any = None) -> Array:
        return self.fit(X).predict(X)

    @reads_fit
    def predict_modality(self, X: Any, modality: str, concept: str | None = None) -> Array:
        """(rows, features) probabilities of a modality, from the others alone.

        For a modality that is not multinomial these are means. For a shared one, `concept`
        selects the part that this concept gives.
        """
        data = self._check(X)
        check_name("modality", modality, self.structure_.widths)

        def predict(batch: Batch) -> Tensor:
            return self._expected(modality, self._draws(batch.without(modality)), concept)

        return self._features(
            modality, self._map(data, predict, self._batch_rows(self.schema_.width(modality)))
        )

    @reads_fit
    def inverse_transform(self, theta: Any, modality: str, concept: Any = ...) -> Array:
        """From proportions, as `transform(X, concept)` gives them, to a modality's features.

        `concept=None` means topics. It may be left out if only one level has this many columns.
        """
        self._check_fitted()
        owners = self.structure_.owners(modality)
        given = torch.tensor(_in_category_order(theta), device=self.device_)
        level = self._level_of(given.shape[1]) if concept is ... else self._level(concept)
        if level is not None and level not in owners:
            raise ValueError(
                f"These are categories of {level!r}, but modality {modality!r} belongs to "
                f"{owners}. Pass topic proportions, or use predict_modality."
            )
        width = self.n_topics_ if level is None else self.structure_.n_categories[level]
        valid = given.isfinite().all() and (given >= 0).all() and given.any(-1).all()
        if given.shape[1:] != (width,) or not valid:
            raise ValueError(
                f"theta must be (rows, {width}) proportions, none negative and no row all zero, "
                f"but has shape {tuple(given.shape)}. Pass the `concept` that `transform` had."
            )
        given = given / given.sum(1, keepdim=True)
        draws: Proportions = {level: given[None]}
        if level is None:
            draws = {name: self._categories_given(name, given)[None] for name in owners}
        return self._features(modality, self._expected(modality, draws, level).cpu().numpy())

    @reads_fit
    def score_samples(self, X: Any) -> Array:
        """Each row's marginal log-likelihood, of the raw values, by importance sampling."""
        data = self._check(X)
        scorer = self
        if max(row_totals(x).max() for x in data.matrices.values()) > _MAX_FLOAT32_TOKENS:
            scorer = copy.copy(self)
            scorer.modules_ = copy.deepcopy(self.modules_).double()
        return np.where(data.has_any(), scorer._map(data, scorer._log_evidence), 0.0)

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
        targets = self._batcher(held_out)

        def complete(batch: Batch) -> Tensor:
            draws, target = (
                self._draws(batch, thorough=True),
                targets.take(batch.rows.cpu().numpy()),
            )
            return torch.stack([self._log_kernel(m, draws, target) for m in target.values]).sum(0)

        return float(np.exp(-self._map(given, complete).sum() / n_tokens))

    @reads_fit
    def sample(self, n_rows: int = 1, random_state: Any = None) -> dict[str, Array]:
        """New rows from the fitted model, each as long as a training row was on average."""
        self._check_fitted()
        rows = torch.arange(positive_integer("n_rows", n_rows), device=self.device_)
        ones = {name: torch.ones_like(rows, dtype=torch.float32) for name in self.row_lengths_}
        totals = {name: length * ones[name] for name, length in self.row_lengths_.items()}
        batch = Batch(
            {}, {name: one.bool() for name, one in ones.items()}, totals, ones, rows, n_rows
        )
        with self._isolated_draws(random_state), torch.no_grad():
            drawn = poutine.trace(self._point_model()).get_trace(batch).nodes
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
                source._start(X)
        batch = replace(source._batcher(source._check(X)), sparse=False).whole()
        return *source._stock_programs(copy.deepcopy(source.modules_)), batch

    @property
    @reads_fit
    @torch.no_grad()
    def components_(self) -> Components:
        """For each modality, (categories, features) probabilities; means, if not multinomial."""
        self._check_fitted()
        matrices = {}
        for name in self.structure_.widths:
            pure = torch.eye(self.structure_.total_categories(name), device=self.device_).float()
            expected = self._likelihood(name).expected(pure[None])
            matrices[name] = self._features(name, expected.cpu().numpy())
        return Components(self.structure_, matrices, self.schema_.columns)

    @property
    @reads_fit
    @torch.no_grad()
    def links_(self) -> dict[str, Array]:
        """For each concept, (topics, categories) probabilities. Empty without an upper layer."""
        self._check_fitted()
        if self.structure_.n_topics is None:
            return {}
        pure = torch.eye(self.n_topics_, device=self.device_).float()
        return {
            concept: _normalised(self._categories_given(concept, pure).cpu().numpy())
            for concept in self.structure_.members
        }

    def _start(self, X: Any) -> Any:
        """Check `X`, and create `modules_` at the start."""
        raise NotImplementedError

    def _draws(self, batch: Batch, thorough: bool = False) -> Proportions:
        """(draws, rows, size) proportions. `thorough` may spend much more time on each row."""
        raise NotImplementedError

    def _log_evidence(self, batch: Batch) -> Tensor:
        raise NotImplementedError

    def _likelihood(self, modality: str) -> Likelihood:
        raise NotImplementedError

    def _categories_given(self, concept: str, theta: Tensor) -> Tensor:
        raise NotImplementedError

    def _point_model(self) -> Program:
        """The model with all that rows share held at its fitted value."""
        return self.model_

    def _stock_programs(self, modules: Any) -> tuple[Program, Program]:
        raise NotImplementedError

    def _level_of(self, width: int) -> str | None:
        """The only level that has this many proportions."""
        sizes = [(None, self.structure_.n_topics), *self.structure_.n_categories.items()]
        fitting = [level for level, size in sizes if size == width]
        if len(fitting) > 1:
            meanings = " or ".join(
                "topics (concept=None)" if level is None else f"categories (concept={level!r})"
                for level in fitting
            )
            raise ValueError(
                f"{width} proportions could be {meanings}. Pass the `concept` that `transform` had."
            )
        return fitting[0] if fitting else self._level(None)

    @torch.no_grad()
    def _expected(self, modality: str, draws: Proportions, concept: str | None) -> Tensor:
        if concept is None:
            mixed = self.model_.mix(modality, draws)
        else:
            part = self.structure_.category_slice(concept, modality)
            padding = part.start, self.structure_.total_categories(modality) - part.stop
            mixed = torch.nn.functional.pad(draws[concept], padding)
        return self._likelihood(modality).expected(mixed)

    @torch.no_grad()
    def _log_kernel(self, modality: str, draws: Proportions, batch: Batch) -> Tensor:
        """Each row's sum of counts times log-probabilities, at its mean proportions."""
        mean = self.model_.mix(modality, draws).mean(0)
        likelihood = self._likelihood(modality)(mean, torch.ones_like(batch.totals[modality]))
        if isinstance(likelihood, FactorisedMultinomial):
            return likelihood.log_kernel(batch.values[modality]).double()
        return batch.dense(modality).xlogy(likelihood.mean).sum(1).double()

    def _features(self, modality: str, values: Array) -> Array:
        is_tokens = self.schema_.kinds[modality] == "tokens"
        return _normalised(values) if is_tokens else values.astype(float)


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
