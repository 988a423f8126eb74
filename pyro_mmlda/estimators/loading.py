"""Opening a saved model."""

import os
import re
from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

import torch

from pyro_mmlda.estimators import storage
from pyro_mmlda.estimators.base import Estimator
from pyro_mmlda.estimators.dgcca import DCCA, DGCCA
from pyro_mmlda.estimators.gcca import GCCA
from pyro_mmlda.estimators.mmlda import RSBMMLDA, DeepMMLDA, GibbsMMLDA
from pyro_mmlda.estimators.placement import device_for_saved
from pyro_mmlda.io.archive import refusing_damage
from pyro_mmlda.runtime.isolation import resolve_device

_ESTIMATORS: dict[str, type[Estimator]] = {
    cls.__name__: cls
    for cls in (
        GCCA,
        DCCA,
        DGCCA,
        DeepMMLDA,
        GibbsMMLDA,
        RSBMMLDA,
    )
}


def load(
    path: str | os.PathLike[str],
    into: Estimator | None = None,
    *,
    device: str | torch.device | None = None,
) -> Any:
    """Open a model that `save` wrote. No code in the file is run.

    Args:
        path: The file.
        into: For a variant, an estimator of the saved class with the same likelihoods and encoders,
            since the file holds no code. It is filled in and returned.
        device: Where to put the model. The default is the device of `into`, or else "auto".

    Returns:
        The fitted estimator.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     DeepMMLDA(2).fit([[9, 0], [0, 9]]).save(f"{folder}/lda.safetensors")
    ...     load(f"{folder}/lda.safetensors", device="cpu").n_topics_
    2
    """
    description, tensors = storage.read(path)
    with refusing_damage(path, "model"):
        name, parameters = str(description["class"]), dict(description["parameters"])
    if isinstance(parameters.get("random_state"), storage.UsersCode):
        parameters["random_state"] = None
    if "device" in parameters:
        parameters["device"] = device or getattr(into, "device", "auto")
        if parameters["device"] != "auto":
            resolve_device(parameters["device"])
    elif str(device) not in ("None", "auto", "cpu"):
        raise ValueError(f"{path} holds a {name}, which runs on the CPU alone. Leave device out.")
    code = [key for key, value in parameters.items() if _holds_code(value)]
    if into is None and (code or name not in _ESTIMATORS):
        raise ValueError(
            f"{path} holds a {name} with your own {' and '.join(code) or 'class'}. A file stores "
            "no code, so build that estimator again and call load(path, into=estimator)."
        )
    if into is not None and type(into).__name__ != name:
        raise ValueError(f"{path} holds a {name}, but `into` is a {type(into).__name__}.")
    parameters |= {key: _with_code(parameters[key], getattr(into, key)) for key in code}
    with refusing_damage(path, "model"):
        loaded = (_ESTIMATORS[name] if into is None else type(into))(**parameters)
        loaded = loaded._blank(lambda given: device_for_saved(given, tensors.values()))
        for fact in loaded._facts:
            setattr(loaded, fact, description["facts"][fact])
    # With `into`, an error here is more likely in the user's own code than in the file.
    with loaded._isolated(), refusing_damage(path, "model") if into is None else nullcontext():
        loaded._assemble()
    if pattern := description.get("unsaved"):
        fresh = loaded.modules_.state_dict()
        tensors = {n: x for n, x in fresh.items() if re.fullmatch(pattern, n)} | tensors
    try:
        loaded.modules_.load_state_dict(tensors)
    except RuntimeError as error:
        raise ValueError(f"The parameters in {path} do not fit the estimator: {error}") from None
    loaded.modules_.to(loaded.device_).eval()
    if into is None:
        return loaded
    into.__dict__ = loaded.__dict__
    return into


def _with_code(saved: Any, given: Any) -> Any:
    """The user's option, with the names that the file has, since a migration may change them."""
    if isinstance(saved, Mapping) and isinstance(given, Mapping):
        return {
            key: saved[key] if isinstance(saved.get(key), str) else x for key, x in given.items()
        }
    return given


def _holds_code(value: Any) -> bool:
    parts = value.values() if isinstance(value, Mapping) else [value]
    return any(isinstance(part, storage.UsersCode) for part in parts)
