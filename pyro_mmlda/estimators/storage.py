"""The model file: tensors in safetensors, and everything else as JSON in its header."""

import dataclasses
import json
import os
from collections.abc import KeysView, Mapping
from typing import Any

import numpy as np
import pandas as pd
import safetensors.torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from pyro_mmlda.data.schema import Schema
from pyro_mmlda.data.structure import Concept, Structure
from pyro_mmlda.data.weights import TokensPerRow, Weights
from pyro_mmlda.inference.growth import Growth
from pyro_mmlda.inference.sampling import Sampling
from pyro_mmlda.inference.training import Training
from pyro_mmlda.io.atomic import write_atomically
from pyro_mmlda.models.priors import Concentrations, Priors

FORMAT_VERSION = 1
_HEADER_KEY = "pyro_mmlda"

_RECORDS = {
    record.__name__: record
    for record in (
        Concentrations,
        Concept,
        Growth,
        Priors,
        Sampling,
        Schema,
        Structure,
        TokensPerRow,
        Training,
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
    header = json.dumps({"version": FORMAT_VERSION, "description": _encode(description)})
    # Copies, since safetensors refuses tensors that share memory.
    copies = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()}
    write_atomically(path, safetensors.torch.save(copies, {_HEADER_KEY: header}))


def read(path: str | os.PathLike[str]) -> tuple[dict[str, Any], dict[str, Tensor]]:
    try:
        with safe_open(path, "pt") as file:
            header = json.loads((file.metadata() or {})[_HEADER_KEY])
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        if header["version"] > FORMAT_VERSION:
            raise ValueError(
                f"{path} has format version {header['version']}, and this release reads up to "
                f"{FORMAT_VERSION}. Upgrade pyro_mmlda."
            )
        return _decode(header["description"]), tensors
    except (SafetensorError, KeyError, TypeError, json.JSONDecodeError) as error:
        raise ValueError(f"{path} is not a whole pyro_mmlda model file ({error!r}).") from None


def _encode(value: Any) -> Any:
    """Every JSON object is `{"type": ..., "value": ...}`, so no user's key passes for a tag."""
    if isinstance(value, np.generic):
        return value.item()
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, list | tuple | set | KeysView | pd.Index):
        return [_encode(item) for item in value]
    if isinstance(value, np.ndarray):
        return {"type": "array", "value": value.tolist()}
    if isinstance(value, pd.DataFrame):
        return {"type": "frame", "value": value.to_dict("list")}
    if isinstance(value, Mapping):
        return {"type": "dict", "value": {key: _encode(item) for key, item in value.items()}}
    if isinstance(value, Training):
        value = dataclasses.replace(value, callbacks=())
    name = type(value).__name__
    if _RECORDS.get(name) is type(value):
        return {"type": name, "value": {key: _encode(item) for key, item in vars(value).items()}}
    return {"type": "code", "value": name}


def _decode(value: Any) -> Any:
    if isinstance(value, list):
        return [_decode(item) for item in value]
    if not isinstance(value, dict):
        return value
    plain = {"array": np.array, "frame": pd.DataFrame, "code": UsersCode}
    if value["type"] in plain:
        return plain[value["type"]](value["value"])
    fields = {key: _decode(item) for key, item in value["value"].items()}
    return fields if value["type"] == "dict" else _RECORDS[value["type"]](**fields)
