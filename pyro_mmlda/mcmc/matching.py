"""Giving categories and topics the same numbers in every draw, so that summaries mean something."""

from collections.abc import Mapping

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from pyro_mmlda.mcmc.sampling import Draws
from pyro_mmlda.models import sites
from pyro_mmlda.models.dirichlet import DirichletModel


def match_draws(draws: Draws, model: DirichletModel, chain: int) -> dict[str, Tensor]:
    """Renumber all draws of the Dirichlet model, in place, like one chain's. Returns its mean."""
    reference = {name: values[chain, -1].clone() for name, values in draws.latents.items()}
    # One draw is a noisy reference, so the second round uses the mean that the first one gives.
    for _ in range(2):
        renumber(draws, model, reference)
        reference = {name: values[chain].mean(0) for name, values in draws.latents.items()}
    return reference


def renumber(draws: Draws, model: DirichletModel, reference: Mapping[str, Tensor]) -> None:
    """Renumber each draw, in place, to lie closest to `reference`."""
    structure, ours = model.structure, _signatures(model, reference)
    for draw in draws.each():
        for node, theirs in _signatures(model, draw).items():
            order = _best_order(list(zip(ours[node], theirs, strict=True)))
            for name in structure.members.get(node, ()):
                phi = draw[sites.components(name)][structure.category_slice(node, name)]
                phi[:] = phi[order]
            for name in map(sites.links, structure.children[node]):
                draw[name][:] = draw[name][order]
            for name in {sites.links(node), sites.proportions(node)} & set(draw):
                draw[name][:] = draw[name][:, order]


def _signatures(model: DirichletModel, values: Mapping[str, Tensor]) -> dict[str, list[Tensor]]:
    """Each node's distributions over all features below it, which no renumbering there changes."""
    structure = model.structure
    found: dict[str, list[Tensor]] = {}
    for node, children in reversed(structure.children.items()):
        found[node] = [
            values[sites.components(name)][structure.category_slice(node, name)].clone()
            for name in structure.members.get(node, ())
        ]
        found[node] += [values[sites.links(c)] @ below for c in children for below in found[c]]
    return found


def _best_order(pairs: list[tuple[Tensor, Tensor]]) -> Tensor:
    """The order of the second matrices' rows that is nearest the first's in Hellinger distance."""
    affinity = torch.stack(
        [ours.to(theirs).sqrt() @ theirs.sqrt().T for ours, theirs in pairs]
    ).sum(0)
    return torch.from_numpy(linear_sum_assignment(affinity.numpy(), maximize=True)[1])
