"""The table of each row's topic and categories."""

from pathlib import Path
from typing import Any

import pandas as pd

from pyro_mmlda.analysis.fit import Fit
from pyro_mmlda.data.multimodal import MultimodalData
from pyro_mmlda.io.atomic import write_atomically


def assignments_csv(fit: Fit, data: MultimodalData) -> str:
    """Each row's name or number, its topic, its category of every concept, and its labels."""
    rows = range(len(data)) if data.index is None else data.index
    columns: list[tuple[str, Any]] = [("row", [_as_text(name) for name in rows])]
    if fit.structure_.n_topics:
        columns.append(("topic", fit.predict(data)))
    columns += [(name, fit.predict(data, name)) for name in fit.structure_.members]
    for concept in fit.label_counts_:
        labels = [
            _as_text(x) if isinstance(x, str) else x for x in fit.predict_label(data, concept)
        ]
        columns.append((label_column(concept), labels))
    table = pd.concat([pd.Series(values, name=_as_text(name)) for name, values in columns], axis=1)
    return table.to_csv(index=False, lineterminator="\n")


def label_column(concept: str) -> str:
    return f"{concept}_label"


def write_assignments(table: str, path: Path) -> None:
    """With a byte-order mark, without which Excel garbles Japanese."""
    write_atomically(path, table.encode("utf-8-sig"))


def _as_text(name: Any) -> str:
    """With an apostrophe before what a spreadsheet would run as a formula."""
    text = str(name)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
