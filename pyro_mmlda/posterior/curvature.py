"""Two ways to find the curvature of a row's log-density, and so a frame for it."""

from functools import reduce
from typing import cast

import torch
from torch import Tensor

from pyro_mmlda.models import sites
from pyro_mmlda.models.likelihoods.base import BuiltIn
from pyro_mmlda.posterior.row_density import Frame, RowDensity, times

_FIRST_SCALE = 0.3
_PROBE = 0.3
"""The step of a difference, in standard deviations of the last frame."""
_MOST_WIDENING = 4.0


def from_graph(density: RowDensity, points: Tensor, _: Frame | None) -> Frame:
    """By Gauss and Newton, from the leaves up. The cost is linear in the number of nodes."""
    model, structure = density.model, density.model.structure
    found, latents = density.run(points, {}).sites, density.split(points)
    below: dict[str, list[Tensor]] = {node: [] for node in structure.sizes}
    for name, x in density.batch.values.items():
        owners = structure.owners(name)
        likelihood = cast(BuiltIn, model.likelihoods[name])
        matrices = likelihood.curvature(found[sites.observation(name)]["fn"], x)
        matrices *= density.batch.row_weights(name)[:, None, None] / len(owners) ** 2
        for concept in owners:
            own = structure.category_slice(concept, name)
            below[concept].append(matrices[:, own, own])
    factors, gains, origins = {}, {}, dict(latents)
    for node, size in reversed(structure.sizes.items()):
        name, link = sites.latent(node), model.nodes[node]
        prior, z = found[name]["fn"], latents[name]
        precision = prior.variance.reciprocal()
        of_shares = reduce(torch.add, below[node] or [z.new_zeros(len(z), size, size)])
        matrices = link.curvature(z, of_shares, precision * (z - prior.mean))
        matrices.diagonal(0, 1, 2).add_(precision)
        factors[name] = factor = _inverse_root(matrices)
        if node in structure.parents or model.prevalence_effects:
            gains[name] = factor @ (factor.mT * precision[:, None])
            origins[name] = z - times(gains[name], prior.mean)
        if node in structure.parents:
            # With this latent integrated out, so much is known of its prior's mean.
            of_mean = torch.diag_embed(precision) - precision[..., None] * gains[name]
            logits = model.nodes[structure.parents[node]].present_logits()[node]
            below[structure.parents[node]].append((of_mean @ logits.T).mT @ logits.T)
    blocks = [factors[name] for name in latents]
    volume = torch.cat([block.diagonal(0, 1, 2) for block in blocks], 1).log().sum(1)
    return Frame(torch.cat(list(origins.values()), 1), blocks, volume, gains)


def by_differences(density: RowDensity, points: Tensor, last: Frame | None) -> Frame:
    """For any program, from one more gradient for each of a row's numbers."""
    axes = torch.eye(points.shape[1]).to(points)
    if last is None:
        factor = (_FIRST_SCALE * axes).expand(len(points), -1, -1)
        first = Frame(points, [factor], factor.diagonal(0, 1, 2).log().sum(1), {})
        last = by_differences(density, points, first)
    frame = last._replace(origin=points)
    slopes = density.slopes(frame, torch.zeros_like(points)).slopes
    moved = [density.slopes(frame, _PROBE * axis.expand_as(points)).slopes for axis in axes]
    matrices = ((slopes[..., None] - torch.stack(moved, 2)) / _PROBE).nan_to_num(0, 0, 0)
    curvatures, directions = torch.linalg.eigh((matrices + matrices.mT) / 2)
    # Far from a mode the density may bend the wrong way, or not at all.
    scales = curvatures.abs().rsqrt().clamp_max(_MOST_WIDENING)
    factor = frame.factors[0] @ (directions * scales[:, None]) @ directions.mT
    return frame._replace(factors=[factor], log_volume=frame.log_volume + scales.log().sum(1))


def towards_means(density: RowDensity, frame: Frame) -> Frame:
    """Move the graph's frame from the mode to about the mean.

    The data bounds a small share's logit more sharply from above than from below. To first order,
    the mean is the mode of a density in which each well-known category has half a token less.
    """
    found, shifts = density.run(frame.origin, frame.gains).sites, []
    nodes = {sites.latent(node): link for node, link in density.model.nodes.items()}
    for name, factor in zip(density.sizes, frame.factors, strict=True):
        known = 1 - factor.square().sum(2) / found[name]["fn"].variance
        slopes = nodes[name].slopes_of_tokens(found[name]["value"], -0.5 * known)
        shifts.append(times(factor.mT, slopes))
    return frame._replace(origin=frame.points(torch.cat(shifts, 1)))


def _inverse_root(matrices: Tensor) -> Tensor:
    """Upper triangular F, where `F F^T` is the inverse."""
    identity = torch.eye(matrices.shape[1]).to(matrices)
    lower, failures = torch.linalg.cholesky_ex(matrices)
    if failures.any():  # Rounding can spoil a very uneven matrix, whose diagonal must then do.
        roots = matrices.diagonal(0, 1, 2).abs().sqrt().diag_embed()
        lower = lower.where(failures[:, None, None] == 0, roots)
    return torch.linalg.solve_triangular(lower, identity, upper=False).mT
