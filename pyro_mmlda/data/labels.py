"""Labelled rows and columns: columns are put in the expected order, and rows must agree."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from pyro_mmlda.data.annotated import is_anndata
from pyro_mmlda.data.matrices import Array


def column_order(
    labels: Iterable[Any], expected: Iterable[Any], name: str, reference: str
) -> Array | None:
    """The positions that put as many columns in the expected order, or None if they are in it.

    Labels are compared as text, as a saved model holds them. Other labels are refused, in a
    message that calls their owner `name`, and that of the expected ones `reference`.
    """
    found, wanted = [str(label) for label in labels], [str(label) for label in expected]
    if found == wanted:
        return None
    if set(found) != set(wanted) or len(set(found)) < len(found):
        column = next(i for i, label in enumerate(found) if label != wanted[i])
        raise ValueError(
            f"Column {column} of {name} is labelled {found[column]!r}, but was "
            f"{wanted[column]!r} in {reference}. Use the same labels, or drop them with to_numpy."
        )
    return pd.Index(found).get_indexer(pd.Index(wanted))


def shared_index(indexes: Mapping[str, pd.Index | None]) -> pd.Index | None:
    """The row labels that all have, leaving out those that have none.

    Rows are never reordered, since results are plain arrays whose order must be evident.
    """
    labelled = {name: index for name, index in indexes.items() if index is not None}
    if not labelled:
        return None
    (first_name, first), *others = labelled.items()
    for name, index in others:
        if not index.equals(first):
            pairs = enumerate(zip(index, first, strict=False))
            row, (found, expected) = next(
                (pair for pair in pairs if pair[1][0] != pair[1][1]), (0, (index, first))
            )
            raise ValueError(
                f"Row {row} is labelled {found!r} in {name} but {expected!r} in {first_name}. "
                "Put the rows in one order with reindex, or drop the labels with to_numpy."
            )
    return first


def column_index_of(source: Any) -> pd.Index | None:
    if is_anndata(source):
        return source.var_names
    return source.columns if isinstance(source, pd.DataFrame) else None


def index_of(source: Any) -> pd.Index | None:
    if is_anndata(source):
        return source.obs_names
    return source.index if isinstance(source, pd.Series | pd.DataFrame) else None


def one_per_row(name: str, values: Any, owner: str, n_rows: int, index: pd.Index | None) -> Array:
    """`values` as an array, checked against the number and the labels of the owner's rows."""
    array = np.asarray(values)
    if array.shape != (n_rows,):
        raise ValueError(
            f"{name} has shape {array.shape}, but needs one value for each of the {n_rows} rows "
            f"of {owner}."
        )
    shared_index({owner: index, name: index_of(values)})
    return array


def refuse_missing(name: str, values: Array) -> None:
    if (missing := pd.isna(values)).any():
        raise ValueError(f"Row {missing.argmax()} of {name} is missing. Leave such rows out.")
