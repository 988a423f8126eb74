"""One value of psi and phi to predict with, also where the data identifies only their product."""

from collections.abc import Collection, Mapping

import torch
from torch import Tensor

from pyro_mmlda.data.structure import Structure
from pyro_mmlda.mcmc.matching import best_orders, reorder
from pyro_mmlda.mcmc.sampling import Draws
from pyro_mmlda.models import sites
from pyro_mmlda.models.dirichlet import DirichletModel

_LINK_STEPS = 30
_JOINT_STEPS = 300


def representative(
    model: DirichletModel,
    draws: Draws,
    chain: int,
    lengths: Mapping[str, float],
    held: Collection[str] = (),
) -> dict[str, Tensor]:
    """A chain's mean, except in the concepts that the posterior leaves free.

    There the chain wanders among factors of one product, so their mean is a blur. Those concepts
    go back to `model.estimates`, the start, and EM moves them only as far as it takes to give the
    chain's mean product. Each modality has a say by the weighted `lengths` of its rows.

    The `held` concepts go back to the start too, and only their links then move. With any of them,
    the draws must already be numbered as the start is.
    """
    own = {name: values[chain] for name, values in draws.latents.items()}
    found, structure = {name: values.mean(0) for name, values in own.items()}, model.structure
    free = [concept for concept in _free_concepts(model) if concept not in held]
    if not (free or held):
        return found
    start = {name: x.clone() for name, x in model.estimates.as_dict().items()}
    if not held:
        reorder(start, structure, best_orders(model, found, [start])[0])
    linked = {node for c in (*free, *held) for node in (c, *structure.children[c])}
    links = {sites.links(node) for node in linked if node in structure.parents}
    fixed = _defining_sites(model, held)
    components = {sites.components(name) for c in free for name in structure.members[c]}
    found |= {name: start[name] for name in links | components | fixed}
    links, components = links - fixed, components - fixed
    targets = {
        name: lengths[name] * product.mean(0)
        for name, product in model.features(own).items()
        if name not in model.gaussians
    }
    if not (links and targets):
        return found
    # The topics may have changed since the start, so they first find their categories again.
    found |= {name: (found[name] + 1 / found[name].shape[1]) / 2 for name in links}
    for moving in [links] * _LINK_STEPS + [links | components] * _JOINT_STEPS:
        found |= _em_step(model, found, moving, targets)
    return found


def _defining_sites(model: DirichletModel, concepts: Collection[str]) -> set[str]:
    """Those that say what these concepts' categories are."""
    structure, of_modality = model.structure, (sites.components, sites.means, sites.scales)
    names = {site(m) for c in concepts for m in structure.members[c] for site in of_modality}
    names |= {sites.links(child) for c in concepts for child in structure.children[c]}
    return names & model.estimates.as_dict().keys()


def _free_concepts(model: DirichletModel) -> list[str]:
    """Those with more categories than a node above. Normals would tell the categories apart."""
    structure = model.structure
    anchored = {
        node
        for name in model.gaussians
        for owner in structure.owners(name)
        for node in structure.lineage(owner)
    }
    return [c for c in structure.parents if _is_wider(structure, c) and c not in anchored]


def _is_wider(structure: Structure, node: str) -> bool:
    return any(structure.sizes[node] > structure.sizes[above] for above in structure.lineage(node))


@torch.enable_grad()
def _em_step(
    model: DirichletModel, values: dict[str, Tensor], moving: set[str], targets: dict[str, Tensor]
) -> dict[str, Tensor]:
    leaves = {name: values[name].clone().requires_grad_() for name in sorted(moving)}
    products, tiny = model.features(values | leaves), torch.finfo(model.origin.dtype).tiny ** 0.5
    fits = [(target * (products[name] + tiny).log()).sum() for name, target in targets.items()]
    slopes = torch.autograd.grad(
        torch.stack(fits).sum(), list(leaves.values()), materialize_grads=True
    )
    counts = {name: values[name] * slope + tiny for name, slope in zip(leaves, slopes, strict=True)}
    return {name: x / x.sum(1, keepdim=True) for name, x in counts.items()}
