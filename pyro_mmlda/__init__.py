"""Learning from multimodal data with Pyro.

`DeepMMLDA`, `RSBMMLDA` and `GibbsMMLDA` find categories, and `GCCA`, `DCCA` and `DGCCA` find a
space that several views share. `pyro_mmlda.datasets` has data to try them on.
"""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING

from pyro_mmlda.version import __version__ as __version__

if TYPE_CHECKING:
    from pyro_mmlda.public import *  # noqa: F403
else:
    # PyTorch takes seconds to import, which `pyro-mmlda --help` must not wait for.

    def __getattr__(name: str) -> object:
        if name == "__all__" or (name.isidentifier() and not name.startswith("_")):
            public = import_module("pyro_mmlda.public")
            if name in ("__all__", *public.__all__):
                return globals().setdefault(name, getattr(public, name))
            if find_spec(f"pyro_mmlda.{name}"):
                return import_module(f"pyro_mmlda.{name}")
        raise AttributeError(f"module 'pyro_mmlda' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*__getattr__("__all__"), *globals()})
