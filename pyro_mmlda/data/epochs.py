"""Passes over the data in minibatches."""

import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

from pyro_mmlda.data import processes
from pyro_mmlda.data.batch import CPU, Batch, Batcher
from pyro_mmlda.data.matrices import Array

_MAX_KEPT_ENTRIES = {"cpu": 16_000_000, "cuda": 250_000_000}
"""A kept entry takes up to 20 bytes."""


class Epochs:
    """Each iteration is one pass in random order, in batches whose sizes differ by at most one.

    Data that fits is dealt into batches once, and they stay on the device. Otherwise, or with
    `redeal`, each pass deals new batches and holds only the next two. Several processes, seeded
    alike, each take a batch of their own rows in every step.
    """

    def __init__(self, batcher: Batcher, batch_size: int, redeal: bool = False) -> None:
        self.batcher, self.batch_size = batcher, batch_size
        n_processes = processes.count()
        self._n_batches = math.ceil(len(batcher) / (batch_size * n_processes))
        if len(batcher) < n_processes * len(self):
            raise ValueError(
                f"{n_processes} processes cannot share {len(batcher)} rows "
                f"in batches of {batch_size}."
            )
        parts = self._deal()
        limit = _MAX_KEPT_ENTRIES.get(batcher.device.type, 0) * n_processes
        keep = len(parts) == 1 or (batcher.n_entries() <= limit and not redeal)
        self.kept = [batcher.take(rows) for rows in parts] if keep else None

    def __len__(self) -> int:
        return self._n_batches

    def __iter__(self) -> Iterator[Batch]:
        """The order is drawn at once, so later random numbers cannot change it."""
        if self.kept is not None:
            return map(self.kept.__getitem__, torch.randperm(len(self)).tolist())
        if self.batcher.device == CPU:
            return map(self.batcher.take, self._deal())
        return self._prefetched(self._deal())

    def _prefetched(self, parts: list[Array]) -> Iterator[Batch]:
        """The host cuts and sends the next batch while the device works on this one."""
        fetch = (
            _on_own_stream(self.batcher)
            if self.batcher.device.type == "cuda"
            else self.batcher.take
        )
        with ThreadPoolExecutor(1) as host:
            upcoming = host.submit(fetch, parts[0])
            for rows in parts[1:]:
                ready, upcoming = upcoming, host.submit(fetch, rows)
                yield ready.result()
            yield upcoming.result()

    def _deal(self) -> list[Array]:
        # All rows are shuffled, so that every process's generator stays in the same state.
        order = torch.randperm(len(self.batcher)).numpy()
        own = order[processes.own_rows(len(order))[order]]
        return [np.sort(rows) for rows in np.array_split(own, len(self))]


def _on_own_stream(batcher: Batcher) -> Callable[[Array], Batch]:
    """Its `take`, whose copies would otherwise queue up behind the steps."""
    trainer, copier = torch.cuda.current_stream(batcher.device), torch.cuda.Stream(batcher.device)

    def take(rows: Array) -> Batch:
        with torch.cuda.stream(copier):
            batch = batcher.take(rows)
            tensors = batch.tensors()
        copier.synchronize()
        for tensor in tensors:
            tensor.record_stream(trainer)  # Or its memory could be reused while a step reads it.
        return batch

    return take
