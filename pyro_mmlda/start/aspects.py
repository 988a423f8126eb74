"""Several ways in which rows may be alike, for labels to choose among."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

from pyro_mmlda.start.clustering import Clustering
from pyro_mmlda.start.embedding import directions
from pyro_mmlda.start.neighbours import Neighbours

_QUIETEST = 0.1
"""Of the mean variance. Components below it stay small, since they are mostly noise."""
_SMOOTHING_STEPS = 3
_USUAL_SHARE = 0.5
"""Until the labels say otherwise, they are as likely as not to follow the loudest clusters."""


class Aspect(NamedTuple):
    points: Tensor
    """Centred, with a total variance of 1, and 0 in the rows that lack it."""
    shares: Tensor
    """How much of it comes from each view."""
    prior: float
    """The share of the labels' variance that it is expected to explain."""


def aspects_of(rows: Clustering, n_classes: int) -> list[Aspect]:
    """The space in which clusters are sought, and three of each view's own."""
    says = rows.points.new_tensor(rows.says)
    own_share = (1 - _USUAL_SHARE) / (3 * len(says))
    found = [Aspect(_standardised(rows.smoothed(n_classes), rows.embedded), says, _USUAL_SHARE)]
    each_alone = torch.eye(len(says)).to(says)
    for view, points, alone in zip(rows.views, rows.own_points, each_alone, strict=True):
        for space in _spaces(points, view.embedded, rows):
            found.append(Aspect(_standardised(space, view.embedded), alone, own_share))
    return found


def _spaces(points: Tensor, seen: Tensor, rows: Clustering) -> Iterator[Tensor]:
    yield directions(points)
    # Classes that are not the loudest clusters lie along quiet components, so all are made equal.
    variances = points.square().mean(0)
    level = directions(points / (variances + _QUIETEST * variances.mean() + 1e-30).sqrt())
    yield level
    graph = Neighbours.of([(level, seen, 1.0)], rows.generator)
    yield normalize(graph.smooth(level, _SMOOTHING_STEPS))


def _standardised(points: Tensor, seen: Tensor) -> Tensor:
    centred = (points - points[seen].mean(0)).where(seen[:, None], 0)
    # The points have unit length, so a spread below this floor is only rounding.
    return centred / centred[seen].square().sum(1).mean().sqrt().nan_to_num().clamp_min(1e-3)
