"""From one modality's values to a vote for each category."""

import torch
from torch import Tensor, nn

from pyro_mmlda.data.batch import Batch, Values
from pyro_mmlda.data.sparse_rows import SparseRows
from pyro_mmlda.kernels.normals import Normals
from pyro_mmlda.kernels.sparse import matmul, row_sums
from pyro_mmlda.models.categories import Categories

_DECISIVE_VOTE = 12.0


class Encoder(nn.Module):
    """It is called with a batch, and gives (rows, categories) votes from one of its modalities."""

    typical_vote = 10.0
    """Most votes are about as large as log-likelihood ratios."""

    def __init__(self, modality: str) -> None:
        super().__init__()
        self.modality = modality


class CountEncoder(Encoder):
    """A linear map of the square roots of a row's frequencies."""

    def __init__(self, modality: str, start: Categories) -> None:
        super().__init__(modality)
        log_frequencies = start.frequencies().log()
        self.weight = nn.Parameter((log_frequencies - log_frequencies.mean(0)).T.contiguous())
        self.bias = nn.Parameter(torch.zeros(len(start.means)))

    def features(self, x: Values) -> Values:
        roots, scales = _roots(x)
        if isinstance(roots, Tensor):
            return roots * scales
        return roots.with_values(roots.values * scales[roots.entry_rows(), 0])

    def forward(self, batch: Batch) -> Tensor:
        x = batch.values[self.modality]
        roots, scales = x.keep("roots", _roots) if isinstance(x, SparseRows) else _roots(x)
        return torch.addcmul(self.bias, matmul(roots, self.weight), scales)


def _roots(x: Values) -> tuple[Values, Tensor]:
    """The square roots of the counts, and what turns them into those of frequencies."""
    roots: Values
    x = x.quickest() if isinstance(x, SparseRows) else x
    if isinstance(x, Tensor):
        roots, totals = x.sqrt(), x.sum(1)
    else:
        roots, totals = x.with_values(x.values.sqrt()), row_sums(x, x.values)
    return roots, totals.clamp_min(1e-30).rsqrt()[:, None]


class RealEncoder(Encoder):
    """A linear map of standardised values, which starts as a nearest-mean classifier."""

    centre: Tensor
    unit: Tensor

    def __init__(self, modality: str, start: Categories) -> None:
        super().__init__(modality)
        self.register_buffer("centre", start.overall_mean())
        self.register_buffer("unit", start.overall_scale())
        means = (start.means - self.centre) / self.unit
        self.weight = nn.Parameter(means.T.contiguous())
        self.bias = nn.Parameter(-0.5 * means.square().sum(1) / means.shape[1] ** 0.5)

    def features(self, x: Tensor) -> Tensor:
        return ((x - self.centre) / self.unit).nan_to_num() / x.shape[1] ** 0.5

    def forward(self, batch: Batch) -> Tensor:
        return self.features(batch.dense(self.modality)) @ self.weight + self.bias


class NormalEncoder(Encoder):
    """Each category's log-density, whose curved borders suit a few real features."""

    centre: Tensor
    unit: Tensor
    means: Tensor
    factors: Tensor

    def __init__(self, modality: str, start: Categories) -> None:
        super().__init__(modality)
        assert start.normals is not None
        self.register_buffer("centre", start.overall_mean())
        self.register_buffer("unit", start.overall_scale())
        self.register_buffer("means", start.normals.means.clone())
        self.register_buffer("factors", start.normals.factors.contiguous().clone())
        self.moves = nn.Parameter(torch.zeros_like(self.means))
        self.stretches = nn.Parameter(torch.zeros_like(self.factors))
        self.trust = nn.Parameter(torch.ones(len(start.means)))
        self.bias = nn.Parameter(torch.zeros(len(start.means)))

    @torch.no_grad()
    def restart_at(self, normals: Normals) -> None:
        self.means.copy_(normals.means)
        self.factors.copy_(normals.factors)

    def forward(self, batch: Batch) -> Tensor:
        x, holes = batch.dense(self.modality), self.modality in batch.holes
        normals = Normals(self.means, self.factors).moved(self.moves, self.stretches)
        found = normals.log_densities((x - self.centre) / self.unit, holes)
        # Far categories all get the same vote, or their distances would swamp the logits.
        gaps = found - found.amax(1, keepdim=True)
        votes = _DECISIVE_VOTE * (self.trust * gaps / _DECISIVE_VOTE).tanh()
        return votes - votes.mean(1, keepdim=True) + self.bias


class UserEncoder(Encoder):
    """A user's module, given dense rows in their own shape, and a linear map of its output."""

    step_scale = 0.2  # Deep networks want a lower rate than this library's shallow ones.

    def __init__(
        self, modality: str, module: nn.Module, shape: list[int], n_categories: int
    ) -> None:
        super().__init__(modality)
        self.module, self.shape = module.cpu(), shape
        with torch.no_grad():
            n_outputs = module.eval()(torch.ones(2, *shape)).flatten(1).shape[1]
        self.votes = nn.Linear(n_outputs, n_categories)

    def forward(self, batch: Batch) -> Tensor:
        rows = batch.dense(self.modality).nan_to_num().unflatten(1, self.shape)
        return self.votes(self.module(rows).flatten(1))
