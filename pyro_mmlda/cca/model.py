"""DGCCA and DCCA as Pyro programs: encoders, one factor, and nothing to sample."""

from collections.abc import Mapping
from typing import Any

import pyro
import torch
from torch import Tensor, nn

from pyro_mmlda.cca.objectives import dcca_objective, gcca_objective
from pyro_mmlda.data import processes
from pyro_mmlda.data.batch import Batch
from pyro_mmlda.models.named import Named


class GCCAModel(nn.Module):
    """`factor(n_total * S(f_1(x_1), ..., f_M(x_M)))`, so that the loss of a row is `-S`."""

    def __init__(
        self,
        encoders: Mapping[str, nn.Module],
        n_components: int,
        ridge: float = 1e-3,
        weights: Mapping[str, float] | None = None,
    ) -> None:
        super().__init__()
        self.encoders: Named[Any] = Named(encoders)
        self.n_components, self.ridge = n_components, ridge
        self.weights = dict.fromkeys(encoders, 1.0) | dict(weights or {})

    def forward(self, batch: Batch) -> None:
        views, observed = self.encode_all(batch)
        if processes.count() > 1 and len(batch) < batch.n_total:
            # Pooling the few outputs sums the covariances over processes, masks and all.
            *views, seen = map(processes.pool_rows, [*views, observed.float()])
            observed = seen.bool()
        # Outside any plate, which would multiply it by the number of rows again.
        pyro.factor("correlation", batch.n_total * self.objective(views, observed))

    def objective(self, views: list[Tensor], observed: Tensor) -> Tensor:
        return gcca_objective(
            views,
            self.n_components,
            ridge=self.ridge,
            weights=list(self.weights.values()),
            observed=None if observed.all() else observed,
        )

    def encode_all(self, batch: Batch) -> tuple[list[Tensor], Tensor]:
        """Every view's outputs, and the (rows, views) mask of those that are observed."""
        observed = torch.stack([batch.observed[name] for name in self.weights], 1)
        return [self.encode(name, batch) for name in self.weights], observed

    def encode(self, name: str, batch: Batch) -> Tensor:
        """One view's (rows, outputs), with zeros where it is missing."""
        encoder, x, observed = self.encoders[name], batch.dense(name), batch.observed[name]
        if observed.all():
            return encoder(x)
        # An encoder never sees missing rows, which would spoil a batch normalisation's moments.
        outputs = encoder(x[observed])
        return outputs.new_zeros(len(x), outputs.shape[1]).index_put((observed,), outputs)


class DCCAModel(GCCAModel):
    """The same program for two views, with the trace norm of eq. 11 as its S."""

    def objective(self, views: list[Tensor], observed: Tensor) -> Tensor:
        both = observed.all(1)
        return dcca_objective([view[both] for view in views], self.n_components, ridge=self.ridge)


def empty_guide(batch: Batch) -> None:
    """The model has no latent variable, so its ELBO is its factor."""
