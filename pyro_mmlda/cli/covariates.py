"""The table of `--covariates`, as entries of the data."""

import re
from argparse import Namespace
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import pandas as pd

from pyro_mmlda import Covariates, MultimodalData
from pyro_mmlda.cli.annotations import read_table
from pyro_mmlda.data.checks import check_name
from pyro_mmlda.data.covariates import Encoding
from pyro_mmlda.io.readers.lines import MISSING

_WITH_COMMA = re.compile(r"[-+]?[0-9.]*[0-9],[0-9][0-9,.]*")


def add_stated_covariates(arguments: Namespace, data: MultimodalData) -> Covariates:
    """Put the columns that the options of `fit` choose into `data`, and return their roles."""
    table = _read(arguments, data)
    content: dict[str, list[str]] = {}
    for modality, column in arguments.content:
        check_name("modality in --content", modality, data.matrices)
        content.setdefault(modality, []).append(column)
    roles = Covariates(arguments.prevalence or ([] if content else list(table)), content)
    for name in arguments.categorical:
        check_name("covariate in --categorical", name, roles.names())
    for name in roles.names():
        if name in data.matrices:
            raise ValueError(f"{name!r} is both a covariate and a modality. Rename one of them.")
        data.tables[name] = frame = _columns(table, [name], arguments.categorical, arguments)
        if frame[name].is_unique and not pd.api.types.is_numeric_dtype(frame[name]):
            raise ValueError(
                f"{arguments.covariates}: Every row has a {name!r} of its own. If that column "
                "names the rows, put it first and head it 'row'. Otherwise leave it out."
            )
    return roles


def add_fitted_covariates(
    arguments: Namespace, data: MultimodalData, encodings: Mapping[str, Encoding]
) -> None:
    """Put those of a model's covariates that the table has into `data`."""
    table = _read(arguments, data)
    found = {name: code for name, code in encodings.items() if set(code.labels) <= set(table)}
    if not found:
        wanted = [label for code in encodings.values() for label in code.labels]
        raise ValueError(f"{arguments.covariates}: The model's covariates are {wanted or 'none'}.")
    for name, code in found.items():
        groups = [label for label, levels in zip(code.labels, code.levels, strict=True) if levels]
        data.tables[name] = _columns(table, code.labels, groups, arguments)


def _read(arguments: Namespace, data: MultimodalData) -> pd.DataFrame:
    table = read_table(path := arguments.covariates, data, arguments.encoding)
    if len(table) != len(data) or table.empty:
        raise ValueError(
            f"{path}: It has {len(table)} lines of covariates for {len(data)} rows. Name the "
            "columns in the first line, and then give each row a line."
        )
    return table


def _columns(
    table: pd.DataFrame, names: Sequence[str], groups: Collection[str], arguments: Namespace
) -> pd.DataFrame:
    path, columns = arguments.covariates, {}
    for name in names:
        check_name(f"column of {path}", name, table.columns)
        cells = table[name]
        for row in cells.index[cells.isin(MISSING)][:1]:
            raise ValueError(f"{path}: Row {row!r} has no {name!r}. A covariate cannot be missing.")
        columns[name] = (
            cells if name in groups else _numbers_or_text(cells, arguments.decimal, path)
        )
    return pd.DataFrame(columns).reset_index(drop=True)


def _numbers_or_text(cells: pd.Series, decimal: str | None, path: Path) -> pd.Series:
    """A column that is partly numbers is refused, or one slip would make each value a group."""
    numbers = pd.to_numeric(cells.str.replace(decimal or ".", "."), errors="coerce")
    if numbers.notna().all():
        return numbers
    if numbers.isna().all() and not cells.str.fullmatch(_WITH_COMMA).all():
        return cells
    raise ValueError(
        f"{path}: The column {cells.name!r} has {cells[numbers.isna()].iloc[0]!r} among numbers. "
        f"Correct it, give the --decimal mark, or fit with --categorical {cells.name}."
    )
