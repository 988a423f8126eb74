"""Training rows that are too many to copy, or to reduce all at once."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import torch

from pyro_mmlda.cca.reduction import Reduction, reduce_views
from pyro_mmlda.data.batch import Batch, Batcher
from pyro_mmlda.data.matrices import Array


@dataclass(frozen=True, kw_only=True)
class StreamedViews(Batcher):
    """The rows of `data` at `positions`, whose wide views are reduced a batch at a time."""

    positions: Array
    reductions: Mapping[str, Reduction]

    def __len__(self) -> int:
        return len(self.positions)

    def take(self, rows: Array | slice) -> Batch:
        reduced = reduce_views(self.data[self.positions[rows]], self.reductions)
        part = Batcher(reduced, self.schema, dtype=self.dtype).whole()
        numbers = torch.from_numpy(np.r_[rows])
        return replace(part, rows=numbers, n_total=len(self)).to(self.device)
