"""What rows tell of the parameters that they share, once their own latents are integrated out.

It is Fisher's information, the mean outer product of a row's score, over rows that are drawn from
the fitted model. So it needs no training rows, and costs a fit nothing.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import reduce
from typing import Any, NamedTuple

import torch
from pyro import poutine
from torch import Tensor, nn

from pyro_mmlda.data.batch import Batch, Values, inference_rows
from pyro_mmlda.data.slices import even_slices
from pyro_mmlda.data.sparse_rows import SparseRows
from pyro_mmlda.models import sites
from pyro_mmlda.models.deep import DeepModel
from pyro_mmlda.models.effects import PrevalenceEffects
from pyro_mmlda.models.traces import random_sites
from pyro_mmlda.posterior.row_density import RowDensity, Run, Tensors
from pyro_mmlda.posterior.rows import RowPosteriors

_N_DRAWS = 16
_LEAST_ROWS, _ROWS_FOR_EACH_ENTRY, _LARGEST_MATRIX = 1000, 8, 500
_MIXING = ""


class Experience(NamedTuple):
    """How much a fit has seen. Each dict is by modality."""

    n_rows: int
    n_observed: Mapping[str, int]
    lengths: Mapping[str, float]
    """The mean total of a row."""
    weights: Mapping[str, float]

    def token_weight(self, modality: str, kind: str) -> float:
        """The weighted tokens in a row that has the modality. A real vector is one."""
        return self.weights[modality] * (self.lengths[modality] if kind == "tokens" else 1)


class Information(NamedTuple):
    """That of all training rows. A large matrix is replaced by its diagonal."""

    shares: Tensors
    """For each node, the (rows, size) posterior mean proportions of the drawn rows."""
    of_mixing: Tensor
    """About the entries of the `Mixing` matrices, one after another."""
    of_content: Tensors
    """By site, about each feature's shift by covariates of content."""


class Mixing(NamedTuple):
    """Small matrices that the rows' latents can make up for, and that are therefore ill known."""

    links: Mapping[str, str]
    """The children, with their parents, whose B is among them."""
    leaks: list[str]
    """The concepts in which category j may take on a share E_jk of category k's features."""
    prevalence: PrevalenceEffects | None
    """The last of them has the moves of its weights."""

    def shapes(self, sizes: Mapping[str, int]) -> list[tuple[int, int]]:
        found = [(sizes[parent], sizes[child]) for child, parent in self.links.items()]
        found += [(sizes[concept], sizes[concept]) for concept in self.leaks]
        if self.prevalence:
            found.append((len(self.prevalence.contrasts()[0]), self.prevalence.weight.shape[1]))
        return found


@torch.no_grad()
def simulated_information(
    model: DeepModel,
    blank_batch: Callable[[int], Batch],
    shared: Tensors,
    experience: Experience,
    mixing: Mixing,
) -> Information:
    """`shared` has the values of any latents that a variant's rows share."""
    structure = model.structure
    n_entries = sum(map(math.prod, mixing.shapes(structure.sizes)))
    is_full = n_entries <= _LARGEST_MATRIX
    n_rows = max(_LEAST_ROWS, _ROWS_FOR_EACH_ENTRY * n_entries * is_full)
    shares: dict[str, list[Tensor]] = {node: [] for node in structure.sizes}
    totals: dict[str, Any] = defaultdict(float)
    for part in even_slices(slice(0, n_rows), inference_rows(sum(structure.widths.values()))):
        batch, latents = _simulate(model, blank_batch(part.stop - part.start), shared, experience)
        for rows in RowPosteriors.in_turns(model, batch, latents, shared):
            means = _mean_scores(rows, mixing)
            for node, found in shares.items():
                found.append(means.pop(sites.proportions(node)).float())
            for name, x in means.items():
                x = x.double()
                totals[name] += x.T @ x if is_full and name == _MIXING else x.square().sum(0)
    scaled = {name: x * (experience.n_rows / n_rows) for name, x in totals.items()}
    of_mixing = scaled.pop(_MIXING)
    return Information({node: torch.cat(x) for node, x in shares.items()}, of_mixing, scaled)


def _simulate(
    model: DeepModel, blank: Batch, shared: Tensors, experience: Experience
) -> tuple[Batch, Tensors]:
    """Rows that are as long, as weighty and as often missing as the training rows were."""
    totals, weights = {}, dict(experience.weights)
    for name, likelihood in model.likelihoods.items():
        length = experience.lengths[name]
        if likelihood.kind == "tokens":
            tokens = experience.token_weight(name, "tokens")
            length = max(1.0, tokens)
            weights[name] = tokens / length
        totals[name] = length * blank.totals[name]
    batch = replace(blank, totals=totals, weights=weights)
    if model.prevalence_effects:
        batch.covariates.update(model.prevalence_effects.drawn_covariates(len(batch)))
    found = random_sites(poutine.trace(poutine.condition(model, shared)).get_trace(batch))
    values: dict[str, Values] = {}
    observed = {}
    for name, likelihood in model.likelihoods.items():
        observed[name] = torch.rand(len(batch)) < experience.n_observed[name] / experience.n_rows
        x = found.pop(sites.observation(name))["value"] * observed[name][:, None]
        values[name] = SparseRows.of(x.numpy()) if likelihood.kind == "tokens" else x
        totals[name] = totals[name] * observed[name] if likelihood.kind == "tokens" else x.sum(1)
    return replace(batch, values=values, observed=observed), RowDensity.numbers_of(found)


def _mean_scores(rows: RowPosteriors, mixing: Mixing) -> Tensors:
    """The slope of a row's evidence is the posterior mean of its joint density's slope."""
    means: dict[str, Any] = defaultdict(float)
    for run, share in rows.proposals(_N_DRAWS).weighted():
        for name, score in _scores(rows.density, run, mixing).items():
            means[name] += share * score.detach()
    return dict(means)


def _scores(density: RowDensity, run: Run, mixing: Mixing) -> Tensors:
    """Each row's proportions and slopes, at one draw of its latents."""
    model, structure = density.model, density.model.structure
    found, points = run.sites, run.numbers
    slopes = _slopes_of_parts(density, points) if mixing.leaks or model.effects() else {}
    names = {node: sites.proportions(node) for node in structure.sizes}
    theta = {node: found[name]["value"] for node, name in names.items()}
    matrices = [points.new_zeros(len(points), 0, 0)]
    for child, parent in mixing.links.items():
        site = found[sites.latent(child)]
        pull = (site["value"] - site["fn"].mean) / site["fn"].variance
        matrices.append(theta[parent][:, :, None] * pull[:, None])
    for concept in mixing.leaks:
        slope = reduce(
            torch.add, (slopes[model.likelihoods[m]] for m in structure.members[concept])
        )
        matrices.append(theta[concept][:, :, None] * (slope[:, None] - slope[:, :, None]))
    if effects := model.prevalence_effects:
        design = effects.design(density.batch)[:, :-1] @ effects.contrasts()[1]
        matrices.append(design[:, :, None] * slopes[effects][:, None])
    scores = {x.site: slopes[x] for modality, x in model.effects().items() if modality is not None}
    scores[_MIXING] = torch.cat([matrix.flatten(1) for matrix in matrices], 1)
    return scores | {name: theta[node] for node, name in names.items()}


def _slopes_of_parts(density: RowDensity, points: Tensor) -> dict[nn.Module, Tensor]:
    """Each row's slopes in what effects give and in what likelihoods take."""
    nudges: dict[nn.Module, Tensor] = {}

    def nudged(part: nn.Module, x: Tensor) -> Tensor:
        zeros = x.new_zeros(len(points), x.shape[-1], requires_grad=True)
        return x + nudges.setdefault(part, zeros)

    with ExitStack() as hooks, torch.enable_grad():
        for effects in density.model.effects().values():
            hooks.enter_context(effects.register_forward_hook(lambda part, _, x: nudged(part, x)))
        for _, likelihood in density.model.likelihoods.items():
            hook = likelihood.register_forward_pre_hook(lambda p, x: (nudged(p, x[0]), *x[1:]))
            hooks.enter_context(hook)
        run = density.run(points, {})
        slopes = torch.autograd.grad(
            run.log_density().sum(), [*nudges.values()], materialize_grads=True
        )
    return dict(zip(nudges, slopes, strict=True))
