"""From the files named on the command line to one data set."""

from argparse import Namespace
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from pyro_mmlda import MultimodalData, read_matrix, read_modalities
from pyro_mmlda.cli.annotations import read_list
from pyro_mmlda.data.checks import check_name
from pyro_mmlda.io.readers.formats import COLLECTIONS, Format, format_of
from pyro_mmlda.io.readers.options import Options
from pyro_mmlda.io.readers.streams import unpacked_name

_ANNOTATIONS = {
    "encoding": ("vocabulary", "labels", "truth", "covariates"),
    "decimal": ("covariates",),
}
"""For a reading option, the other options to whose files it applies too."""


class Inputs:
    """The modalities read so far. `widths` are those of a fitted model, if there is one."""

    def __init__(self, arguments: Namespace, widths: Mapping[str, int]) -> None:
        self._options = Options(
            header=arguments.header,
            row_names=arguments.row_names,
            decimal=arguments.decimal,
            encoding=arguments.encoding,
            samples=arguments.samples,
            zero_based=arguments.zero_based,
        )
        self._arguments, self._widths = arguments, widths
        self._vocabularies = {
            modality: read_list(Path(path), arguments.encoding)
            for modality, path in arguments.vocabulary
        }
        self._formats: set[Format] = set()
        self._matrices: dict[str, Any] = {}
        self._paths: dict[str, Path] = {}

    def add(self, sources: Iterable[str]) -> list[str]:
        """Read each FILE or NAME=FILE, and return the names of their modalities."""
        names = []
        for source in sources:
            name, path = split_source(source)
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
        self._refuse_unused_options()
        data = MultimodalData(self._with_one_index())
        for modality, words in self._vocabularies.items():
            check_name("modality in --vocabulary", modality, data.matrices)
            if len(words) != (width := data.matrices[modality].shape[1]):
                raise ValueError(
                    f"The vocabulary of {modality!r} has {len(words)} lines for {width} features. "
                    "Give each feature a line, with no header."
                )
            header = [str(name) for name in data.columns.get(modality, ())]
            if header != words and set(header) == set(words):
                raise ValueError(
                    f"{self._paths[modality]} has the names of its vocabulary in another order. "
                    "Leave --vocabulary out."
                )
            data.columns[modality] = pd.Index(words)
        return data

    def _refuse_unused_options(self) -> None:
        for option, value in self._options.given.items():
            is_used = any(vars(self._arguments).get(x) for x in _ANNOTATIONS.get(option, ()))
            if not is_used and not any(kind.takes(option) for kind in self._formats):
                raise ValueError(
                    f"{option}={value!r} has no meaning for any of these files. Leave it out."
                )

    def _with_one_index(self) -> dict[str, Any]:
        """Files without row names are taken to be in the order of those that have them."""
        frames = {m: x for m, x in self._matrices.items() if isinstance(x, pd.DataFrame)}
        named = {m: x.index for m, x in frames.items() if not isinstance(x.index, pd.RangeIndex)}
        if not named:
            return self._matrices
        (first, index), *others = named.items()
        for modality, names in others:
            pairs = enumerate(zip(index, names, strict=False), 1)
            if clash := next(((n, a, b) for n, (a, b) in pairs if a != b), None):
                raise ValueError(
                    f"Sample {clash[0]} is {clash[1]!r} in {self._paths[first]} but {clash[2]!r} "
                    f"in {self._paths[modality]}. List the same samples in the same order."
                )
        renamed = {m: x.set_axis(index) for m, x in frames.items() if len(x) == len(index)}
        return self._matrices | renamed

    def _read(self, name: str | None, path: Path) -> dict[str, Any]:
        modality = name or unpacked_name(path.absolute()).stem
        self._formats.add(kind := format_of(path, self._options))
        options = {key: value for key, value in self._options.given.items() if kind.takes(key)}
        if kind not in COLLECTIONS:
            known = len(self._vocabularies.get(modality, ())) or self._widths.get(modality)
            width = known if kind in (Format.LDAC, Format.SVMLIGHT) else None
            return {modality: read_matrix(path, n_features=width, **options)}
        matrices = read_modalities(path, **options)
        if len(matrices) == 1 and (name or self._widths.keys().isdisjoint(matrices)):
            return {modality: next(iter(matrices.values()))}
        if name is not None and name not in matrices:
            raise ValueError(f"{path} holds {list(matrices)}, and no {name!r}.")
        return matrices if name is None else {name: matrices[name]}


def split_source(source: str) -> tuple[str | None, Path]:
    """The name and the path of NAME=FILE, or None and the path of FILE."""
    name, equals, path = source.partition("=")
    if equals and name and not Path(source).exists():
        return name, Path(path).expanduser()
    return None, Path(source)
