"""What GCCA, DCCA and DGCCA share: views in, and a common space out."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from sklearn.utils import Tags
from torch import Tensor, nn

from pyro_mmlda.analysis.retrieval import Index
from pyro_mmlda.analysis.retrieval_metrics import component_correlations
from pyro_mmlda.cca.encoders import Standardiser, ViewEncoder
from pyro_mmlda.cca.model import GCCAModel
from pyro_mmlda.cca.objectives import check_weights
from pyro_mmlda.cca.projection import Moments, Projection
from pyro_mmlda.cca.reduction import Reduction, reduce_views, reduced_width
from pyro_mmlda.cca.rows import hold_out, observed_mask, paired_part, paired_rows
from pyro_mmlda.cca.streaming import StreamedViews
from pyro_mmlda.data.batch import Batch, Batcher
from pyro_mmlda.data.checks import check_name, positive_integer
from pyro_mmlda.data.matrices import Array
from pyro_mmlda.data.multimodal import MultimodalData, as_multimodal
from pyro_mmlda.data.outliers import Usual
from pyro_mmlda.data.sample import collect
from pyro_mmlda.data.schema import Schema
from pyro_mmlda.data.slices import even_slices
from pyro_mmlda.estimators.base import Estimator, reads_fit
from pyro_mmlda.estimators.output import numbered
from pyro_mmlda.models.named import Named

MAX_WIDTH = 512
_BATCH_ROWS = 4096
_BATCH_ENTRIES = 1 << 22
_SUSPECT_GAP = 0.5


class CCAEstimator(Estimator):
    """A view is reduced if it is wide, then standardised, encoded and projected.

    Subclasses supply the encoders, and `_learn` them.
    """

    _facts = (*Estimator._facts, "weights_", "reduced_widths_", "ridge_", "correlations_")
    _held_out_share: ClassVar[float]
    n_components: int
    weights: Mapping[str, float] | None = None
    weights_: dict[str, float]
    """The views in use: those with a positive weight."""
    reduced_widths_: dict[str, int]
    """For each wide view, the number of principal components that stand for it."""
    ridge_: float
    correlations_: Array
    """Each component's correlation on held-out rows, averaged over pairs of views."""

    @reads_fit
    def transform(self, X: Any) -> dict[str, Any]:
        """Map each view into the shared space.

        Args:
            X: A dict with any of the fit's views.

        Returns:
            A dict with (rows, components) values for each view: arrays, unless `set_output` has
            asked for DataFrames. A missing row gets 0, which is the training mean.

        >>> from pyro_mmlda import GCCA
        >>> from pyro_mmlda.datasets import make_planted
        >>> X = make_planted(100, 3, 3, n_concepts=2, n_features=8).X
        >>> GCCA(2).fit(X).transform({"m0": X["m0"]})["m0"].shape
        (100, 2)
        """
        data = self._check(X)
        return {
            view: self._as_output(variates, data.index, self.get_feature_names_out)
            for view, variates in self._variates(data).items()
        }

    @reads_fit
    def get_feature_names_out(self, input_features: Sequence[str] | None = None) -> Array:
        """Return an array with the names of the columns that `transform` gives for each view.

        `input_features` are the names that a pipeline passes on. Only their number is checked.

        >>> from pyro_mmlda import GCCA
        >>> from pyro_mmlda.datasets import make_planted
        >>> X = make_planted(100, 3, 3, n_concepts=2, n_features=8).X
        >>> GCCA(2).fit(X).get_feature_names_out().tolist()
        ['component_0', 'component_1']
        """
        self._check_fitted()
        self._check_input_features(input_features)
        return numbered("component", len(self.correlations_))

    def fit_transform(self, X: Any, y: Any = None, *, labels: Any = None) -> dict[str, Any]:
        """Call `fit(X)`, and return `transform(X)`. `y` is ignored, and `labels` are refused.

        >>> from pyro_mmlda import GCCA
        >>> from pyro_mmlda.datasets import make_planted
        >>> X = make_planted(100, 3, 3, n_concepts=2, n_features=8).X
        >>> list(GCCA(2).fit_transform(X))
        ['m0', 'm1']
        """
        return self.fit(X, labels=labels).transform(X)

    def embed(self, X: Any) -> Array:
        """Return one (rows, components) array for all the views in `X`.

        Each row gets the weighted mean of the views that it has, or 0 if it has none.

        >>> from pyro_mmlda import GCCA
        >>> from pyro_mmlda.datasets import make_planted
        >>> X = make_planted(100, 3, 3, n_concepts=2, n_features=8).X
        >>> GCCA(2).fit(X).embed(X).shape
        (100, 2)
        """
        return self._embed(X)[0]

    @reads_fit
    def index(self, gallery: Any) -> Index:
        """Prepare some rows to be searched with rows of any views.

        Args:
            gallery: A dict with any of the fit's views.

        Returns:
            An index, whose `search(query, k)` gives the positions and the cosine similarities of
            each query row's `k` nearest rows.

        >>> from pyro_mmlda import GCCA
        >>> from pyro_mmlda.datasets import make_planted
        >>> X = make_planted(100, 3, 3, n_concepts=2, n_features=8).X
        >>> ids, scores = GCCA(2).fit(X).index({"m0": X["m0"]}).search({"m1": X["m1"]}, k=5)
        >>> ids.shape
        (100, 5)
        """
        return Index(self._embed, gallery)

    @reads_fit
    def score(self, X: Any, y: Any = None) -> float:
        """Return the correlation on `X`, summed over components and averaged over pairs of views.

        Higher is better, and `y` is ignored.

        >>> from pyro_mmlda import GCCA
        >>> from pyro_mmlda.datasets import make_planted
        >>> X = make_planted(100, 3, 3, n_concepts=2, n_features=8).X
        >>> 1 < GCCA(2).fit(X).score(X) < 2
        True
        """
        data = self._check(X)
        return float(component_correlations(self._variates(data), data.observed).sum())

    @property
    def model_(self) -> GCCAModel:
        """The fitted Pyro model, which holds the encoders."""
        return self.modules_["model"]

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.two_d_array = False  # One matrix is only one view.
        return tags

    # What subclasses supply

    def _learn(self, training: MultimodalData, held_out: MultimodalData, batcher: Batcher) -> None:
        """Fit the encoders, and set `ridge_` and `history_`.

        `training` has the sampled rows that are not held out, and `batcher` the others too.
        """
        raise NotImplementedError

    def _sampled_rows(self, data: MultimodalData, paired: Array) -> Array:
        """The positions of the rows that are read into memory."""
        return np.arange(len(data))

    def _create_model(self) -> GCCAModel:
        raise NotImplementedError

    def _reduced_width(self, name: str, n_rows: int) -> int | None:
        return reduced_width(self.schema_.width(name), n_rows, self.n_components, MAX_WIDTH)

    def _emphasis(self, agreement: Tensor) -> Tensor:
        """Each component's standard deviation."""
        return torch.ones_like(agreement)

    # Fitting

    def _fit(self, X: Any, validation: Any) -> None:
        data = self._prepare(X)
        paired = paired_rows(data.observed, self.n_components)
        usual = Usual.of(data, self.schema_)
        data = usual.tame(data, len(data))
        sampled = self._sampled_rows(data, paired)
        training = rows = self._start(collect(data, sampled))
        trainable = paired.copy()
        if validation is None:
            held = hold_out(rows, self._held_out_share, self.n_components)
            training, held_out = rows[~held], rows[held]
            positions = sampled[paired[sampled]]
            trainable[positions[held]] = False
        else:
            held_out = usual.tame(self._check(validation), len(data))
            held_out = self._paired_part(held_out, "validation")
        is_whole = len(sampled) == len(data)
        batcher = self._batcher(training) if is_whole else self._streamed(data, trainable)
        self._learn(training, held_out, batcher)
        self._project(self._moments(training), self.ridge_)
        self.correlations_ = self._correlations(held_out)
        self._warn_of_overfitting(self._correlations(training))
        if validation is None:
            self._project(self._moments(rows), self.ridge_)

    def _prepare(self, X: Any) -> MultimodalData:
        """Check the options against the training data, and create the modules."""
        data = as_multimodal(X).with_covariates(())
        positive_integer("n_components", self.n_components)
        self.weights_ = _positive_weights(self.weights or {}, list(data.matrices))
        self.schema_ = Schema.of(data, dict.fromkeys(data.matrices, "real"))
        data = self.schema_.check_training(data.select(self.weights_))
        widths = {n: self._reduced_width(n, int(seen.sum())) for n, seen in data.observed.items()}
        self.reduced_widths_ = {name: width for name, width in widths.items() if width}
        self._assemble()
        return data

    def _start(self, data: MultimodalData) -> MultimodalData:
        """Fit the reductions and standardisers, and return the reduced rows that pair views."""
        paired = paired_rows(data.observed, self.n_components)
        for name, reduction in self._parts("reductions").items():
            reduction.fit(data.matrices[name][data.observed[name]])
        data = self._reduce(data)
        for name, encoder in self.model_.encoders.items():
            batches = self._batches(data.select([name]))
            encoder.standardiser.fit(b.dense(name)[b.observed[name]] for b in batches)
        return data if paired.all() else data[paired]

    def _assemble(self) -> None:
        model, projections = self._create_model(), {}
        for name, encoder in model.encoders.items():
            if (width := encoder.count_outputs()) < self.n_components:
                raise ValueError(
                    f"n_components={self.n_components} exceeds the {width} columns that view "
                    f"{name!r} gives. Ask for at most {width}."
                )
            projections[name] = Projection(
                torch.zeros(width), torch.zeros(width, self.n_components)
            )
        reductions = {
            n: Reduction(self.schema_.width(n), w) for n, w in self.reduced_widths_.items()
        }
        parts = {"reductions": Named(reductions), "model": model, "projections": Named(projections)}
        self.modules_ = nn.ModuleDict(parts).to(self.device_).eval()

    def _flat_encoder(
        self, name: str, network: Callable[[int], nn.Module], noise: float = 0.0
    ) -> ViewEncoder:
        width = self.reduced_widths_.get(name, self.schema_.width(name))
        # Principal components keep their relative sizes, since the small ones are mostly noise.
        standardiser = Standardiser(width, pooled=name in self.reduced_widths_)
        return ViewEncoder(standardiser, network(width), [width], noise)

    @torch.no_grad()
    def _moments(self, rows: MultimodalData) -> Moments:
        return Moments(
            lambda: (self.model_.encode_all(batch)[0] for batch in self._batches(rows)),
            torch.from_numpy(observed_mask(rows)).to(self.device_),
            list(self.weights_.values()),
        )

    def _project(self, moments: Moments, ridge: float) -> None:
        projections, agreement = moments.solve(self.n_components, ridge)
        for projection in projections:
            projection.loadings *= self._emphasis(agreement)
        self.modules_["projections"] = Named(dict(zip(self.weights_, projections, strict=True)))

    def _correlations(self, rows: MultimodalData) -> Array:
        parts = [self._variates_of(batch) for batch in self._batches(rows)]
        return component_correlations(_joined(parts), rows.observed)

    def _warn_of_overfitting(self, on_training_rows: Array) -> None:
        seen, unseen = on_training_rows.mean(), self.correlations_.mean()
        if seen - unseen > _SUSPECT_GAP:
            warnings.warn(
                f"The mean correlation is {seen:.2f} on the training rows but {unseen:.2f} on "
                "held-out ones, so most of it is chance. Use more rows or fewer components.",
                stacklevel=4,
            )

    # From rows to variates

    def _check(self, X: Any) -> MultimodalData:
        self._check_fitted()
        data = self.schema_.check(X)
        if not (used := [name for name in data.matrices if name in self.weights_]):
            raise ValueError(f"X has only views of weight 0. Give one of {list(self.weights_)}.")
        return data.select(used)

    def _paired_part(self, X: Any, role: str) -> MultimodalData:
        rows = self._reduce(self._check(X))
        return paired_part(rows, list(self.weights_), self.n_components, role)

    @reads_fit
    def _embed(self, X: Any) -> tuple[Array, Array]:
        data = self._check(X)
        shares = observed_mask(data) * [self.weights_[name] for name in data.matrices]
        totals = shares.sum(1, keepdims=True)
        fused = np.concatenate(
            [sum(self.weights_[n] * z for n, z in part.items()) for part in self._in_blocks(data)]
        )
        fused /= np.where(totals > 0, totals, 1)
        return fused, totals[:, 0] > 0

    def _variates(self, data: MultimodalData) -> dict[str, Array]:
        return _joined(list(self._in_blocks(data)))

    def _in_blocks(self, data: MultimodalData) -> Iterator[dict[str, Array]]:
        for rows in even_slices(slice(0, len(data)), self._batch_rows()):
            yield self._variates_of(self._batcher(self._reduce(data[rows])).whole())

    @torch.no_grad()
    def _variates_of(self, batch: Batch) -> dict[str, Array]:
        variates = {}
        for name, observed in batch.observed.items():
            projected = self._parts("projections")[name](self.model_.encode(name, batch))
            variates[name] = projected.where(observed[:, None], 0).cpu().numpy()
            if not np.isfinite(variates[name]).all():
                raise ValueError(
                    f"View {name!r} has values so far from the training rows' that its encoder "
                    "overflows. Use the same units as in the fit."
                )
        return variates

    def _reduce(self, data: MultimodalData) -> MultimodalData:
        return reduce_views(data, dict(self._parts("reductions").items()))

    def _streamed(self, data: MultimodalData, mask: Array) -> Batcher:
        source = data, self.schema_, None, self.device_, torch.float64
        rough = {name: r.in_single_precision() for name, r in self._parts("reductions").items()}
        return StreamedViews(*source, positions=np.flatnonzero(mask), reductions=rough)

    def _batcher(self, rows: MultimodalData) -> Batcher:
        return Batcher(rows, self.schema_, device=self.device_, dtype=torch.float64)

    def _batches(self, rows: MultimodalData) -> Iterator[Batch]:
        return self._batcher(rows).in_order(self._batch_rows())

    def _batch_rows(self) -> int:
        width = sum(self.reduced_widths_.get(n, self.schema_.width(n)) for n in self.weights_)
        return max(1, min(_BATCH_ROWS, _BATCH_ENTRIES // width))

    def _parts(self, role: str) -> Any:
        return self.modules_[role]


def _positive_weights(given: Mapping[str, float], names: list[str]) -> dict[str, float]:
    if len(names) < 2:
        raise ValueError(
            f"CCA needs at least 2 views, but X has 1: {names}. Pass {{name: matrix}}."
        )
    if not isinstance(given, Mapping):
        raise TypeError(f"weights must map view names to numbers, not {given!r}.")
    for name in given:
        check_name("view in weights", name, names)
    weights = check_weights([given.get(name, 1.0) for name in names], len(names))
    return {name: weight for name, weight in zip(names, weights, strict=True) if weight}


def _joined(parts: list[dict[str, Array]]) -> dict[str, Array]:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
