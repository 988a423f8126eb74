"""The file behind models and checkpoints: named tensors and a JSON document, with a checksum.

It is a safetensors file. The document is stored as a tensor of bytes, since a header holds only
100 MB, which the labels of a large vocabulary can pass.
"""

import hashlib
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from pyro_mmlda.io.atomic import write_atomically

FORMAT_VERSION = 2
_HEADER_KEY = "pyro_mmlda"
_DOCUMENT = "pyro_mmlda.json"


class Archive(NamedTuple):
    version: int
    document: Any
    tensors: dict[str, Tensor]


def write(path: str | os.PathLike[str], document: Any, tensors: Mapping[str, Tensor]) -> None:
    # Copies, since safetensors refuses tensors that share memory.
    stored = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()}
    text = bytearray(json.dumps(document), "ascii")
    stored[_DOCUMENT] = torch.frombuffer(text, dtype=torch.uint8)
    header = json.dumps({"version": FORMAT_VERSION, "sha256": _checksum(stored)})
    write_atomically(path, safetensors.torch.save(stored, {_HEADER_KEY: header}))


def read(path: str | os.PathLike[str], role: str) -> Archive:
    """`role` is what messages call the file."""
    if Path(path).is_dir():
        raise ValueError(f"{path} is a folder, not a {role} file. Name the file itself.")
    Path(path).open("rb").close()  # safetensors would call a forbidden file a missing one.
    with refusing_damage(path, role):
        with safe_open(path, "pt") as file:
            header = json.loads((file.metadata() or {})[_HEADER_KEY])
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        if header["version"] == 1:
            return Archive(1, header["description"], tensors)
        if header["version"] <= FORMAT_VERSION:
            if header["sha256"] != _checksum(tensors):
                raise ValueError("its contents do not match its checksum")
            document = json.loads(tensors.pop(_DOCUMENT).numpy().tobytes())
            return Archive(header["version"], document, tensors)
    raise ValueError(
        f"{path} has format version {header['version']}, and this release reads up to "
        f"{FORMAT_VERSION}. Upgrade pyro_mmlda."
    )


@contextmanager
def refusing_damage(path: str | os.PathLike[str], role: str) -> Iterator[None]:
    """Name the file in whatever error its contents cause."""
    try:
        yield
    except (SafetensorError, ValueError, LookupError, TypeError, AttributeError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise ValueError(
            f"{path} is not a whole pyro_mmlda {role} file: {cause}. It is damaged, edited or of "
            "another kind."
        ) from error


def _checksum(tensors: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
