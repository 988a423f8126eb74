"""Giving categories and topics the same numbers in every draw, so that summaries mean something."""

from collections.abc import Iterable, Mapping

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from pyro_mmlda.data.matrices import Array
from pyro_mmlda.data.structure import Structure
from pyro_mmlda.kernels.normals import Normals
from pyro_mmlda.mcmc.sampling import Draws
from pyro_mmlda.models import sites
from pyro_mmlda.models.dirichlet import DirichletModel
from pyro_mmlda.models.sampled_normals import diagonal_blocks

_MOST_PAIRED_EXACTLY = 200


def match_draws(draws: Draws, model: DirichletModel, chain: int) -> None:
    """Renumber all draws of the Dirichlet model, in place, like one chain's."""
    renumber(draws, model, {name: x[chain, -1].clone() for name, x in draws.latents.items()})
    # One draw is a noisy reference, so the second round uses the mean that the first one gives.
    renumber(draws, model, {name: x[chain].mean(0) for name, x in draws.latents.items()})


def renumber(draws: Draws, model: DirichletModel, reference: Mapping[str, Tensor]) -> None:
    """Renumber each draw, in place, to lie closest to `reference`."""
    each = draws.each()
    for draw, orders in zip(each, best_orders(model, reference, each), strict=True):
        reorder(draw, model.structure, orders)


def best_orders(
    model: DirichletModel, reference: Mapping[str, Tensor], draws: Iterable[Mapping[str, Tensor]]
) -> list[dict[str, Tensor]]:
    """For each draw and node, the order of the categories that lies closest to `reference`."""
    landmarks = model.normals(reference)
    ours = _signatures(model, reference, landmarks)
    return [
        {
            node: _best_order(list(zip(ours[node], theirs, strict=True)))
            for node, theirs in _signatures(model, draw, landmarks).items()
        }
        for draw in draws
    ]


def reorder(draw: Mapping[str, Tensor], structure: Structure, orders: Mapping[str, Tensor]) -> None:
    """In place."""
    for node, order in orders.items():
        if order.tolist() == list(range(len(order))):
            continue
        for name in structure.members.get(node, ()):
            for site in {sites.components(name), sites.means(name), sites.scales(name)} & set(draw):
                own = draw[site][structure.category_slice(node, name)]
                own[:] = own[order]
        for name in map(sites.links, structure.children[node]):
            draw[name][:] = draw[name][order]
        for name in {sites.links(node), sites.proportions(node)} & set(draw):
            draw[name][:] = draw[name][:, order]


def _signatures(
    model: DirichletModel, values: Mapping[str, Tensor], landmarks: Mapping[str, Normals]
) -> dict[str, list[Tensor]]:
    """Each node's distributions over all features below it, which no renumbering there changes.

    A real modality's features are its categories' likenesses to some fixed normals.
    """
    structure = model.structure
    features = {
        sites.components(name): _likeness(normals, landmarks[name]).to(values[sites.means(name)])
        for name, normals in model.normals(values).items()
    } | dict(values)
    found: dict[str, list[Tensor]] = {}
    for node, children in reversed(structure.children.items()):
        found[node] = [
            features[sites.components(name)][structure.category_slice(node, name)]
            for name in structure.members.get(node, ())
        ]
        found[node] += [values[sites.links(c)] @ below for c in children for below in found[c]]
    return found


def _likeness(normals: Normals, landmarks: Normals) -> Tensor:
    """(normals, landmarks): `exp(-KL)`, with the divergence per feature to keep it in range."""
    ours, theirs = diagonal_blocks(normals.factors), diagonal_blocks(landmarks.factors)
    traces = (ours @ ours.mT).flatten(1) @ torch.cholesky_inverse(theirs).flatten(1).T
    peaks = normals.log_densities(normals.means).diagonal()[:, None]
    width = normals.means.shape[1]
    divergences = peaks - landmarks.log_densities(normals.means) + (traces - width) / 2
    return (-divergences / width).exp()


def _best_order(pairs: list[tuple[Tensor, Tensor]]) -> Tensor:
    """The order of the second matrices' rows that is nearest the first's in Hellinger distance."""
    affinity = torch.stack(
        [ours.to(theirs).sqrt() @ theirs.sqrt().T for ours, theirs in pairs]
    ).sum(0)
    return torch.from_numpy(_paired(affinity.numpy()))


def _paired(affinity: Array) -> Array:
    """For each row, a column of its own.

    The best pairing takes cubic time, so among many, those that prefer each other are paired first.
    """
    partners, rows = np.empty(len(affinity), int), np.arange(len(affinity))
    columns = rows
    while len(rows) > _MOST_PAIRED_EXACTLY:
        # Without this, a few columns that suit every row would leave few mutual pairs.
        affinity = affinity - affinity.mean(0) - affinity.mean(1, keepdims=True)
        choices = affinity.argmax(1)
        is_mutual = affinity.argmax(0)[choices] == np.arange(len(rows))
        partners[rows[is_mutual]] = columns[choices[is_mutual]]
        rows, columns = rows[~is_mutual], np.delete(columns, choices[is_mutual])
        affinity = np.delete(affinity[~is_mutual], choices[is_mutual], 1)
    partners[rows] = columns[linear_sum_assignment(affinity, maximize=True)[1]]
    return partners
