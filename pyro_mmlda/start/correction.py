"""Taking covariates of content out of a modality, so that its clusters need not follow them."""

from dataclasses import replace

import torch
from torch import Generator, Tensor

from pyro_mmlda.data.batch import Batch
from pyro_mmlda.data.schema import Schema
from pyro_mmlda.kernels.sparse import row_frequencies, transposed_matmul
from pyro_mmlda.kernels.subspaces import orthonormal
from pyro_mmlda.models.effects import ContentEffects
from pyro_mmlda.start.batch_effects import estimate_effects, least_squares
from pyro_mmlda.start.clustering import Clustering
from pyro_mmlda.start.embedding import MAX_RANK, principal_components
from pyro_mmlda.start.views import Counts, ShiftedCounts, View, view_of

_CLEARLY_BETTER = 1.01


@torch.no_grad()
def correct(
    modality: str, batch: Batch, schema: Schema, n_clusters: int, generator: Generator
) -> tuple[ContentEffects, Batch, View]:
    """The first effects, the batch with its real values rid of them, and the view to cluster.

    Covariates that merely follow the classes would take those out too. That shows as uncorrected
    clusters which, beside the covariates, explain more. The effects then begin at 0.
    """
    effects, plain = estimate_effects(modality, batch, schema), view_of(modality, batch, schema)
    design, corrected = effects.design(batch) * plain.observed[:, None], batch
    if effects.is_real:
        values = batch.values | {modality: batch.dense(modality) - effects(batch)}
        view = view_of(modality, corrected := replace(batch, values=values), schema)
    else:
        assert isinstance(plain, Counts)
        view = _shifted(plain, design, generator)
    uncorrected = Clustering([plain], generator)

    def explained(rows: Clustering) -> float:
        members = rows.divide(n_clusters).members
        return float(
            (orthonormal(torch.cat([design, members], 1)).T @ uncorrected.points).square().sum()
        )

    if explained(uncorrected) > _CLEARLY_BETTER * explained(Clustering([view], generator)):
        effects.weight.zero_()
        return effects, batch, plain
    return effects, corrected, view


def _shifted(view: Counts, design: Tensor, generator: Generator) -> ShiftedCounts:
    # An effect on the logarithms of counts is curved in their square roots.
    curved = torch.cat([design, design**2], 1)
    points = principal_components(view.features(False), view.observed, MAX_RANK, generator, curved)
    usual = transposed_matmul(row_frequencies(view.x), least_squares(design).T).T
    return ShiftedCounts(view, design, usual, points)
