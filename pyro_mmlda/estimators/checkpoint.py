"""The file from which a killed fit resumes."""

import io
import os
import pickle
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from pyro_mmlda.data import processes
from pyro_mmlda.io.atomic import write_atomically

SECONDS_BETWEEN_SAVES = 30.0


class CheckpointFile:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path, self._due = Path(path), 0.0

    def load(self, signature: str) -> dict[str, Any] | None:
        if not self.path.exists():
            return None
        try:
            saved = torch.load(self.path, map_location="cpu", weights_only=True)
        except (pickle.UnpicklingError, RuntimeError, EOFError):
            saved = None
        if not isinstance(saved, dict) or saved.get("signature") != signature:
            raise ValueError(
                f"{self.path} is not a checkpoint of this fit: its data, options, seed or machine "
                "differ. Delete it to start afresh, or give another path."
            )
        return saved

    def offer(self, signature: str, state: Callable[[], dict[str, Any]], last: bool) -> None:
        if processes.rank() == 0 and (last or time.monotonic() >= self._due):
            content = io.BytesIO()
            torch.save(state() | {"signature": signature}, content)
            write_atomically(self.path, content.getvalue())
            self._due = time.monotonic() + SECONDS_BETWEEN_SAVES
