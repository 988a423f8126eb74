"""Known classes: those of `--labels`, which teach, and those of `--truth`, which only score."""

import re
from collections.abc import Collection, Iterable
from pathlib import Path

import pandas as pd

from pyro_mmlda import MultimodalData
from pyro_mmlda.cli.annotations import read_list, read_table
from pyro_mmlda.cli.inputs import split_source
from pyro_mmlda.data.checks import check_name
from pyro_mmlda.io.readers.lines import MISSING

Classes = dict[str, list[str | int | None]]

_NO_LABEL = MISSING | {"-1"}
_PLAIN_INTEGER = re.compile(r"(0|-?[1-9][0-9]{0,14})(\.0+)?")
_FROM_SAVETXT = re.compile(r"-?[0-9]\.[0-9]{18}e\+0[0-9]")


def read_labels(
    path: Path,
    data: MultimodalData,
    concepts: Collection[str],
    encoding: str | None,
    advice: str = "",
) -> Classes:
    """Each concept's labels. With a first column of row names, it need list only some rows.

    `advice` ends the error about an unknown heading.
    """
    table = read_table(path, data, encoding)
    if unknown := [heading for heading in table if heading not in concepts]:
        raise ValueError(
            f"{path}: The heading {unknown[0]!r} is not a concept. Its first line must name some "
            f"of {list(concepts)}, after 'row' if the first column names the rows.{advice}"
        )
    return _classes(table, len(data), path)


def read_truth(
    sources: Iterable[str], data: MultimodalData, levels: Collection[str], encoding: str | None
) -> Classes:
    """From each FILE, a table as for `read_labels`, and each LEVEL=FILE, a list with no header."""
    truth: Classes = {}
    for level, path in map(split_source, sources):
        if level is None:
            advice = f" For a list with no heading, write --truth LEVEL={path}."
            found = read_labels(path, data, levels, encoding, advice)
        else:
            check_name("level in --truth", level, levels)
            found = _classes(pd.DataFrame({level: read_list(path, encoding)}), len(data), path)
        for name, classes in found.items():
            if name in truth:
                raise ValueError(f"--truth is given twice for {name!r}.")
            if all(label is None for label in classes):
                raise ValueError(f"{path}: It holds no label for {name!r}. Delete that column.")
            truth[name] = classes
    return truth


def _classes(table: pd.DataFrame, n_rows: int, path: Path) -> Classes:
    if len(table) != n_rows:
        raise ValueError(
            f"{path}: It has {len(table)} lines of labels for {n_rows} rows. Give each row a "
            "line, with NA if it has no label, or name the rows in a first column headed 'row'."
        )
    if table.isin(_NO_LABEL).all(axis=None):
        raise ValueError(f"{path}: It holds no label. Add some, or leave the file out.")
    return {heading: _values(table[heading].tolist()) for heading in table.columns}


def _values(cells: list[str]) -> list[str | int | None]:
    """Integers if all are, so that 2 comes before 10. Otherwise text, so that 007 stays 007."""
    cells = [f"{float(cell):.15g}" if _FROM_SAVETXT.fullmatch(cell) else cell for cell in cells]
    labels = [None if cell in _NO_LABEL else cell for cell in cells]
    if not all(_PLAIN_INTEGER.fullmatch(label) for label in labels if label):
        return [*labels]
    return [int(float(label)) if label and float(label) != -1 else None for label in labels]
