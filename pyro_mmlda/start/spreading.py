"""From the labels of a few rows to a label for every row.

The labels are regressed on the rows by a Gaussian process, whose covariance is a weighted sum over
the rows' aspects. The weights maximise the labels' marginal likelihood, so nothing is set by hand.
"""

from typing import NamedTuple

import torch
from torch import Generator, Tensor

from pyro_mmlda.data.sample import draw_from_each
from pyro_mmlda.start.aspects import Aspect
from pyro_mmlda.start.embedding import MAX_RANK, principal_components
from pyro_mmlda.start.one_hot import hardened

_MOST_WEIGHING_ROWS = 600
"""Each step of the weighing inverts a matrix of so many labelled rows."""
_WEIGHING_STEPS = 12
_PRIOR_NOISE, _PRIOR_STRENGTH = 0.1, 3.0
_ROUNDS, _SHARPNESS, _RIDGE = 3, 3.0, 0.1


class Spread(NamedTuple):
    members: Tensor
    """One-hot (rows, labels), with zeros in the rows that have nothing observed."""
    says: list[float]
    """How much each view tells of the labels. They sum to 1."""


def spread_labels(
    aspects: list[Aspect], given: Tensor, present: Tensor, generator: Generator
) -> Spread:
    """`given` is one-hot (rows, labels), with zeros in the rows that have no label."""
    labelled = given.any(1)
    codes = given.argmax(1).where(labelled, -1).numpy(force=True)
    some = torch.from_numpy(draw_from_each(codes, _MOST_WEIGHING_ROWS, generator)).to(given.device)
    weights, coefficients = _weigh(aspects, some, given[some])
    says = weights @ torch.stack([aspect.shares for aspect in aspects])
    members = given
    if (present & ~labelled).any():
        points = torch.cat([a.points * w.sqrt() for a, w in zip(aspects, weights, strict=True)], 1)
        scores = points @ (points[some].T @ coefficients) + coefficients.sum(0)
        points = principal_components(points, present, 2 * MAX_RANK, generator)
        scores[present] = _self_trained(points[present], scores[present], given[present])
        guessed = hardened(scores) * present[:, None]
        members = given.where(labelled[:, None], guessed)
    return Spread(members, (says / says.sum()).tolist())


def _weigh(aspects: list[Aspect], rows: Tensor, given: Tensor) -> tuple[Tensor, Tensor]:
    """The aspects' weights, and the process's (rows, labels) coefficients under them.

    Each step scales a weight by how much its aspect explains, over how much it would by chance.
    """
    grams = [aspect.points[rows] @ aspect.points[rows].T for aspect in aspects]
    covariances = torch.stack([*grams, torch.eye(len(rows)).to(given)]).double()
    targets = (given - given.mean(0)).double()
    targets /= targets.square().mean().sqrt().clamp_min(1e-9)
    weights = prior = targets.new_tensor([*(aspect.prior for aspect in aspects), _PRIOR_NOISE])

    def precision_under(weights: Tensor) -> Tensor:
        # The constant lets each label have a mean of its own.
        return torch.linalg.inv(torch.tensordot(weights, covariances, 1) + 1)

    for _ in range(_WEIGHING_STEPS):
        precision = precision_under(weights)
        coefficients = precision @ targets
        explained = weights * torch.tensordot(covariances, coefficients @ coefficients.T)
        by_chance = weights * torch.tensordot(covariances, precision) * given.shape[1]
        ratios = (explained + _PRIOR_STRENGTH) / (by_chance + _PRIOR_STRENGTH * weights / prior)
        weights = weights * ratios.sqrt()
    return weights[:-1].to(given), (precision_under(weights) @ targets).to(given)


def _self_trained(points: Tensor, scores: Tensor, given: Tensor) -> Tensor:
    """Ridge regression on its own guesses, which together count as much as the labelled rows."""
    labelled = given.any(1, keepdim=True)
    weights = torch.where(labelled, 1.0, (labelled.sum() / (~labelled).sum()).clamp_max(1))

    def mean(x: Tensor) -> Tensor:
        return (x * weights).sum(0) / weights.sum()

    points = (points - mean(points)) / points.square().sum(1).mean().sqrt().clamp_min(1e-30)
    gram = points.T @ (points * weights) + _RIDGE * torch.eye(points.shape[1]).to(points)
    for _ in range(_ROUNDS):
        guesses = (_SHARPNESS * scores / scores.std(correction=0).clamp_min(1e-30)).softmax(1)
        targets = given.where(labelled, guesses)
        scores = mean(targets) + points @ torch.linalg.solve(gram, points.T @ (targets * weights))
    return scores
