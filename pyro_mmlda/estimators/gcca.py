"""Linear GCCA."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Literal

import pandas as pd
from torch import nn

from pyro_mmlda.cca.model import GCCAModel
from pyro_mmlda.cca.objectives import check_ridge
from pyro_mmlda.cca.reduction import reduced_width
from pyro_mmlda.data.batch import Batcher
from pyro_mmlda.data.checks import positive_integer
from pyro_mmlda.data.multimodal import MultimodalData
from pyro_mmlda.estimators.cca_estimator import MAX_WIDTH, CCAEstimator

_RIDGES = 1e-4, 1e-3, 1e-2, 0.1, 1.0, 10.0, 100.0
_NEGLIGIBLE_CORRELATION = 0.002


class GCCA(CCAEstimator):
    """Carroll's generalised CCA in closed form (Iwase and Nakayama, eq. 18). Two views give CCA.

    Args:
        n_components: The number of dimensions of the shared space.
        ridge: What is added to the variances of the standardised columns. "auto" chooses it on
            held-out rows, and 0 gives classical CCA.
        weights: A dict with the weights of some views. The default is 1, and 0 leaves a view out.
        max_width: A view with more columns than this, or with about as many as rows, is first
            reduced to its principal components.
        random_state: The seed, which chooses the held-out rows.

    Attributes:
        correlations_: Each component's correlation on held-out rows.
        ridge_: The ridge in use.

    >>> from pyro_mmlda.datasets import load_digits
    >>> GCCA(5).fit_transform(load_digits().X)["top"].shape
    (1797, 5)
    """

    _held_out_share = 0.2

    def __init__(
        self,
        n_components: int,
        *,
        ridge: float | Literal["auto"] = "auto",
        weights: Mapping[str, float] | None = None,
        max_width: int = MAX_WIDTH,
        random_state: Any = 0,
    ) -> None:
        self.n_components = n_components
        self.ridge = ridge
        self.weights = weights
        self.max_width = max_width
        self.random_state = random_state

    def _prepare(self, X: Any) -> MultimodalData:
        positive_integer("max_width", self.max_width)
        if self.ridge != "auto":
            check_ridge(self.ridge)
        return super()._prepare(X)

    def _stoppable(self) -> AbstractContextManager[None]:
        return nullcontext()  # A closed form has no usable half-way state, so Ctrl-C just raises.

    def _reduced_width(self, name: str, n_rows: int) -> int | None:
        return reduced_width(self.schema_.width(name), n_rows, self.n_components, self.max_width)

    def _create_model(self) -> GCCAModel:
        encoders = {name: self._flat_encoder(name, nn.Identity) for name in self.weights_}
        return GCCAModel(encoders, self.n_components, weights=self.weights_)

    def _learn(self, training: MultimodalData, held_out: MultimodalData, batcher: Batcher) -> None:
        moments, scores = self._moments(training), {}
        for ridge in _RIDGES if self.ridge == "auto" else [float(self.ridge)]:
            self._project(moments, ridge)
            scores[ridge] = float(self._correlations(held_out).mean())
        good_enough = max(scores.values()) - _NEGLIGIBLE_CORRELATION
        self.ridge_ = min(ridge for ridge, score in scores.items() if score >= good_enough)
        self.history_ = pd.DataFrame({"ridge": list(scores), "correlation": list(scores.values())})
