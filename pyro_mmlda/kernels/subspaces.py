"""Randomised PCA."""

from collections.abc import Callable

import torch
from torch import Tensor


def leading_subspace(times_gram: Callable[[Tensor], Tensor], basis: Tensor, n_steps: int) -> Tensor:
    """From a random (rows, rank) basis to nearly the span of a Gram matrix's top eigenvectors."""
    for _ in range(n_steps):
        basis = orthonormal(times_gram(basis))
    return basis


def orthonormal(basis: Tensor) -> Tensor:
    """Several times quicker than QR on a tall matrix. Directions that are not there become 0."""
    precise = basis.double()
    variances, rotation = torch.linalg.eigh(precise.T @ precise)
    scales = torch.where(variances > 1e-10 * variances[-1], variances.rsqrt(), 0.0)
    return basis @ (rotation * scales).to(basis.dtype)
