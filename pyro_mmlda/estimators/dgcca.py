"""Deep GCCA and deep CCA."""

import copy
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import pandas as pd
import torch
from torch import Tensor, nn

from pyro_mmlda.cca.encoders import (
    Standardiser,
    UsersNetwork,
    ViewEncoder,
    deep_network,
    wide_network,
)
from pyro_mmlda.cca.model import DCCAModel, GCCAModel, empty_guide
from pyro_mmlda.cca.objectives import check_ridge
from pyro_mmlda.cca.validation import Validated
from pyro_mmlda.data.batch import Batch, Batcher
from pyro_mmlda.data.checks import check_name
from pyro_mmlda.data.epochs import Epochs
from pyro_mmlda.data.matrices import Array
from pyro_mmlda.data.multimodal import MultimodalData, as_multimodal
from pyro_mmlda.data.outliers import Usual
from pyro_mmlda.data.sample import SampleSize, draw_rows
from pyro_mmlda.estimators.base import reads_fit
from pyro_mmlda.estimators.cca_estimator import CCAEstimator
from pyro_mmlda.models.named import check_encoders
from pyro_mmlda.models.registered import Registered
from pyro_mmlda.models.traces import Program
from pyro_mmlda.svi.loop import SVILoop
from pyro_mmlda.svi.training import Training


@dataclass(frozen=True)
class _Recipe:
    network: Callable[[int, int], nn.Module]
    ridge: float
    noise: float
    weight_decay: float
    spare_outputs: int = 0
    spare_components: int = 0
    """Trained but not kept, since the last components that are trained overfit the most."""


_RECIPES = {
    "similar": _Recipe(
        deep_network, ridge=0.01, noise=0.3, weight_decay=0.1, spare_outputs=14, spare_components=2
    ),
    "partner": _Recipe(wide_network, ridge=0.1, noise=0.15, weight_decay=1.0),
}
_TRAINING = {"max_epochs": 500, "learning_rate": 0.01, "patience": 24, "tolerance": 1e-4}
SAMPLE_SIZE = SampleSize(least=5000, most=500_000, entries=48_000_000)
_BATCH_ROWS = 200
_STEPS_PER_EPOCH = 25
"""Where there would be more, batches grow, since a step costs far more than a row."""
_ROWS_PER_OUTPUT = 6
_REFERENCE_BATCHES = 4
_EMPHASIS_POWER = 4
_LEAST_EMPHASIS = 0.01


class DGCCA(CCAEstimator):
    """Deep generalised CCA (Iwase and Nakayama): encoders trained by SVI on Carroll's criterion.

    Args:
        n_components: The number of dimensions of the shared space.
        goal: "similar" sets the defaults for finding rows of the same kind. "partner", with some 32
            components, sets them for finding the very row that goes with a query.
        encoders: A dict by view of your own `nn.Module`s, in place of the built-in networks.
        weights: A dict with the weights of some views. The default is 1, and 0 leaves a view out.
        ridge: What is added to the variances of the encoders' outputs. The goal sets the default.
        noise: The standard deviation of the noise that training adds to the standardised inputs.
            The goal sets the default.
        training: A `Training`, with the options of SVI.
        device: A PyTorch device. "auto" takes a GPU if there is one and the work is large.
        random_state: The seed. On a CPU, one integer always gives one result.

    Attributes:
        correlations_: Each component's correlation on held-out rows.
        history_: A DataFrame with the loss in each epoch.

    >>> from pyro_mmlda.datasets import load_digits
    >>> X = load_digits().X
    >>> dgcca = DGCCA(10, random_state=0).fit(X)
    >>> dgcca.index({"bottom": X["bottom"]}).search({"top": X["top"][:3]}, k=5).ids.shape
    (3, 5)
    """

    model_class: ClassVar[type[GCCAModel]] = GCCAModel
    _replaceable = frozenset({"model_class"})
    _held_out_share = 0.1

    def __init__(
        self,
        n_components: int,
        *,
        goal: Literal["similar", "partner"] = "similar",
        encoders: Mapping[str, nn.Module] | None = None,
        weights: Mapping[str, float] | None = None,
        ridge: float | None = None,
        noise: float | None = None,
        training: Training = Training(),
        device: str | torch.device = "auto",
        random_state: Any = None,
    ) -> None:
        self.n_components = n_components
        self.goal = goal
        self.encoders = encoders
        self.weights = weights
        self.ridge = ridge
        self.noise = noise
        self.training = training
        self.device = device
        self.random_state = random_state

    @reads_fit
    def build(self, X: Any) -> tuple[Program, Program, Batch]:
        """Hand the model over to stock Pyro.

        Args:
            X: The rows. An estimator that is not yet fitted also standardises by them.

        Returns:
            A copy of the Pyro model, its empty guide, and the batch that both are called with. The
            batch has those rows of `X` that have at least two views.

        >>> from pyro_mmlda.datasets import load_digits
        >>> model, guide, batch = DGCCA(4).build(load_digits().X)
        >>> len(batch)
        1797
        """
        if hasattr(self, "modules_"):
            source, rows = self, self._paired_part(X, "X")
        else:
            source = self._blank()
            with source._isolated():
                data = source._prepare(X)
                rows = source._start(Usual.of(data, source.schema_).tame(data, len(data)))
        model = Registered("model", copy.deepcopy(source.model_))
        return model, empty_guide, source._batcher(rows).whole()

    def _prepare(self, X: Any) -> MultimodalData:
        data = as_multimodal(X)
        check_name("goal", self.goal, _RECIPES)
        self.training.check_without_concepts()
        if self.training.capture:
            raise ValueError("A CCA step depends on its data, so training.capture cannot be True.")
        self.ridge_ = self._option("ridge")
        check_ridge(self.ridge_)
        if not 0 <= self._option("noise") < math.inf:
            raise ValueError(f"noise must be finite and at least 0, not {self.noise!r}.")
        check_encoders(self.encoders, "view", data.matrices)
        return super()._prepare(data)

    def _reduced_width(self, name: str, n_rows: int) -> int | None:
        return None if name in (self.encoders or {}) else super()._reduced_width(name, n_rows)

    def _create_model(self) -> GCCAModel:
        # Copied in one go, so that encoders which share layers still do.
        users = copy.deepcopy(dict(self.encoders or {}))
        encoders = {name: self._encoder(name, users.get(name)) for name in self.weights_}
        n_trained = min(
            self.n_components + _RECIPES[self.goal].spare_components,
            *(encoder.count_outputs() for encoder in encoders.values()),
        )
        return self.model_class(encoders, n_trained, self.ridge_, self.weights_)

    def _encoder(self, name: str, module: nn.Module | None) -> ViewEncoder:
        recipe, noise = _RECIPES[self.goal], self._option("noise")
        if module is None:
            n_outputs = self.n_components + min(recipe.spare_outputs, self.n_components + 4)
            return self._flat_encoder(name, lambda width: recipe.network(width, n_outputs), noise)
        shape = self.schema_.shapes[name]
        # A convolution needs the pixels of an image to keep one scale.
        standardiser = Standardiser(math.prod(shape), pooled=len(shape) > 1)
        return ViewEncoder(standardiser, UsersNetwork(module.cpu()), shape, noise)

    def _sampled_rows(self, data: MultimodalData, paired: Array) -> Array:
        stored = sum(x.size for x in data.matrices.values())
        size = SAMPLE_SIZE.for_data(
            len(data), stored + len(data) * sum(self.reduced_widths_.values())
        )
        if size >= len(data):
            return super()._sampled_rows(data, paired)
        masks = [mask for seen in data.observed.values() for mask in (seen, seen & paired)]
        # Even a rare view needs several rows for each of its principal components.
        return draw_rows(masks, size, per_mask=size // 2)

    def _learn(self, training: MultimodalData, held_out: MultimodalData, batcher: Batcher) -> None:
        options = self.training.with_defaults(
            weight_decay=_RECIPES[self.goal].weight_decay, **_TRAINING
        )
        size = self._batch_size(len(batcher))
        chosen = torch.randperm(len(training))[: _REFERENCE_BATCHES * size]
        reference = self._batcher(training).take(chosen.numpy())
        model = Validated(self.model_, reference, self.n_components)
        loop = SVILoop(model, empty_guide, options, checkpoint=self.checkpoint_)
        # S depends on which rows meet in a batch, so training batches are dealt anew.
        epochs = Epochs(batcher, size, redeal=True)
        loop.converge(epochs, Epochs(self._batcher(held_out), max(size, self._batch_rows())))
        self.history_ = pd.DataFrame(loop.history)

    def _batch_size(self, n_rows: int) -> int:
        widest = max(encoder.count_outputs() for _, encoder in self.model_.encoders.items())
        grown = min(n_rows // _STEPS_PER_EPOCH, self._batch_rows())
        size = self.training.batch_size or max(_BATCH_ROWS, _ROWS_PER_OUTPUT * widest, grown)
        if size < n_rows and (smallest := n_rows // math.ceil(n_rows / size)) <= widest + 1:
            raise ValueError(
                f"training.batch_size={size} is too small: in a batch of {smallest} rows, any "
                f"{widest} outputs correlate perfectly. Use {_ROWS_PER_OUTPUT * widest} or more."
            )
        return size

    def _emphasis(self, agreement: Tensor) -> Tensor:
        """Weak components are shrunk, so that their noise does not decide a cosine."""
        relative = agreement / agreement.max().clamp_min(1e-12)
        return relative.pow(_EMPHASIS_POWER).clamp_min(_LEAST_EMPHASIS)

    def _option(self, name: str) -> float:
        chosen = getattr(self, name)
        return getattr(_RECIPES[self.goal], name) if chosen is None else chosen


class DCCA(DGCCA):
    """Deep CCA: `DGCCA` for exactly two views, trained on the trace norm (eq. 11-17).

    The arguments, the methods and the attributes are those of `DGCCA`.

    >>> from pyro_mmlda.datasets import load_digits
    >>> DCCA(4, random_state=0).fit(load_digits().X).correlations_.shape
    (4,)
    """

    model_class = DCCAModel

    def _create_model(self) -> GCCAModel:
        if len(self.weights_) != 2:
            raise ValueError(f"DCCA takes exactly 2 views, not {len(self.weights_)}. Use DGCCA.")
        return super()._create_model()
