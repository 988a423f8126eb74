"""The assignments table, and writing results without losing earlier ones."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pandas as pd

from pyro_mmlda.analysis.fit import Fit
from pyro_mmlda.data.multimodal import MultimodalData

CSV_ENCODING = "utf-8-sig"
"""With a byte-order mark, without which Excel garbles Japanese."""


def assignments_csv(fit: Fit, data: MultimodalData) -> str:
    """Each row's name or number, its topic, and its category of every concept."""
    rows = range(len(data)) if data.index is None else data.index
    columns: list[tuple[str, Any]] = [("row", [_as_text(name) for name in rows])]
    if fit.structure_.n_topics:
        columns.append(("topic", fit.predict(data)))
    columns += [(name, fit.predict(data, name)) for name in fit.structure_.members]
    table = pd.concat([pd.Series(values, name=_as_text(name)) for name, values in columns], axis=1)
    return table.to_csv(index=False, lineterminator="\n")


@contextmanager
def staged(folder: Path, names: Sequence[str], overwrite: bool) -> Iterator[Path]:
    """A place to write some files, from which they move to `folder` only if all goes well."""

    def refuse_existing() -> None:
        for name in names:
            if (folder / name).exists() and not overwrite:
                raise ValueError(f"{folder / name} exists. Choose another --out, or --overwrite.")

    refuse_existing()
    # On the same file system, so that moving is atomic; but a failure creates no folder.
    nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not nearest.is_dir():
        raise ValueError(f"{nearest} is not a folder. Choose another --out.")
    with tempfile.TemporaryDirectory(prefix=".pyro-mmlda-", dir=nearest) as stage:
        yield Path(stage)
        refuse_existing()  # Another run may have finished meanwhile.
        folder.mkdir(parents=True, exist_ok=True)
        for name in names:
            Path(stage, name).replace(folder / name)


def _as_text(name: Any) -> str:
    """With an apostrophe before what a spreadsheet would run as a formula."""
    text = str(name)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
