"""HDF5, the container of MATLAB 7.3, AnnData and MuData files."""

from pathlib import Path
from typing import Any

from pyro_mmlda.io.readers.extras import needing
from pyro_mmlda.io.readers.limits import check_shape, check_values


def check_hdf5(path: Path, extra: str) -> None:
    """Refuse a file whose arrays pass the limit, or lie in other files and so escape it."""
    with needing(extra):
        import h5py

    n_bytes = 0
    with h5py.File(path, "r") as file:
        links: dict[str, Any] = {}
        file.visititems_links(links.__setitem__)
        for name, link in links.items():
            item: Any = None if isinstance(link, h5py.ExternalLink) else file[name]
            if isinstance(item, h5py.Dataset) and not (item.external or item.is_virtual):
                check_values(item.size or 0)
                n_bytes += (item.size or 0) * item.dtype.itemsize
            elif isinstance(item, h5py.Group):
                check_shape(item.attrs.get("shape", ()), n_stored=0)  # AnnData's sparse matrices.
            elif not isinstance(item, h5py.Datatype):
                raise ValueError(f"Its entry {name!r} lies in another file. Save it as one file.")
    check_values(n_bytes // 8)
