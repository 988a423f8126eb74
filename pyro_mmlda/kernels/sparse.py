"""Differentiable products whose cost follows the non-zeros, on any device and every core."""

import warnings
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from pyro_mmlda.data.batch import Values
from pyro_mmlda.data.sparse_rows import SparseRows

_PIECE = 64


def matmul(x: Values, matrix: Tensor) -> Tensor:
    """`x @ matrix`, differentiable in `matrix`."""
    return _Matmul.apply(x, matrix) if isinstance(x, SparseRows) else x @ matrix


def transposed_matmul(x: Values, matrix: Tensor) -> Tensor:
    """`x.T @ matrix`, for use where no gradient is needed."""
    if isinstance(x, Tensor):
        return x.T @ matrix
    offsets, rows, positions = x.by_column()
    values = x.keep("by column", lambda x: x.values.index_select(0, positions))
    return _weighted_sums(offsets, rows, values, matrix)


def row_sums(x: SparseRows, values: Tensor) -> Tensor:
    """Sum one number per non-zero over each row."""
    return _weighted_sums(x.row_offsets, x.columns, values, values.new_ones(x.width, 1))[:, 0]


def row_frequencies(x: SparseRows) -> SparseRows:
    """Each row over its total, unless that is 0."""
    return x.with_values(x.values / row_sums(x, x.values).clamp_min(1e-30)[x.entry_rows()])


def mixture_log_kernel(x: SparseRows, proportions: Tensor, components: Tensor) -> Tensor:
    """`(x * log(proportions @ components)).sum(1)`, differentiable in the last two."""
    # PyTorch transposes a matrix on one thread, but a stack of them on all.
    return _MixtureLogKernel.apply(x, proportions, components.T[None].contiguous().squeeze(0))


def products_at(x: SparseRows, left: Tensor, right: Tensor) -> Tensor:
    """The entries of `left @ right.T` at the non-zeros of `x`."""
    return torch.ops.pyro_mmlda.products_at(x.row_offsets, x.columns, left, right)


class _Matmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: SparseRows, matrix: Tensor) -> Tensor:
        ctx.x = x
        return _weighted_sums(x.row_offsets, x.columns, x.values, matrix)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor]:
        return None, transposed_matmul(ctx.x, gradient)


class _MixtureLogKernel(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: SparseRows, proportions: Tensor, by_feature: Tensor) -> Tensor:
        probabilities = products_at(x, proportions, by_feature).add_(SMALLEST_PROBABILITY)
        ctx.x = x
        ctx.save_for_backward(proportions, by_feature, probabilities)
        return row_sums(x, x.values * probabilities.log())

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor, Tensor | None]:
        proportions, by_feature, probabilities = ctx.saved_tensors
        ratios = ctx.x.with_values(ctx.x.values / probabilities)
        gradient = gradient[:, None]
        return (
            None,
            gradient * matmul(ratios, by_feature),
            transposed_matmul(ratios, gradient * proportions) if ctx.needs_input_grad[2] else None,
        )


SMALLEST_PROBABILITY = 1e-20
"""Keeps a count divided by its probability finite in float32."""


def _weighted_sums(offsets: Tensor, indexes: Tensor, weights: Tensor, matrix: Tensor) -> Tensor:
    """For each run between two offsets, the weighted sum of the matrix's rows that it indexes."""
    # Detached and contiguous, the matrix takes embedding_bag's fast, forward-only route.
    add_up = partial(embedding_bag, mode="sum", include_last_offset=True)
    matrix = matrix.detach().contiguous()
    if matrix.is_cpu:
        return add_up(indexes, matrix, offsets, per_sample_weights=weights)
    # A GPU gives each run one thread, so a frequent column is summed in pieces first.
    count = partial(torch.arange, dtype=offsets.dtype, device=offsets.device)
    cuts = torch.cat([offsets, count(0, len(indexes), _PIECE)]).sort().values
    pieces = add_up(indexes, matrix, cuts, per_sample_weights=weights)
    return add_up(count(len(pieces)), pieces, torch.searchsorted(cuts, offsets).to(offsets))


def _products_at(offsets: Tensor, columns: Tensor, left: Tensor, right: Tensor) -> Tensor:
    shape = len(left), len(right)
    pattern = torch.sparse_csr_tensor(
        offsets, columns, left.new_zeros(len(columns)), shape, check_invariants=False
    )
    return torch.sparse.sampled_addmm(pattern, left.contiguous(), right.T, beta=0.0).values()


# PyTorch says once in a process that CSR is in beta. Silencing every call would not be thread-safe.
with warnings.catch_warnings(action="ignore", category=UserWarning), torch.device("cpu"):
    _products_at(torch.tensor([0, 1]), torch.tensor([0]), torch.ones(1, 1), torch.ones(1, 1))


# As one operator it hides its sparse tensors, which neither a tape nor the meta device can take.
_OPERATOR = "pyro_mmlda::products_at"
torch.library.define(_OPERATOR, "(Tensor offsets, Tensor columns, Tensor a, Tensor b) -> Tensor")
torch.library.impl(_OPERATOR, ["cpu", "cuda"], _products_at)
torch.library.register_fake(_OPERATOR, lambda _, columns, left, __: left.new_empty(columns.shape))
