"""What early stopping watches."""

import pyro
import torch
from torch import Tensor, nn

from pyro_mmlda.cca.correlation import mean_correlations
from pyro_mmlda.cca.model import GCCAModel
from pyro_mmlda.cca.projection import Moments
from pyro_mmlda.data.batch import Batch


class Validated(nn.Module):
    """Trains as `model` does, but in evaluation scores a batch by its out-of-sample correlation.

    S would not do for that. It fits a projection to the very rows that it scores, and so rises
    when encoders overfit and their outputs on new rows turn to noise of full rank. Here the
    projection comes from `reference`, a batch of training rows.
    """

    def __init__(self, model: GCCAModel, reference: Batch, n_components: int) -> None:
        super().__init__()
        self.model, self.reference, self.n_components = model, reference, n_components

    def forward(self, batch: Batch) -> None:
        if self.training:
            self.model(batch)
        else:
            pyro.factor("held_out_correlation", batch.n_total * self._correlation(batch).float())

    def _correlation(self, batch: Batch) -> Tensor:
        model = self.model
        outputs, observed = model.encode_all(self.reference)
        if not all(output.isfinite().all() for output in outputs):
            return outputs[0].new_tensor(torch.nan)  # The loop reports the divergence.
        moments = Moments(lambda: [outputs], observed, list(model.weights.values()))
        projections, _ = moments.solve(self.n_components, model.ridge)
        outputs, observed = model.encode_all(batch)
        variates = [project(output) for project, output in zip(projections, outputs, strict=True)]
        return mean_correlations(variates, observed).sum()
