"""The model file: the modules' tensors, and the options and facts as JSON."""

import dataclasses
import os
from collections.abc import KeysView, Mapping
from inspect import signature
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyro_mmlda.data.covariates import Covariates, Encoding
from pyro_mmlda.data.label_counts import LabelCounts
from pyro_mmlda.data.outliers import Usual, UsualCounts, UsualCovariate, UsualReals
from pyro_mmlda.data.schema import Schema
from pyro_mmlda.data.structure import Concept, Structure
from pyro_mmlda.data.totals import RowTotals
from pyro_mmlda.data.weights import TokensPerRow, Weights
from pyro_mmlda.estimators.migration import from_format_1
from pyro_mmlda.growth.controller import Growth
from pyro_mmlda.io import archive
from pyro_mmlda.mcmc.sampling import Sampling
from pyro_mmlda.models.priors import Concentrations, Priors
from pyro_mmlda.novelty.centres import Centres, Trend
from pyro_mmlda.novelty.familiar import Familiar, FamiliarNode
from pyro_mmlda.novelty.features import CountFeatures, RealFeatures
from pyro_mmlda.novelty.references import References
from pyro_mmlda.online.drift import Drift
from pyro_mmlda.online.memory import Memory
from pyro_mmlda.online.moments import Moments
from pyro_mmlda.online.tally import Tally
from pyro_mmlda.start.choices import Choice
from pyro_mmlda.svi.training import Training

_SMALL_ARRAY = 100
_RECORDS = {
    record.__name__: record
    for record in (
        Centres,
        Choice,
        Concentrations,
        Concept,
        CountFeatures,
        Covariates,
        Drift,
        Encoding,
        Familiar,
        FamiliarNode,
        Growth,
        LabelCounts,
        Memory,
        Moments,
        Priors,
        RealFeatures,
        References,
        RowTotals,
        Sampling,
        Schema,
        Structure,
        Tally,
        TokensPerRow,
        Training,
        Trend,
        Usual,
        UsualCounts,
        UsualCovariate,
        UsualReals,
        Weights,
    )
}
"""The only classes that loading creates."""


@dataclasses.dataclass(frozen=True)
class UsersCode:
    """Stands for an object that a file cannot hold, such as a user's encoder."""

    name: str


def write(
    path: str | os.PathLike[str], description: Mapping[str, Any], tensors: Mapping[str, Tensor]
) -> None:
    _check_finite(tensors)  # Or a file that cannot be loaded would replace one that can.
    arrays: dict[str, Tensor] = {}
    archive.write(path, _encode(description, arrays), {**tensors, **arrays})


def read(path: str | os.PathLike[str]) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The description and the tensors, in the present format."""
    version, document, tensors = archive.read(path, "model")
    with archive.refusing_damage(path, "model"):
        _check_finite(tensors)
        description = _decode(document, tensors)
        if version == 1:
            from_format_1(description, tensors)
    return description, tensors


def _check_finite(tensors: Mapping[str, Tensor]) -> None:
    for name, tensor in tensors.items():
        if not tensor.isfinite().all():
            raise ValueError(f"the parameter {name!r} holds NaN or infinity")


def _encode(value: Any, arrays: dict[str, Tensor]) -> Any:
    """Every JSON object is `{"type": ..., "value": ...}`, so no user's key passes for a tag.

    Large arrays of numbers go into `arrays`, to be stored as tensors.
    """
    if isinstance(value, np.generic):
        return value.item()
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, list | tuple | set | KeysView | pd.Index):
        return [_encode(item, arrays) for item in value]
    if (
        isinstance(value, np.ndarray)
        and value.dtype.kind == "f"
        and (value.ndim > 1 or value.size > _SMALL_ARRAY)
    ):
        arrays[name := f"facts.{len(arrays)}"] = torch.tensor(value)
        return {"type": "tensor", "value": name}
    if isinstance(value, np.ndarray):
        return {"type": "array", "value": value.tolist()}
    if isinstance(value, pd.DataFrame):
        return {"type": "frame", "value": value.to_dict("list")}
    if isinstance(value, Mapping):
        return {
            "type": "dict",
            "value": {key: _encode(item, arrays) for key, item in value.items()},
        }
    if isinstance(value, Training):
        value = dataclasses.replace(value, callbacks=())
    name = type(value).__name__
    if _RECORDS.get(name) is type(value):
        fields = {
            key: _encode(getattr(value, key), arrays) for key in signature(type(value)).parameters
        }
        return {"type": name, "value": fields}
    return {"type": "code", "value": name}


def _decode(value: Any, tensors: dict[str, Tensor]) -> Any:
    """It takes the arrays that it needs out of `tensors`."""
    if isinstance(value, list):
        return [_decode(item, tensors) for item in value]
    if not isinstance(value, dict):
        return value
    if value["type"] == "tensor":
        return tensors.pop(value["value"]).numpy()
    plain = {"array": np.array, "frame": pd.DataFrame, "code": UsersCode}
    if value["type"] in plain:
        return plain[value["type"]](value["value"])
    fields = {key: _decode(item, tensors) for key, item in value["value"].items()}
    return fields if value["type"] == "dict" else _RECORDS[value["type"]](**fields)
