"""Passing proportions down the graph, and tokens back up."""

from collections.abc import Callable, Iterable, Mapping
from typing import TypeAlias

import numpy as np

from pyro_mmlda.data.matrices import Array
from pyro_mmlda.data.structure import Structure
from pyro_mmlda.models import sites

Arrays: TypeAlias = dict[str, Array]


def pass_down(structure: Structure, theta: Array, columns: Mapping[str, Array]) -> Arrays:
    """Every node's proportions, from the top one's and each psi, transposed."""
    shares = {structure.top: theta}
    for node in list(structure.sizes)[1:]:
        shares[node] = shares[structure.parents[node]] @ columns[sites.links(node)].T
    return shares


def side_by_side(structure: Structure, shares: Arrays, modality: str) -> Array:
    """The proportions of a modality's owners, each of which sum to 1."""
    owners = structure.owners(modality)
    return shares[owners[0]] if len(owners) == 1 else np.hstack([shares[c] for c in owners])


def pass_up(
    structure: Structure,
    shares: Arrays,
    modalities: Iterable[str],
    deal_leaf: Callable[[str, Array], Array],
    deal_link: Callable[[str, Array, Array], Array],
) -> Arrays:
    """Every node's (rows, categories) counts of the tokens at and below it.

    `deal_leaf(modality, proportions)` deals a modality's tokens out over its categories, and
    `deal_link(site, counts, proportions)` deals a node's tokens out over its parent's.
    """
    found = {node: np.zeros(x.shape, np.int64) for node, x in shares.items()}
    for modality in modalities:
        dealt = deal_leaf(modality, side_by_side(structure, shares, modality))
        for concept in structure.owners(modality):
            found[concept] = found[concept] + dealt[:, structure.category_slice(concept, modality)]
    for node in reversed(list(structure.sizes)[1:]):
        parent = structure.parents[node]
        found[parent] = found[parent] + deal_link(sites.links(node), found[node], shares[parent])
    return found
