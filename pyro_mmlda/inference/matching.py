"""Giving categories and topics the same numbers in every draw, so that summaries mean something."""

from collections.abc import Mapping

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from pyro_mmlda.data.structure import Structure
from pyro_mmlda.inference.sampling import Draws
from pyro_mmlda.models import sites


def match_draws(draws: Draws, structure: Structure, reference: Mapping[str, Tensor]) -> None:
    """Renumber each draw of the Dirichlet model, in place, to lie closest to `reference`."""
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
            ours, theirs = topic_features(reference, structure), topic_features(draw, structure)
            order = _best_order([(ours[name], theirs[name]) for name in ours])
            for name in map(sites.links, structure.members):
                draw[name][:] = draw[name][order]
            if (name := sites.proportions()) in draw:
                draw[name][:] = draw[name][:, order]


def topic_features(values: Mapping[str, Tensor], structure: Structure) -> dict[str, Tensor]:
    """For each modality, (..., topics, features): psi times phi."""
    products = {}
    for modality in structure.widths:
        links = [values[sites.links(concept)] for concept in structure.owners(modality)]
        product = torch.cat(links, -1) @ values[sites.components(modality)] / len(links)
        products[sites.topic_features(modality)] = product
    return products


def _best_order(pairs: list[tuple[Tensor, Tensor]]) -> Tensor:
    """The order of the second matrices' rows that is nearest the first's in Hellinger distance."""
    affinity = torch.stack(
        [ours.to(theirs).sqrt() @ theirs.sqrt().T for ours, theirs in pairs]
    ).sum(0)
    return torch.from_numpy(linear_sum_assignment(affinity.numpy(), maximize=True)[1])
