"""Label-free clusters of rows, from which every fit starts.

The likelihood has many optima and SVI stays near the first it meets, so this decides the result.
"""

from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from pyro_mmlda.kernels.kmeans import find_centres
from pyro_mmlda.runtime.isolation import numpy_generator
from pyro_mmlda.start.views import View, embed, left_out_scores

_MAX_RANK = 128
_KMEANS_ROWS = 3000
_EM_STEPS = 10
_MAX_REPAIRS = 6
_REPAIR_SMOOTHING = 0.5
"""With less, merging two clusters of sparse rows would seem to cost nothing."""
_SPARE_SHARE = 0.25
"""A cluster may be redundant if its rows prefer it this much less than is usual."""
_CLEAR_RATIO = 15.0
"""How many times a split must gain what the merge that pays for it loses."""
_SMOOTHINGS = 0.1, 0.5, 2.0
"""Too little smoothing would count against small clusters, so each size takes its best."""


def cluster(views: list[View], n_clusters: int) -> Tensor:
    """One-hot (rows, clusters) memberships. Rows with nothing observed are all zero."""
    present = torch.stack([view.observed for view in views]).any(0)
    points = embed(views, min(3 * n_clusters + 1, _MAX_RANK))
    labels = _kmeans(points, present, n_clusters)
    members = refine(views, one_hot(labels, n_clusters) * present[:, None].float())
    for _ in range(_MAX_REPAIRS if 2 < n_clusters < present.sum() else 0):
        if (repaired := _repair(views, points, members)) is None:
            break
        members = refine(views, repaired)
    return members


def refine(views: list[View], members: Tensor, n_steps: int = _EM_STEPS) -> Tensor:
    """Hard EM in which a row does not count towards its own cluster, where it would stay stuck."""
    present = members.sum(1, keepdim=True)
    for _ in range(n_steps):
        scores = left_out_scores(views, members)
        moved = one_hot(scores.argmax(1), members.shape[1]) * present
        # The rows of a cluster that would vanish stay where they are.
        while (stays := members @ (moved.sum(0) == 0).float() > 0).any():
            moved[stays] = members[stays]
        n_moves = (moved != members).sum() / 2
        members = moved
        if n_moves <= len(members) / 500:
            break
    return members


def evidence(views: list[View], members: Tensor) -> float:
    """How well clusters predict rows that are left out of them, comparably across their number."""
    best = max(
        float(row_evidence(left_out_scores(views, members, smoothing), members).sum())
        for smoothing in _SMOOTHINGS
    )
    # Each row chose its cluster, which flatters the others' predictions of it a little.
    return best - 0.02 * float(members.sum()) * (members.shape[1] > 1)


def row_evidence(scores: Tensor, members: Tensor) -> Tensor:
    """Each row's log-likelihood under the mixture of clusters that the other rows make."""
    others = members.sum(0) - members
    log_shares = (others / others.sum(1, keepdim=True).clamp_min(1) + 1e-30).log()
    return (scores + log_shares).logsumexp(1).double() * members.sum(1)


def dissolve(scores: Tensor, members: Tensor, cluster: int) -> Tensor:
    """Empty a cluster, by giving its rows to their next best."""
    scores = scores.index_fill(1, torch.tensor(cluster), -torch.inf)
    moved = one_hot(scores.argmax(1), members.shape[1]).float()
    return torch.where(members[:, [cluster]] > 0, moved, members)


def _repair(views: list[View], points: Tensor, members: Tensor) -> Tensor | None:
    """Spend a nearly redundant cluster on splitting another, if that is clearly better.

    k-means would rather halve a large class than notice a small one. Close calls are left to it,
    since real classes are not multinomials and the likelihood judges them less well.
    """
    score = partial(left_out_scores, views, smoothing=_REPAIR_SMOOTHING)
    scores = score(members)
    best_two = scores.topk(2).values
    margins = (best_two[:, 0] - best_two[:, 1]) @ members
    spare = int(margins.argmin())
    if margins[spare] > _SPARE_SHARE * margins.mean():
        return None
    merged = dissolve(scores, members, spare)
    without = row_evidence(score(merged), merged)
    cost = (row_evidence(scores, members) - without).sum().clamp_min(1)
    halves = refine(views, _halve(points, merged), n_steps=3)
    gains = (row_evidence(score(halves), halves) - without) @ merged.double()
    parent = int(gains.argmax())
    if gains[parent] < _CLEAR_RATIO * cost:
        return None
    leaving = halves[:, members.shape[1] + parent] > 0
    merged[leaving] = torch.eye(members.shape[1])[spare]
    return merged


def _halve(points: Tensor, members: Tensor) -> Tensor:
    """Split every cluster by a 2-means that begins at its centre and its farthest point."""

    def centres(of: Tensor) -> Tensor:
        return of.T @ points / of.sum(0).clamp_min(1)[:, None]

    inner = centres(members)
    outer = points[(torch.cdist(points, inner) * members).argmax(0)]
    for _ in range(3):
        far = members * (torch.cdist(points, outer) < torch.cdist(points, inner))
        inner, outer = centres(members - far), centres(far)
    return torch.cat([members - far, far], 1)


def _kmeans(points: Tensor, present: Tensor, n_clusters: int) -> Tensor:
    candidates = points[present]
    chosen = candidates[torch.randperm(len(candidates))[: max(_KMEANS_ROWS, 30 * n_clusters)]]
    centres = find_centres(chosen.numpy(), min(n_clusters, len(chosen)), numpy_generator())
    return torch.cdist(points, torch.from_numpy(centres)).argmin(1)
