"""The methods that every topic model answers, however it was fitted."""

import copy
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from sklearn.utils import Tags
from torch import Tensor

from pyro_mmlda.analysis.export_plan import MAX_BYTES
from pyro_mmlda.analysis.summary import summarize
from pyro_mmlda.data.batch import Batch
from pyro_mmlda.data.checks import check_name, positive_integer
from pyro_mmlda.data.completion import split_tokens
from pyro_mmlda.data.label_counts import labelled_concept
from pyro_mmlda.data.matrices import Array, row_totals
from pyro_mmlda.data.multimodal import MultimodalData
from pyro_mmlda.data.structure import TOPICS, Structure
from pyro_mmlda.engines import generating
from pyro_mmlda.engines.senses import Senses
from pyro_mmlda.estimators.base import reads_fit
from pyro_mmlda.estimators.components import Components
from pyro_mmlda.estimators.exports import export_nuts, export_posterior
from pyro_mmlda.estimators.output import numbered
from pyro_mmlda.estimators.topic_fit import TopicFit
from pyro_mmlda.mcmc.sampling import Sampling
from pyro_mmlda.models.traces import Program
from pyro_mmlda.posterior.information import Experience

_MAX_FLOAT32_TOKENS = 1e5
"""A log-likelihood is the small difference of two terms that grow with a row's length."""


class TopicEstimator(TopicFit):
    @reads_fit
    def transform(self, X: Any, concept: str | None = None) -> Any:
        """Find how much of each row belongs to each category.

        Args:
            X: Rows with any of the fit's modalities, and with its covariates.
            concept: The concept whose categories are wanted. The default is the top level: the
                topics if there are any, and otherwise the concept without a parent.

        Returns:
            (rows, categories) proportions, which sum to 1 in each row. They are an array, unless
            `set_output` has asked for a DataFrame.

        >>> from pyro_mmlda import DeepMMLDA
        >>> X = {"image": [[9, 0], [8, 1], [0, 9], [1, 8]], "word": [[3, 0]] * 2 + [[0, 3]] * 2}
        >>> DeepMMLDA(2, random_state=0).fit(X).transform({"image": [[7, 0]]}).shape
        (1, 2)
        """
        data, node = self._check(X), self.structure_.node(concept)
        names = partial(_column_names, self.structure_, node)
        return self._as_output(self._proportions(data, node), data.index, names)

    @reads_fit
    def get_feature_names_out(
        self, input_features: Sequence[str] | None = None, concept: str | None = None
    ) -> Array:
        """Name the columns of `transform(X, concept)`.

        Args:
            input_features: The names that a pipeline passes on. Only their number is checked.
            concept: As in `transform`.

        Returns:
            An array of strings, such as "topic_0" or "object_0".

        >>> from pyro_mmlda import DeepMMLDA
        >>> DeepMMLDA(2).fit([[9, 0], [0, 9]]).get_feature_names_out().tolist()
        ['concept_0', 'concept_1']
        """
        self._check_fitted()
        self._check_input_features(input_features)
        return _column_names(self.structure_, self.structure_.node(concept))

    def fit_transform(self, X: Any, y: Any = None, *, labels: Any = None) -> Any:
        """Call `fit(X, labels=labels)`, and return `transform(X)`. `y` is ignored.

        >>> from pyro_mmlda import DeepMMLDA
        >>> DeepMMLDA(2).fit_transform([[9, 0], [8, 1], [0, 9]]).shape
        (3, 2)
        """
        return self.fit(X, labels=labels).transform(X)

    @reads_fit
    def predict(self, X: Any, concept: str | None = None) -> Array:
        """Return the number of each row's largest category. The arguments are as in `transform`.

        >>> from pyro_mmlda import DeepMMLDA
        >>> X = [[9, 0], [8, 1], [0, 9], [1, 8]]
        >>> first, second, third, _ = DeepMMLDA(2, random_state=0).fit(X).predict(X).tolist()
        >>> first == second != third
        True
        """
        return self._proportions(self._check(X), self.structure_.node(concept)).argmax(1)

    def fit_predict(self, X: Any, y: Any = None, *, labels: Any = None) -> Array:
        """Call `fit(X, labels=labels)`, and return `predict(X)`. `y` is ignored.

        >>> from pyro_mmlda import DeepMMLDA
        >>> X = [[9, 0], [8, 1], [0, 9], [1, 8]]
        >>> DeepMMLDA(2, random_state=0).fit_predict(X, labels=[0, -1, 1, -1]).tolist()
        [0, 0, 1, 1]
        """
        return self.fit(X, labels=labels).predict(X)

    @reads_fit
    def predict_label(self, X: Any, concept: str | None = None) -> Array:
        """Name each row by one of the `labels` that the fit was given.

        Args:
            X: Rows with any of the fit's modalities.
            concept: The labelled concept. It may be left out if only one has labels.

        Returns:
            An array with each row's likeliest label.

        >>> from pyro_mmlda import DeepMMLDA
        >>> X = [[9, 0], [8, 1], [0, 9], [1, 8]]
        >>> fit = DeepMMLDA(2, random_state=0).fit(X, labels=["cup", None, "ball", None])
        >>> fit.predict_label(X).tolist()
        ['cup', 'cup', 'ball', 'ball']
        """
        self._check_fitted()
        concept = labelled_concept(self.label_counts_, concept)
        return self.label_counts_[concept].predict(self._proportions(self._check(X), concept))

    @reads_fit
    def predict_modality(
        self, X: Any, modality: str, concept: str | None = None, *, return_std: bool = False
    ) -> Any:
        """Predict one modality from the others.

        Args:
            X: Rows with any of the fit's modalities.
            modality: The one to predict. If `X` has it, its values are not used.
            concept: For a modality that concepts share, the one whose part is wanted.
            return_std: Whether to return standard deviations too. A multinomial has none.

        Returns:
            (rows, features) probabilities for a multinomial modality, and means for any other. With
            `return_std`, a pair of the means and the standard deviations.

        >>> from pyro_mmlda import DeepMMLDA
        >>> X = {"image": [[9, 0], [8, 1], [0, 9], [1, 8]], "word": [[3, 0]] * 2 + [[0, 3]] * 2}
        >>> fit = DeepMMLDA(2, random_state=0).fit(X)
        >>> fit.predict_modality({"image": [[7, 0], [0, 7]]}, "word").argmax(1).tolist()
        [0, 1]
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
        """Go from proportions of categories to the features that they imply.

        Args:
            theta: (rows, categories) proportions, as `transform(X, concept)` gives them.
            modality: One that belongs to that concept, or to a concept below it.
            concept: The level of `theta`, where None is the top one. It may be left out if the
                number or the names of the columns fit only one level.

        Returns:
            (rows, features) probabilities for a multinomial modality, and means for any other.

        >>> from pyro_mmlda import DeepMMLDA
        >>> X = {"image": [[9, 0], [8, 1], [0, 9], [1, 8]], "word": [[3, 0]] * 2 + [[0, 3]] * 2}
        >>> fit = DeepMMLDA(2, random_state=0).fit(X)
        >>> fit.inverse_transform(fit.transform(X), "word").argmax(1).tolist()
        [0, 0, 1, 1]
        """
        self._check_fitted()
        structure = self.structure_
        owners = structure.owners(modality)
        node, given = _read_proportions(theta, structure, concept)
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
        """Return an array with the marginal log-likelihood of each row of `X`, in nats.

        It is of the raw values, without weights, and is estimated by importance sampling. A row
        with nothing observed scores 0.

        >>> from pyro_mmlda import DeepMMLDA
        >>> X = [[9, 0], [8, 1], [0, 9], [1, 8]]
        >>> DeepMMLDA(2, random_state=0).fit(X).score_samples(X).shape
        (4,)
        """
        data = self._check(X)
        scorer = self
        if max(data.totals(name).max() for name in data.matrices) > _MAX_FLOAT32_TOKENS:
            scorer = copy.copy(self)
            scorer.modules_ = self.modules_.precise()
        return np.where(data.has_any(), scorer._map(data, scorer.modules_.log_evidence), 0.0)

    def score(self, X: Any, y: Any = None) -> float:
        """Return the mean of `score_samples(X)`. Higher is better, and `y` is ignored.

        >>> from pyro_mmlda import DeepMMLDA
        >>> X = [[9, 0], [8, 1], [0, 9], [1, 8]]
        >>> DeepMMLDA(2, random_state=0).fit(X).score(X) < 0
        True
        """
        return float(self.score_samples(X).mean())

    @reads_fit
    def perplexity(self, X: Any) -> float:
        """Return how well half of each row of `X` predicts the other half. Lower is better.

        The tokens of the multinomial modalities are split at random. The result is the exponential
        of minus the mean log-probability of a held-out token.

        >>> from pyro_mmlda import DeepMMLDA
        >>> X = [[9, 0], [8, 1], [0, 9], [1, 8]]
        >>> DeepMMLDA(2, random_state=0).fit(X).perplexity(X) < 2  # A coin's would be 2.
        True
        """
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
    def novelty(self, X: Any, concept: str | None = None) -> Array:
        """Measure how unlike every known category each row is.

        Args:
            X: Rows with any of the fit's modalities.
            concept: The level to judge by, which is the top one by default. Only modalities at or
                below it count, and a row that has none of them gets 0.

        Returns:
            For each row, a number from 0 to 1: about the share of known rows that look more usual.

        >>> from pyro_mmlda import DeepMMLDA
        >>> fit = DeepMMLDA(2, random_state=0).fit([[9, 1, 0], [8, 2, 0], [1, 9, 0], [2, 8, 0]])
        >>> known, new = fit.novelty([[9, 1, 0], [0, 0, 10]]).tolist()
        >>> known < new
        True
        """
        data, node = self._check(X), self.structure_.node(concept)
        if self.familiar_ is None:
            raise ValueError(
                "A model from a file of format 1 has no summary of its rows. Fit it again."
            )
        return self.familiar_.novelty(data, node)

    @reads_fit
    def information_gain(self, X: Any, concept: str | None = None) -> pd.DataFrame:
        """Find how much observing each further modality would tell of each row's category.

        Args:
            X: Rows with the modalities that have been observed so far.
            concept: The level whose category is sought, which is the top one by default.

        Returns:
            A DataFrame of rows by modalities, with the expected gain in nats from one observation
            of the usual length. It is 0 where the row already has the modality.

        >>> from pyro_mmlda import DeepMMLDA
        >>> X = {"image": [[9, 0], [8, 1], [0, 9], [1, 8]], "word": [[3, 0]] * 2 + [[0, 3]] * 2}
        >>> fit = DeepMMLDA(2, random_state=0).fit(X)
        >>> fit.information_gain({"image": [[1, 1]]}).idxmax(axis=1).tolist()
        ['word']
        """
        data, node = self._check(X), self.structure_.node(concept)
        lacking = self._lacking(data, cells=False)
        with self._isolated():
            senses = Senses(self.modules_, node, lacking, self._experience(), self.category_sizes_)
        gains = self._join(data, senses.gains, senses.width)
        return pd.DataFrame(gains, data.index, list(self.structure_.widths))

    @reads_fit
    def sample(
        self,
        n_rows: int = 1,
        random_state: Any = None,
        *,
        covariates: Mapping[str, Any] | pd.DataFrame | None = None,
        given: Any = None,
    ) -> dict[str, Array]:
        """Draw new rows from the fitted model, or draw what some rows lack.

        Args:
            n_rows: The number of new rows. Each is as long as a training row was on average.
            random_state: The seed. The default is the estimator's.
            covariates: For each covariate, its values for the new rows or one value for all. Any
                that is left out has its training mean.
            given: An `X` to complete, in place of `n_rows` and `covariates`.

        Returns:
            A dict of arrays by modality. With `given`, it has each modality that some row lacks, in
            which the known values are kept and the others are drawn from the row's posterior.

        >>> from pyro_mmlda import DeepMMLDA
        >>> X = {"image": [[9, 0], [8, 1], [0, 9], [1, 8]], "word": [[3, 0]] * 2 + [[0, 3]] * 2}
        >>> fit = DeepMMLDA(2, random_state=0).fit(X)
        >>> fit.sample(2)["word"].sum(1).tolist(), list(fit.sample(given={"image": [[7, 0]]}))
        ([3.0, 3.0], ['word'])
        """
        self._check_fitted()
        engine, lengths = self.modules_, self.row_lengths_
        if given is None:
            values = {} if covariates is None else covariates
            tables = self.schema_.some_covariates(values, positive_integer("n_rows", n_rows))
            with self._isolated_draws(random_state):
                blank = engine.blank_batch(n_rows, tables)
                found = generating.draw(engine, blank, engine.draw_shared(), lengths)
        else:
            if n_rows != 1 or covariates is not None:
                raise ValueError(
                    "`given` has the rows and their covariates. Leave out n_rows and covariates."
                )
            data = self._check(given)
            self.schema_.check_covariates(data.tables, lacking := self._lacking(data, cells=True))
            rows = self._batcher(data).in_order(
                self._batch_rows(sum(self.structure_.widths.values()))
            )
            with self._isolated_draws(random_state):
                parts = [generating.complete(engine, batch, lacking, lengths) for batch in rows]
            found = {name: torch.cat([part[name] for part in parts]) for name in lacking}
        shapes = self.schema_.shapes
        return {
            name: x.numpy(force=True).reshape(len(x), *shapes[name]) for name, x in found.items()
        }

    @reads_fit
    def summary(self, n_top: int = 5) -> pd.DataFrame:
        """Describe each category by its size and its `n_top` leading features.

        Returns:
            A DataFrame indexed by concept, category and modality. It has the columns "rows" and
            "top_features", and "label" if the fit was given labels.

        >>> from pyro_mmlda import DeepMMLDA
        >>> DeepMMLDA(2, random_state=0).fit([[9, 0], [0, 9]]).summary(1)["rows"].tolist()
        [1, 1]
        """
        self._check_fitted()
        return summarize(self, n_top)

    @reads_fit
    def build(self, X: Any) -> tuple[Program, Program, Batch]:
        """Hand the model over to stock Pyro.

        Args:
            X: The rows. An estimator that is not yet fitted also takes its start from them.

        Returns:
            A Pyro model, its guide, and `X` as the dense batch that both are called with. They are
            copies, so training them leaves the estimator as it was.

        >>> import pyro
        >>> from pyro_mmlda import DeepMMLDA
        >>> model, guide, batch = DeepMMLDA(2).build([[9, 0], [0, 9]])
        >>> pyro.poutine.trace(model).get_trace(batch).nodes["theta_concept"]["value"].shape
        torch.Size([2, 2])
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
        """Export draws from the posterior, for ArviZ.

        Args:
            X: The rows whose proportions are drawn.
            groups: The ArviZ groups, which are given or refused. The default is every group that is
                valid and has room. There is a log_likelihood only where `az.loo` is valid.
            rows: Positions, a slice or a mask that selects some rows of `X`.
            n_draws: The most draws in a chain. By default there are fewer if room is short.
            max_bytes: The largest size of the result.

        Returns:
            An `InferenceData` under ArviZ 0.23, and a `DataTree` under ArviZ 1. Its `attrs` say
            what was left out, and why.

        >>> from pyro_mmlda import DeepMMLDA
        >>> X = [[9, 0], [8, 1], [0, 9], [1, 8]]
        >>> draws = DeepMMLDA(2, random_state=0).fit(X).to_arviz(X, groups=["posterior"], n_draws=5)
        >>> draws.posterior["theta_concept"].shape  # chains, draws, rows, categories
        (1, 5, 4, 2)
        """
        source = self._batcher(self._check(X))
        n_draws = None if n_draws is None else positive_integer("n_draws", n_draws)
        with self._isolated_draws():
            return export_posterior(
                self.modules_, self._experience(), source, rows, groups, n_draws, max_bytes
            )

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
        """Run NUTS over the latent sites, starting from this fit.

        Args:
            X: The rows. NUTS suits tens of them, or hundreds with patience.
            sampling: The number and the lengths of the chains.
            shared: Whether to sample the decoders, links and effects too, from `X` and their priors
                alone. By default it does so for a Gibbs fit, and not for an SVI fit.
            groups: As in `to_arviz`.
            max_bytes: As in `to_arviz`.

        Returns:
            The draws, in the form that `to_arviz` gives.

        >>> from pyro_mmlda import DeepMMLDA, Sampling
        >>> X = [[9, 0], [8, 1], [0, 9], [1, 8]]
        >>> fit = DeepMMLDA(2, random_state=0).fit(X)
        >>> fit.nuts(X, Sampling(chains=1, warmup=2, draws=3)).posterior["theta_concept"].shape
        (1, 3, 4, 2)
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
        return {c: _normalised(x.numpy(force=True)) for c, x in self.modules_.links().items()}

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.positive_only = self.likelihoods is None
        return tags

    def _proportions(self, data: MultimodalData, node: str) -> Array:
        return _normalised(self._join(data, lambda batch: self.modules_.proportions(batch)[node]))

    def _lacking(self, data: MultimodalData, cells: bool) -> list[str]:
        """The modalities that some row lacks: wholly or, with `cells`, in part too."""
        whole = {name for name, seen in data.observed.items() if seen.all()}
        return [m for m in self.structure_.widths if m not in whole or (cells and m in data.holes)]

    def _experience(self) -> Experience:
        return Experience(self.n_rows_, self.n_observed_, self.row_lengths_, self.weights_)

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


def _column_names(structure: Structure, node: str) -> Array:
    return numbered("topic" if node == TOPICS else node, structure.sizes[node])


def _read_proportions(theta: Any, structure: Structure, concept: Any) -> tuple[str, Array]:
    """Their node and values. A frame may hold the categories' names or numbers in any order."""
    named: list[str] = []
    if isinstance(theta, pd.Series):
        theta = theta.to_frame().T
    if isinstance(theta, pd.DataFrame):
        theta = theta.rename(columns=str)
        named = [n for n in structure.sizes if set(_column_names(structure, n)) == set(theta)]
        numbers = [str(number) for number in range(theta.shape[1])]
        order = list(_column_names(structure, named[0])) if named else numbers
        if set(order) == set(theta):
            theta = theta[order]
    given = np.array(theta, dtype=np.float32, ndmin=2)
    if concept is ...:
        return _node_of_size(structure, named or structure.sizes, given.shape[1]), given
    if named and structure.node(concept) not in named:
        raise ValueError(
            f"theta has the columns of another level, such as {theta.columns[0]!r}, than "
            f"concept={concept!r}. Pass the `concept` that `transform` had."
        )
    return structure.node(concept), given


def _node_of_size(structure: Structure, nodes: Iterable[str], size: int) -> str:
    fitting = [node for node in nodes if structure.sizes[node] == size]
    if len(fitting) > 1:
        meanings = " or ".join(
            "topics (concept=None)" if node == TOPICS else f"categories (concept={node!r})"
            for node in fitting
        )
        raise ValueError(
            f"{size} proportions could be {meanings}. Pass the `concept` that `transform` had."
        )
    return fitting[0] if fitting else structure.top


def _normalised(rows: Array) -> Array:
    """In float64, where NumPy's samplers insist on a sum of 1."""
    rows = rows.astype(float, copy=False)
    rows /= rows.sum(1, keepdims=True) + sys.float_info.min
    return rows
