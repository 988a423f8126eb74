"""What a topic model settles about its data, and how it then hands rows to its engine."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyro_mmlda.data import processes
from pyro_mmlda.data.batch import Batch, Batcher, inference_rows
from pyro_mmlda.data.covariates import Covariates
from pyro_mmlda.data.label_codes import LabelCodes, encode_labels, usable_labels
from pyro_mmlda.data.label_counts import LabelCounts
from pyro_mmlda.data.matrices import Array
from pyro_mmlda.data.multimodal import MultimodalData, as_multimodal
from pyro_mmlda.data.outliers import Usual
from pyro_mmlda.data.sample import collect, draw_rows
from pyro_mmlda.data.schema import Schema, check_single_precision
from pyro_mmlda.data.slices import even_slices
from pyro_mmlda.data.structure import Structure
from pyro_mmlda.data.totals import RowTotals
from pyro_mmlda.data.weights import Weights, WeightsOption, mean_lengths
from pyro_mmlda.engines.base import Engine, Fitter, Problem
from pyro_mmlda.estimators.awaited import drop_awaited, without
from pyro_mmlda.estimators.base import Estimator
from pyro_mmlda.models.likelihoods import LikelihoodsOption, resolve_likelihoods
from pyro_mmlda.models.priors import Concentrations, Priors
from pyro_mmlda.novelty.familiar import Familiar
from pyro_mmlda.runtime.isolation import numpy_generator
from pyro_mmlda.start.memberships import SAMPLE_SIZE


class TopicFit(Estimator):
    """`modules_` is the engine. A subclass says only which fitter makes it."""

    _facts = (
        *Estimator._facts,
        *("structure_", "priors_", "weighting_", "usual_", "row_lengths_", "n_rows_"),
        *("n_observed_", "row_totals_", "category_sizes_", "label_counts_", "engine_facts_"),
        *("familiar_", "awaited_"),
    )
    concepts: Any
    likelihoods: LikelihoodsOption
    weights: WeightsOption
    priors: Priors
    structure_: Structure
    priors_: Concentrations
    weighting_: Weights
    usual_: Usual
    row_lengths_: dict[str, float]
    row_totals_: dict[str, RowTotals]
    """For each modality of tokens, so that `compare` can score its whole rows."""
    n_rows_: int
    n_observed_: dict[str, int]
    """The training rows that had each modality."""
    category_sizes_: dict[str, Array]
    """For each concept, the number of training rows in each category."""
    familiar_: Familiar | None
    """What `novelty` goes by. A file of format 1 has none."""
    label_counts_: dict[str, LabelCounts]
    """For each concept that was given labels."""
    engine_facts_: dict[str, Any]
    awaited_: Sequence[str] = ()
    """The modalities that the concepts declare, but that no row has had yet."""

    @property
    def model_(self) -> Any:
        """The fitted Pyro model itself. `build` gives a copy that is ready for stock Pyro."""
        return self.modules_.model

    @property
    def n_topics_(self) -> int:
        """The number of columns that `transform` gives."""
        return self.structure_.sizes[self.structure_.top]

    @property
    def n_categories_(self) -> dict[str, int]:
        """For each concept, its number of categories."""
        return dict(self.structure_.n_categories)

    @property
    def weights_(self) -> dict[str, float]:
        """The multiplier of each modality's log-likelihood."""
        return dict(self.weighting_.multipliers)

    @property
    def start_(self) -> pd.DataFrame:
        """Each choice that the data made for a concept, with its value and its reason."""
        self._check_fitted()
        rows = [
            (concept, name, choice.value, choice.reason)
            for concept, choices in self.engine_facts_["start"].items()
            for name, choice in choices.items()
        ]
        return pd.DataFrame(rows, columns=["concept", "choice", "value", "reason"]).set_index(
            ["concept", "choice"]
        )

    def _fitter(self) -> Fitter:
        raise NotImplementedError

    def _find_awaited(self, data: MultimodalData) -> list[str]:
        return []

    def _fit_labelled(self, X: Any, labels: Any, validation: Any) -> None:
        problem = self._pose(X, labels)
        held_out = None if validation is None else self._batcher(self._further_rows(validation))
        problem = problem._replace(validation=held_out, checkpoint=self.checkpoint_)
        engine, history = self._fitter().fit(problem)
        self._hold(engine)
        self.history_ = pd.DataFrame(history)
        data, largest = problem.rows.data, self._largest(problem.rows.data)
        self.category_sizes_ = self._count_categories(data, largest)
        self.familiar_ = self._familiar_with(Familiar(), data, largest)
        self.label_counts_ = {
            concept: self._count_labels(concept, largest[concept], given)
            for concept, given in problem.labels.items()
        }

    def _assemble(self) -> None:
        facts = self.schema_, self.structure_, self.priors_, self.engine_facts_
        self.modules_ = self._fitter().blank(*facts)

    def _pose(self, X: Any, labels: Any = None) -> Problem:
        """Check the options against the training data, and settle the facts that follow."""
        self.awaited_ = self._find_awaited(data := as_multimodal(X))
        data, fitter = self._without_awaited(data), self._fitter()
        stated = self.concepts, self.priors, self.likelihoods, self.weights
        concepts, stated_priors, chosen, weights = (without(x, self.awaited_) for x in stated)
        covariates = getattr(self, "covariates", None) or Covariates()
        if not isinstance(covariates, Covariates):
            raise TypeError(f"covariates must be Covariates(...), not {covariates!r}.")
        covariates.check([*data.matrices, *data.tables])
        data = data.with_covariates(covariates.names())
        widths = {name: int(np.prod(matrix.shape[1:])) for name, matrix in data.matrices.items()}
        structure = fitter.structure(concepts, getattr(self, "n_topics", None), widths)
        priors = Concentrations.resolve(stated_priors, fitter.default_priors, structure)
        kinds = fitter.kinds(structure.widths)
        likelihoods = resolve_likelihoods(chosen, kinds)
        taking_holes = [name for name, likelihood in likelihoods.items() if likelihood.takes_holes]
        self.schema_ = Schema.of(data, kinds, covariates, taking_holes)
        given, data = data, self.schema_.check_training(data)
        codes = usable_labels(encode_labels(labels, data, structure.members), data, structure)
        self.row_totals_ = {m: RowTotals.of(m, given) for m in kinds if kinds[m] == "tokens"}
        self.n_rows_ = len(data)
        self.n_observed_ = {name: int(seen.sum()) for name, seen in data.observed.items()}
        # Without weights the user asks for the exact posterior, wild rows and all.
        self.usual_ = Usual({}) if self.weights is None else Usual.of(data, self.schema_)
        data = self.usual_.tame(data, len(data))
        self.schema_ = self.schema_.measured_on(data)
        check_single_precision(data, self.schema_, training=True)
        if len(data) < (most := max(structure.n_categories.values())):
            warnings.warn(f"{len(data)} rows cannot fill {most} categories.", stacklevel=2)
        self.weighting_ = Weights.resolve(weights, data, self.schema_)
        self.row_lengths_ = mean_lengths(data)
        return Problem(self._batcher(data), structure, priors, codes)

    def _hold(self, engine: Engine) -> None:
        self.modules_, self.engine_facts_ = engine, engine.facts
        self.structure_, self.priors_ = engine.model.structure, engine.model.priors

    def _largest(self, data: MultimodalData) -> dict[str, Array]:
        """By node, each row's largest category. Each process reads only its own rows."""
        nodes = list(self.structure_.sizes)

        def of_batch(batch: Batch) -> Array:
            proportions = self.modules_.proportions(batch)
            return torch.stack([proportions[n].argmax(1) for n in nodes], 1).numpy(force=True)

        def read(rows: slice) -> Array:
            batches = self._batcher(data).in_order(self._batch_rows(), rows)
            return np.concatenate([of_batch(batch) for batch in batches])

        return dict(zip(nodes, np.concatenate(processes.read_rows(len(data), read)).T, strict=True))

    def _count_categories(
        self, data: MultimodalData, largest: dict[str, Array]
    ) -> dict[str, Array]:
        counted, sizes = data.has_any(), self.structure_.n_categories
        return {c: np.bincount(largest[c][counted], minlength=size) for c, size in sizes.items()}

    def _familiar_with(
        self, familiar: Familiar, data: MultimodalData, largest: dict[str, Array]
    ) -> Familiar:
        size = SAMPLE_SIZE.for_data(len(data), self._batcher(data).n_entries())
        rows, structure = draw_rows(data.observed.values(), size, size // 10), self.structure_
        members = {
            node: np.eye(n, dtype=np.float32)[largest[node][rows]]
            for node, n in structure.sizes.items()
        }
        return familiar.joined(
            collect(data, rows), self.schema_, structure, members, numpy_generator()
        )

    def _count_labels(self, concept: str, largest: Array, labels: LabelCodes) -> LabelCounts:
        """Where the labelled rows have ended, beside the label that each category was made for."""
        rows = np.flatnonzero(labels.labelled)
        owners = self.engine_facts_["start"][concept]["labels"].value
        return LabelCounts.made_for(owners, labels.values).added(largest[rows], labels.of(rows))

    def _check(self, X: Any) -> MultimodalData:
        self._check_fitted()
        data = self.schema_.check(self._without_awaited(X))
        check_single_precision(data, self.schema_, training=False)
        return data

    def _without_awaited(self, X: Any) -> Any:
        return (
            drop_awaited(as_multimodal(X), self.awaited_, self.likelihoods) if self.awaited_ else X
        )

    def _further_rows(self, X: Any) -> MultimodalData:
        """Rows beyond the first ones that have a say in training."""
        data = self.schema_.check(self._without_awaited(X))
        data = self.usual_.tame(data, self.n_rows_ + len(data))
        check_single_precision(data, self.schema_, training=False)
        return data

    def _row_totals_with(self, given: MultimodalData) -> dict[str, RowTotals]:
        return {
            name: earlier.joined(RowTotals.of(name, given)) if name in given.matrices else earlier
            for name, earlier in self.row_totals_.items()
        }

    def _batcher(self, data: MultimodalData) -> Batcher:
        dtype = self.model_.origin.dtype if hasattr(self, "modules_") else torch.float32
        return Batcher(data, self.schema_, self.weighting_, self.device_, dtype)

    def _batch_rows(self, n_outputs: int = 0) -> int:
        return inference_rows(self.modules_.dense_width() + n_outputs)

    def _map(
        self, data: MultimodalData, compute: Callable[[Batch], Tensor], n_outputs: int = 0
    ) -> Array:
        """Apply a function batch by batch, each time with the same noise."""

        def isolated(batch: Batch) -> Tensor:
            with self._isolated():
                return compute(batch)

        return self._join(data, isolated, n_outputs)

    def _join(
        self, data: MultimodalData, compute: Callable[[Batch], Tensor], n_outputs: int = 0
    ) -> Array:
        """A function's results for all batches, in float64."""
        batcher, results = self._batcher(data), None
        for rows in even_slices(slice(0, len(data)), self._batch_rows(n_outputs)):
            found = compute(batcher.take(rows)).numpy(force=True)
            if results is None:
                results = np.empty((len(data), *found.shape[1:]))
            results[rows] = found
        assert results is not None
        return results
