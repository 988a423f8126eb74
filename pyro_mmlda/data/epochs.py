"""Passes over the data in minibatches."""

from collections.abc import Iterator

import numpy as np
import torch

from pyro_mmlda.data.batch import Batch, Batcher, even_parts
from pyro_mmlda.data.matrices import Array

_MAX_KEPT_ENTRIES = {"cpu": 16_000_000, "cuda": 250_000_000}
"""A kept entry takes up to 20 bytes."""


class Epochs:
    """Each iteration is one pass in random order, in batches whose sizes differ by at most one.

    Data that fits is dealt into batches once, and they stay on the device. Otherwise, or with
    `redeal`, each pass deals new batches and holds only one at a time.
    """

    def __init__(self, batcher: Batcher, batch_size: int, redeal: bool = False) -> None:
        self.batcher, self.batch_size = batcher, batch_size
        parts = self._deal()
        self._n_batches = len(parts)
        fits = batcher.n_entries() <= _MAX_KEPT_ENTRIES.get(batcher.device.type, 0)
        keep = len(parts) == 1 or (fits and not redeal)
        self._kept = [batcher.take(rows) for rows in parts] if keep else None

    def __len__(self) -> int:
        return self._n_batches

    def __iter__(self) -> Iterator[Batch]:
        if self._kept is None:
            return map(self.batcher.take, self._deal())
        return (self._kept[position] for position in torch.randperm(len(self)).tolist())

    def _deal(self) -> list[Array]:
        order = torch.randperm(len(self.batcher)).numpy()
        return [np.sort(rows) for rows in even_parts(order, self.batch_size)]
