"""Rows as points, in few enough dimensions to cluster."""

import torch
from torch import Generator, Tensor
from torch.nn.functional import normalize, pad

from pyro_mmlda.data.batch import Values
from pyro_mmlda.kernels.sparse import matmul, transposed_matmul
from pyro_mmlda.kernels.subspaces import leading_subspace, orthonormal

MAX_RANK = 128
_POWER_STEPS = 4
_FEW_DIMENSIONS = 3.0


def principal_components(
    x: Values, observed: Tensor, rank: int, generator: Generator, design: Tensor | None = None
) -> Tensor:
    """(rows, at most `rank`) scores, the largest first, and 0 where a row is not observed.

    With a `design`, centring also removes whatever its columns explain.
    """
    rows = observed[:, None].float()
    known = orthonormal(rows if design is None else rows * design)

    def times_gram(basis: Tensor) -> Tensor:
        image = matmul(x, transposed_matmul(x, basis - known @ (known.T @ basis)))
        return image - known @ (known.T @ image)

    width = min(rank + 8, *x.shape)
    noise = torch.randn(len(rows), width, generator=generator).to(rows)
    basis = leading_subspace(times_gram, noise, _POWER_STEPS if width < min(x.shape) else 2)
    variances, rotation = torch.linalg.eigh(basis.T @ times_gram(basis))
    # Directions that are not there would later be scaled up to noise.
    n_kept = max(1, min(rank, int((variances > 1e-5 * variances[-1]).sum())))
    return (basis @ (rotation * variances.clamp_min(0).sqrt())[:, -n_kept:]).flip(1)


def directions(points: Tensor) -> Tensor:
    """Points of unit length, whose products say how alike two rows are.

    In many dimensions a row's length is mostly noise, but in few it is the row's place. So they
    are first lifted along a new axis, the further the fewer they fill, which keeps distances.
    """
    variances = points.square().mean(0) + 1e-30
    shares = variances / variances.sum()
    lift = (variances.sum() * (_FEW_DIMENSIONS * shares.square().sum()) ** 3).sqrt()
    return normalize(pad(points, (0, 1), value=float(lift)), eps=1e-30)
