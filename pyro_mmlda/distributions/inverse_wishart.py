"""The inverse Wishart distribution, over the Cholesky factor of a covariance.

In single precision a thin covariance may cease to be positive definite, but its factor stays valid.
"""

import math
from typing import Any, ClassVar

import torch
from pyro.distributions import Chi2, Gamma, TorchDistribution, TransformedDistribution, constraints
from torch import Tensor
from torch.distributions import PowerTransform, Transform, biject_to, transform_to


class _CholeskyFactor(constraints.Constraint):
    """PyTorch's `lower_cholesky` lacks the bijection that NUTS and automatic guides need."""

    event_dim = 2

    def check(self, value: Tensor) -> Tensor:
        return constraints.lower_cholesky.check(value)


class _FillFactor(Transform):
    """From the lower triangle's entries, with logarithms on the diagonal."""

    domain = constraints.real_vector
    codomain = _CholeskyFactor()
    bijective = True

    def _call(self, x: Tensor) -> Tensor:
        square = x.new_zeros(self.forward_shape(x.shape))
        rows, columns = torch.tril_indices(*square.shape[-2:])
        square[..., rows, columns] = x
        return square.tril(-1) + torch.diag_embed(_diagonal(square).exp())

    def _inverse(self, y: Tensor) -> Tensor:
        rows, columns = torch.tril_indices(*y.shape[-2:])
        return (y.tril(-1) + torch.diag_embed(_diagonal(y).log()))[..., rows, columns]

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return _diagonal(y).log().sum(-1)

    def forward_shape(self, shape: Any) -> torch.Size:
        width = math.isqrt(2 * shape[-1])
        return torch.Size([*shape[:-1], width, width])

    def inverse_shape(self, shape: Any) -> torch.Size:
        return torch.Size([*shape[:-2], math.comb(shape[-1] + 1, 2)])


for _registry in biject_to, transform_to:
    _registry.register(_CholeskyFactor, lambda _: _FillFactor())


class InverseWishartFactor(TorchDistribution):
    """That of F, where `F F^T ~ InverseWishart(freedom, scale_factor scale_factor^T)`."""

    arg_constraints: ClassVar[dict[str, Any]] = {}
    support = _CholeskyFactor()

    def __init__(self, freedom: Tensor, scale_factor: Tensor) -> None:
        self.freedom, self.scale_factor = freedom.expand(scale_factor.shape[:-2]), scale_factor
        super().__init__(self.freedom.shape, scale_factor.shape[-2:], validate_args=False)

    def log_prob(self, value: Tensor) -> Tensor:
        width, half = self.event_shape[0], self.freedom / 2
        ratio = torch.linalg.solve_triangular(value, self.scale_factor, upper=False)
        # The density's power of each diagonal entry, less that of the Jacobian of F F^T.
        powers = self.freedom[..., None] + torch.arange(1, width + 1).to(value)
        return (
            self.freedom * _diagonal(self.scale_factor).log().sum(-1)
            - (powers * _diagonal(value).log()).sum(-1)
            - 0.5 * ratio.square().sum((-2, -1))
            - width * (half - 1) * math.log(2)
            - torch.mvlgamma(half, width)
        )

    def sample(self, sample_shape: Any = ()) -> Tensor:
        squares = Chi2(self.bartlett_freedoms()).sample(sample_shape)
        return self.from_noise(squares, squares.new_empty(self.shape(sample_shape)).normal_())

    def bartlett_freedoms(self) -> Tensor:
        """(..., features): the degrees of freedom of the chi-squares that `from_noise` takes."""
        return self.freedom[..., None] + torch.arange(1 - self.event_shape[0], 1).to(self.freedom)

    def from_noise(self, chi_squares: Tensor, standard_normals: Tensor) -> Tensor:
        """A draw by Bartlett's decomposition, from the random numbers of any generator."""
        root = standard_normals.tril(-1) + torch.diag_embed(chi_squares.sqrt())
        return torch.linalg.solve_triangular(root, self.scale_factor, upper=False, left=False)


def scale_prior(factors: Tensor, n_rows: int) -> TorchDistribution:
    """Over all categories' Cholesky factors or deviations, as if so many rows had these."""
    if factors.dim() == 3:
        freedom = factors.new_tensor(n_rows + factors.shape[-1] + 1)
        return InverseWishartFactor(freedom, factors * n_rows**0.5).to_event(1)
    precisions = Gamma(n_rows / 2 + 1, n_rows * factors.square() / 2)
    to_deviations = PowerTransform(factors.new_tensor(-0.5))
    return TransformedDistribution(precisions, [to_deviations]).to_event(2)


def _diagonal(matrices: Tensor) -> Tensor:
    return matrices.diagonal(0, -2, -1)
