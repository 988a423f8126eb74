"""AnnData and MuData objects, recognised without importing their libraries."""

import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray


def is_anndata(source: Any) -> bool:
    return _is_instance(source, "anndata", "AnnData") and not is_mudata(source)


def is_mudata(source: Any) -> bool:
    return _is_instance(source, "mudata", "MuData")


def values_of(name: str, adata: Any) -> Any:
    if (values := adata.X) is None:
        raise ValueError(f"The AnnData of modality {name!r} has no X. Set its X to the counts.")
    # A sparse matrix that is backed by a file is not yet one of SciPy's.
    return values.to_memory() if hasattr(values, "to_memory") else values


def rows_in_modality(name: str, mdata: Any) -> NDArray[np.intp] | None:
    """Where each cell of a MuData is in one modality, or -1. None if all are in the same place."""
    own, cells = mdata.mod[name].obs_names, mdata.obs_names
    if own.equals(cells):
        return None
    if not (own.is_unique and cells.is_unique):
        raise ValueError(
            f"The cells of modality {name!r} cannot be matched with the others, because some have "
            "the same name. Give each cell its own name in obs_names."
        )
    if own.empty or not own.isin(cells).all():
        raise ValueError(
            f"Modality {name!r} has no cells, or cells that its MuData does not list. Remove the "
            "modality if it is empty, and call the MuData's update()."
        )
    return own.get_indexer(cells)


def _is_instance(source: Any, module: str, name: str) -> bool:
    """If nobody has imported the library, there can be no instance."""
    return isinstance(source, getattr(sys.modules.get(module), name, ()))
