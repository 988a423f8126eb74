"""Between a number for each row and one-hot memberships, several times quicker than PyTorch."""

import torch
from torch import Tensor


def largest(scores: Tensor) -> Tensor:
    """`scores.argmax(1)`, which on a CPU only NumPy does with vector instructions."""
    return torch.from_numpy(scores.numpy().argmax(1)) if scores.is_cpu else scores.argmax(1)


def as_members(own: Tensor, n_clusters: int) -> Tensor:
    return torch.zeros(len(own), n_clusters, device=own.device).scatter_(1, own[:, None], 1.0)


def hardened(scores: Tensor) -> Tensor:
    """One-hot: each row's largest."""
    return as_members(largest(scores), scores.shape[1])
