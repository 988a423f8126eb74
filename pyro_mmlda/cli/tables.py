"""The tables that the commands write."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from pyro_mmlda.analysis.agreement import Agreement
from pyro_mmlda.analysis.features import feature_names
from pyro_mmlda.analysis.fit import Fit, levels
from pyro_mmlda.analysis.metrics import top_columns
from pyro_mmlda.data.multimodal import MultimodalData
from pyro_mmlda.io.atomic import write_atomically


def assignments(fit: Fit, data: MultimodalData) -> pd.DataFrame:
    """Each row's topic, its category of every concept, and its labels."""
    columns = [(name, fit.predict(data, concept)) for name, concept in levels(fit)]
    columns += [(label_column(c), fit.predict_label(data, c)) for c in fit.label_counts_]
    return _by_row(data, (pd.Series(values, name=name) for name, values in columns))


def label_column(concept: str) -> str:
    return f"{concept}_label"


def probabilities(fit: Fit, data: MultimodalData) -> pd.DataFrame:
    """Each row's proportions at every level, under headings such as "object_3"."""
    parts = (pd.DataFrame(fit.transform(data, c)).add_prefix(f"{name}_") for name, c in levels(fit))
    return _by_row(data, parts)


def predicted_features(
    fit: Fit, data: MultimodalData, modality: str, n_top: int | None
) -> pd.DataFrame:
    """A modality as the others predict it: all its features, or the likeliest by name."""
    if n_top is not None and fit.schema_.kinds.get(modality, "tokens") != "tokens":
        raise ValueError(f"{modality!r} is predicted as means, so --top has nothing to rank.")
    if list(data.matrices) == [modality]:
        raise ValueError(f"{modality!r} is predicted from other modalities. Give their files.")
    values = fit.predict_modality(data, modality).reshape(len(data), -1)
    names = np.array(feature_names(fit, modality), dtype=object)
    if n_top is None:
        return _by_row(data, [pd.DataFrame(values, columns=names)])
    ranks = {}
    for rank, columns in enumerate(top_columns(values, n_top).T, 1):
        ranks[f"feature_{rank}"] = names[columns]
        ranks[f"probability_{rank}"] = values[np.arange(len(values)), columns]
    return _by_row(data, [pd.DataFrame(ranks)])


def accuracies(agreements: Mapping[str, Agreement]) -> pd.DataFrame:
    """A line for each level that has known classes."""
    columns = ["level", "rows", "accuracy", "nmi", "label_accuracy"]
    lines = [
        (level, len(x.truth), x.accuracy, x.nmi, x.label_accuracy)
        for level, x in agreements.items()
    ]
    return pd.DataFrame(lines, columns=columns).dropna(axis=1, how="all")


def confusions(agreements: Mapping[str, Agreement]) -> pd.DataFrame:
    """A line for each level and known class, with its number of rows in each category."""
    counts = {level: agreement.counts() for level, agreement in agreements.items()}
    return pd.concat(counts, names=["level", "label"]).astype("Int64").reset_index()


def as_csv(table: pd.DataFrame) -> str:
    texts = [n for n, dtype in enumerate(table.dtypes) if not pd.api.types.is_numeric_dtype(dtype)]
    table = table.rename(columns=_as_text)
    for position in texts:
        table.isetitem(position, table.iloc[:, position].map(_as_text))
    return table.to_csv(index=False, lineterminator="\n", float_format="%.8g")


def write_csv(table: pd.DataFrame, path: Path) -> None:
    """With a byte-order mark, without which Excel garbles Japanese."""
    write_atomically(path, as_csv(table).encode("utf-8-sig"))


def _by_row(data: MultimodalData, parts: Iterable[pd.Series | pd.DataFrame]) -> pd.DataFrame:
    names = range(len(data)) if data.index is None else data.index
    return pd.concat([pd.Series(list(map(str, names)), name="row"), *parts], axis=1)


def _as_text(cell: Any) -> Any:
    """With an apostrophe before what a spreadsheet would run as a formula."""
    is_formula = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{cell}" if is_formula else cell
