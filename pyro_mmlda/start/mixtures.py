"""Clusters as the likelihood sees them: each row is judged by the other rows' clusters."""

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from pyro_mmlda.start.one_hot import hardened
from pyro_mmlda.start.views import Reals, Scorer, View, joint_scorer

_EM_STEPS = 10
_SMOOTHINGS = 0.1, 0.5, 2.0
"""Too little smoothing would count against small clusters, so each partition takes its best."""


def refine(views: list[View], members: Tensor, n_steps: int = _EM_STEPS) -> Tensor:
    """Hard EM in which a row does not count towards its own cluster, where it would stay stuck."""
    present = members.sum(1, keepdim=True)
    for _ in range(n_steps):
        moved = hardened(_log_joint(views, members)) * present
        # The rows of a cluster that would vanish stay where they are.
        while (stays := members @ (moved.sum(0) == 0).float() > 0).any():
            moved[stays] = members[stays]
        n_moves = (moved != members).sum() / 2
        members = moved
        if n_moves <= len(members) / 500:
            break
    return members


def prune(views: list[View], members: Tensor, n_clusters: int) -> Tensor:
    """Drop clusters one at a time, with EM between."""
    while members.shape[1] > n_clusters:
        members = drop_one(views, refine(views, members, n_steps=2))
    return members


def drop_one(views: list[View], members: Tensor) -> Tensor:
    """Give away the rows of the cluster that the others would replace best."""
    joint, size = _log_joint(views, members), members.shape[1]
    lost = -members.sum(1) @ (1 - joint.double().softmax(1)).clamp_min(1e-12).log().float()
    # That saturates where rows are long, so the margins themselves count too.
    best, second = joint.topk(2).values.T
    lost = lost.maximum((best - second) * members.sum(1) @ hardened(joint))
    freed = -members.sum() * (1 - members.sum(0) / members.sum()).clamp_min(1e-30).log()
    others = torch.arange(size, device=members.device) != (lost - freed).argmin()
    moved = hardened(joint[:, others])
    return torch.where(members[:, ~others] > 0, moved, members[:, others])


def split_one(views: list[View], members: Tensor, halves: Tensor) -> Tensor:
    """Split the cluster that gains most by it. `halves` are the first of all, then the second."""
    size, allowed = members.shape[1], members.repeat(1, 2) > 0
    for _ in range(3):
        joint = _log_joint(views, halves)
        halves = hardened(joint.where(allowed, -torch.inf)) * allowed
    gains = _log_joint(views, halves).logsumexp(1) - _log_joint(views, members).logsumexp(1)
    parent = (gains @ members).argmax()
    leaving = halves[:, size + parent, None]
    return torch.cat([members * (1 - leaving), leaving], 1)


def seed_one(views: list[View], members: Tensor) -> Tensor:
    """A new cluster: the row that gains least from the present ones, and any that prefer it."""
    whole = members.sum(1, keepdim=True)
    gains = _log_joint(views, members).logsumexp(1) - _log_joint(views, whole)[:, 0]
    seed = one_hot(gains.where(members @ members.sum(0) > 1, torch.inf).argmin(), len(members))
    seeded = torch.cat([members * (1 - seed[:, None]), seed[:, None]], 1)
    joining = refine(views, seeded, n_steps=1)[:, -1:].maximum(seed[:, None])
    return torch.cat([members * (1 - joining), joining], 1)


def evidence(views: list[View], members: Tensor) -> float:
    """How well clusters predict rows that are left out of them, comparably across their number."""
    smoothings = _SMOOTHINGS if not all(isinstance(v, Reals) for v in views) else _SMOOTHINGS[:1]
    joint = map(_with_shares(views, members), smoothings)
    best = max(float(scores.logsumexp(1).double() @ members.sum(1).double()) for scores in joint)
    # Each row chose its cluster, which flatters the others' predictions of it a little.
    return best - 0.02 * float(members.sum()) * (members.shape[1] > 1)


def _log_joint(views: list[View], members: Tensor) -> Tensor:
    return _with_shares(views, members)(_SMOOTHINGS[0])


def _with_shares(views: list[View], members: Tensor) -> Scorer:
    """The scores, plus the logarithm of each cluster's share of the other rows."""
    scores, sizes = joint_scorer(views, members), members.sum(0)
    # Two logarithms for each cluster serve all rows, since that of 0 is slow.
    of_others, of_own = (x.clamp_min(0).log().clamp_min(-1e4) for x in (sizes, sizes - 1))
    log_totals = (sizes.sum() - members.sum(1, keepdim=True)).clamp_min(1).log()
    log_shares = of_own.where(members > 0, of_others).sub_(log_totals)
    return lambda smoothing: scores(smoothing) + log_shares
