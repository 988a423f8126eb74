"""From the files named on the command line to one data set."""

import argparse
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from pyro_mmlda import MultimodalData, read_matrix, read_modalities
from pyro_mmlda.io.readers.formats import COLLECTIONS, Format, format_of
from pyro_mmlda.io.readers.options import AXES, DECIMAL_MARKS, Options

# The library's messages ask for keyword arguments. Here they are options.
_AS_OPTIONS = {
    r"(header|row_names)=True": r"--\1",
    r"(header|row_names)=False": r"--no-\1",
    r"(decimal|encoding|samples)=('[^']*')": r"--\1 \2",
    r"likelihoods=\{('[^']*'): 'gaussian'\}": r"--gaussian \1",
    r"(--(?:no-)?row)_names": r"\1-names",
}


def add_reading_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("reading (each applies to every file whose format takes it)")
    switch = argparse.BooleanOptionalAction
    group.add_argument("--header", action=switch, help="whether the first row names the columns")
    group.add_argument("--row-names", action=switch, help="whether the first column names the rows")
    group.add_argument("--decimal", choices=DECIMAL_MARKS, metavar="MARK", help="'.' or ','")
    group.add_argument("--encoding", help="of text files (default: UTF-8)")
    group.add_argument("--samples", choices=AXES, help="where the files keep their samples")


def in_option_terms(message: str) -> str:
    for keyword, option in _AS_OPTIONS.items():
        message = re.sub(keyword, option, message)
    return message


class Inputs:
    """The modalities read so far. `widths` are those of a fitted model, if there is one."""

    def __init__(self, arguments: argparse.Namespace, widths: Mapping[str, int]) -> None:
        self._options = Options(
            header=arguments.header,
            row_names=arguments.row_names,
            decimal=arguments.decimal,
            encoding=arguments.encoding,
            samples=arguments.samples,
        )
        self._widths = widths
        self._formats: set[Format] = set()
        self._matrices: dict[str, Any] = {}
        self._paths: dict[str, Path] = {}

    def add(self, sources: Iterable[str]) -> list[str]:
        """Read each FILE or NAME=FILE, and return the names of their modalities."""
        names = []
        for source in sources:
            name, path = _split(source)
            for modality, matrix in self._read(name, path).items():
                if 0 in matrix.shape:
                    raise ValueError(f"{path}: It holds an empty matrix, of shape {matrix.shape}.")
                if self._widths and modality not in self._widths:
                    raise ValueError(
                        f"The model has no modality {modality!r}. Give {path} as MODALITY=FILE, "
                        f"with one of {list(self._widths)}."
                    )
                if not self._paths.setdefault(modality, path).samefile(path):
                    raise ValueError(
                        f"{self._paths[modality]} and {path} are both called {modality!r}. "
                        "Name one of them, as NAME=FILE."
                    )
                self._matrices[modality] = matrix
                names.append(modality)
        return names

    def data(self) -> MultimodalData:
        """Files without row names are taken to be in the order of those that have them."""
        for option, value in self._options.given.items():
            if not any(kind.takes(option) for kind in self._formats):
                raise ValueError(
                    f"{option}={value!r} has no meaning for any of these files, since none is "
                    "delimited text. Leave it out."
                )
        frames = {m: x for m, x in self._matrices.items() if isinstance(x, pd.DataFrame)}
        named = {m: x.index for m, x in frames.items() if not isinstance(x.index, pd.RangeIndex)}
        if not named:
            return MultimodalData(self._matrices)
        (first, index), *others = named.items()
        for modality, names in others:
            pairs = enumerate(zip(index, names, strict=False), 1)
            if clash := next(((n, a, b) for n, (a, b) in pairs if a != b), None):
                raise ValueError(
                    f"Sample {clash[0]} is {clash[1]!r} in {self._paths[first]} but {clash[2]!r} "
                    f"in {self._paths[modality]}. List the same samples in the same order."
                )
        renamed = {m: x.set_axis(index) for m, x in frames.items() if len(x) == len(index)}
        return MultimodalData(self._matrices | renamed)

    def _read(self, name: str | None, path: Path) -> dict[str, Any]:
        modality = name or Path(path.name.removesuffix(".gz")).stem
        self._formats.add(kind := format_of(path, self._options))
        if kind not in COLLECTIONS:
            options = {key: value for key, value in self._options.given.items() if kind.takes(key)}
            width = self._widths.get(modality) if kind is Format.LDAC else None
            return {modality: read_matrix(path, n_features=width, **options)}
        matrices = read_modalities(path, samples=self._options.samples)
        if len(matrices) == 1 and (name or self._widths.keys().isdisjoint(matrices)):
            return {modality: next(iter(matrices.values()))}
        if name is not None and name not in matrices:
            raise ValueError(f"{path} holds {list(matrices)}, and no {name!r}.")
        return matrices if name is None else {name: matrices[name]}


def _split(source: str) -> tuple[str | None, Path]:
    name, equals, path = source.partition("=")
    if equals and name and not Path(source).exists():
        return name, Path(path).expanduser()
    return None, Path(source)
