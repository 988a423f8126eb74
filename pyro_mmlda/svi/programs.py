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
    """Train a Pyro model and a guide of your own, in place.

    As with stock Pyro, this uses the global generator and parameter store. Under `torchrun`, seed
    every process alike.

    Args:
        model: A Pyro model that is called with a dense batch. Name its plate over rows "rows".
        guide: Its guide, whose sites must be reparameterisable.
        X: The data, as for `as_batch`.
        training: The options of SVI.
        validation: Further rows, whose loss decides when to stop and which epoch to keep.
        device: Where to put the batches. Put the parameters there yourself.

    Returns:
        A DataFrame with the loss in each epoch.

    >>> import pyro
    >>> from pyro.distributions import Normal
    >>> from pyro.infer.autoguide import AutoNormal
    >>> def model(batch):
    ...     mean = pyro.sample("mean", Normal(0.0, 1.0))
    ...     with pyro.plate("rows", batch.n_total, subsample=batch.rows):
    ...         pyro.sample("x", Normal(mean, 1.0), obs=batch.dense("x")[:, 0])
    >>> brief = Training(max_epochs=3, early_stopping=False)
    >>> len(fit_svi(model, AutoNormal(model), {"x": [[0.5], [1.5]]}, brief))
    3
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
    """Put all of `X` in one dense, unweighted batch, with which to call a Pyro model.

    Args:
        X: A dict of matrices with a row for each sample. An entry that is one-dimensional, or a
            frame with text, becomes one of the batch's `covariates`.
        device: Where to put the tensors.

    Returns:
        The batch. `dense(name)` gives a modality's values, and `observed[name]` its rows' mask.

    >>> as_batch({"touch": [[1, 0], [2, 5]]}).dense("touch").tolist()
    [[1.0, 0.0], [2.0, 5.0]]
    """
    return _batcher(X, device).whole()


def _batcher(X: Any, device: str | torch.device) -> Batcher:
    data = as_multimodal(X)
    kinds: Mapping[str, Kind] = dict.fromkeys(data.matrices, "real")
    schema = Schema.of(data, kinds, Covariates(extra=list(data.tables)))
    return Batcher(schema.check(data), schema, device=torch.device(device))
