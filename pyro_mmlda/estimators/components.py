"""The dict behind `components_`."""

from collections.abc import Mapping, Sequence
from typing import Any

from pyro_mmlda.data.labelled_array import with_labels
from pyro_mmlda.data.matrices import Array
from pyro_mmlda.data.structure import Structure


class Components(dict[str | tuple[str, str], Array]):
    """Keyed by modality, or by `(concept, modality)`, which a shared modality needs.

    Each matrix carries its modality's `columns`, by which `topic_coherence` aligns a DataFrame.
    """

    def __init__(
        self,
        structure: Structure,
        matrices: Mapping[str, Array],
        columns: Mapping[str, Sequence[str]],
    ) -> None:
        labelled = {name: with_labels(x, columns.get(name)) for name, x in matrices.items()}
        self._pairs = {
            (concept, name): labelled[name][structure.category_slice(concept, name)]
            for concept, names in structure.members.items()
            for name in names
        }
        for pair, matrix in self._pairs.items():
            self[pair if len(structure.owners(pair[1])) > 1 else pair[1]] = matrix

    def __missing__(self, key: Any) -> Array:
        if key not in self._pairs:
            raise KeyError(f"No components for {key!r}. Use one of {list(self)}.")
        return self._pairs[key]
