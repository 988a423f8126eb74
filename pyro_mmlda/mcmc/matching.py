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
    structure = model.structure
    for draw in draws.each():
        for concept, modalities in structure.members.items():
            parts = [
                (sites.components(m), structure.category_slice(concept, m)) for m in modalities
            ]
            order = _best_order([(reference[name][part], draw[name][part]) for name, part in parts])
            for name, part in parts:
                draw[name][part] = draw[name][part][order]
            for name in {sites.links(concept), sites.proportions(concept)} & set(draw):
                draw[name][:] = draw[name][:, order]
        if structure.n_topics:
            # Topics are compared by psi phi, which the data identifies even where psi is free.
            ours, theirs = model.features(reference), model.features(draw)
            order = _best_order([(ours[name], theirs[name]) for name in ours])
            for name in map(sites.links, structure.members):
                draw[name][:] = draw[name][order]
            if (name := sites.proportions()) in draw:
                draw[name][:] = draw[name][:, order]


def _best_order(pairs: list[tuple[Tensor, Tensor]]) -> Tensor:
    """The order of the second matrices' rows that is nearest the first's in Hellinger distance."""
    affinity = torch.stack(
        [ours.to(theirs).sqrt() @ theirs.sqrt().T for ours, theirs in pairs]
    ).sum(0)
    return torch.from_numpy(linear_sum_assignment(affinity.numpy(), maximize=True)[1])
