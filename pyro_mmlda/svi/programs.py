"""Training a whole model and guide of one's own."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import pandas as pd
import torch

from pyro_mmlda.data import processes
from pyro_mmlda.data.batch import Batch, Batcher
from pyro_mmlda.data.covariates import Covariates
from pyro_mmlda.data.epochs import Epochs
from pyro_mmlda.data.multimodal import as_multimodal
from pyro_mmlda.data.schema import Kind, Schema
from pyro_mmlda.models.traces import Program
from pyro_mmlda.runtime import interrupts
from pyro_mmlda.runtime.isolation import in_turn
from pyro_mmlda.svi.loop import SVILoop
from pyro_mmlda.svi.training import Training


@in_turn()
def fit_svi(
    model: Program,
    guide: Program,
    X: Any,
    training: Training = Training(),
    *,
    validation: Any = None,
    device: str | torch.device = "cpu",
) -> pd.DataFrame:
    """Train, in place, a model and a guide that take a dense `Batch`. Returns the history.

    As with stock Pyro, this uses the global generator and parameter store, and leaves it to the
    caller to put the parameters on `device` and, under `torchrun`, to seed every process alike.
    """
    training.check_without_concepts()
    batch_size = training.batch_size or 512
    processes.join(torch.device(device))
    loop = SVILoop(model, guide, training, keeps_store=True)
    rows, held_out = _batcher(X, device), None
    if validation is not None:
        held_out = Epochs(replace(rows, data=rows.schema.check(validation)), batch_size)
    epochs = Epochs(rows, batch_size)
    with interrupts.as_request():
        loop.converge(epochs, held_out)
    return pd.DataFrame(loop.history)


def as_batch(X: Any, device: str | torch.device = "cpu") -> Batch:
    """All of `X` as one dense, unweighted batch."""
    return _batcher(X, device).whole()


def _batcher(X: Any, device: str | torch.device) -> Batcher:
    data = as_multimodal(X)
    kinds: Mapping[str, Kind] = dict.fromkeys(data.matrices, "real")
    schema = Schema.of(data, kinds, Covariates(extra=list(data.tables)))
    return Batcher(schema.check(data), schema, device=torch.device(device))
