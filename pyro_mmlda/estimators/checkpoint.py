"""The file from which a killed fit resumes."""

import os
import time
from collections.abc import Callable
from pathlib import Path

from pyro_mmlda.data import processes
from pyro_mmlda.io import archive
from pyro_mmlda.svi.loop import State

SECONDS_BETWEEN_SAVES = 30.0


class CheckpointFile:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path, self._due = Path(path), 0.0

    def load(self, signature: str) -> State | None:
        if not self.path.exists():
            return None
        cure = "Remove it to start afresh, or give another path."
        try:
            _, document, tensors = archive.read(self.path, "checkpoint")
        except ValueError as error:
            raise ValueError(f"{error} It is not a checkpoint of this fit. {cure}") from error
        if document.get("signature") != signature:
            raise ValueError(
                f"{self.path} is not a checkpoint of this fit: its data, options, seed or machine "
                f"differ. {cure}"
            )
        return State(document["position"], [tensors[str(n)] for n in range(len(tensors))])

    def offer(self, signature: str, state: Callable[[], State], last: bool) -> None:
        if processes.rank() == 0 and (last or time.monotonic() >= self._due):
            position, tensors = state()
            named = {str(number): tensor for number, tensor in enumerate(tensors)}
            archive.write(self.path, {"signature": signature, "position": position}, named)
            self._due = time.monotonic() + SECONDS_BETWEEN_SAVES
