"""Bases for the subspaces that randomised decompositions find."""

import torch
from torch import Tensor


def orthonormal(basis: Tensor) -> Tensor:
    """Several times quicker than QR on a tall matrix. Directions that are not there become 0."""
    precise = basis.double()
    variances, rotation = torch.linalg.eigh(precise.T @ precise)
    scales = torch.where(variances > 1e-10 * variances[-1], variances.rsqrt(), 0.0)
    return basis @ (rotation * scales).to(basis.dtype)
