"""The two objectives of Iwase and Nakayama, as differentiable functions of a batch."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from pyro_mmlda.cca.solutions import DCCASolution, GCCASolution
from pyro_mmlda.data.checks import positive_integer


def gcca_objective(
    views: Sequence[Tensor],
    n_components: int,
    *,
    ridge: float = 0.0,
    weights: Sequence[float] | None = None,
    observed: Tensor | None = None,
) -> Tensor:
    """Carroll's criterion S (eq. 18) of (rows, outputs) views: to be maximised.

    S lies between 0 and `n_components * sum(weights)`, which it reaches when all views agree.
    `ridge` is added to each view's variances, and a weight of 0 drops a view. `observed` is a
    boolean (rows, views) mask; missing rows may hold anything, and get a gradient of 0.

    >>> view = torch.tensor([[1.0, 0.0], [0.0, 2.0], [3.0, 1.0], [1.0, 5.0]])
    >>> round(float(gcca_objective([view, 2 * view, view + 1], 2)), 3)
    6.0
    """
    weights = check_weights(weights, len(views))
    kept = [position for position, weight in enumerate(weights) if weight]
    _check_views([views[m] for m in kept], n_components, ridge)
    if observed is not None:
        observed = _check_mask(observed, views)[:, kept]
    # The dropped views stay in the graph, so that their gradient is 0 rather than absent.
    dropped = [view[:0].sum() for view, weight in zip(views, weights, strict=True) if not weight]
    total = _SumOfValues.apply(
        lambda live: GCCASolution(live, n_components, ridge, [weights[m] for m in kept], observed),
        *(views[m] for m in kept),
    )
    return sum(dropped, total)


def dcca_objective(views: Sequence[Tensor], n_components: int, *, ridge: float = 0.0) -> Tensor:
    """The sum of two (rows, outputs) views' top canonical correlations (eq. 11): to be maximised.

    >>> view = torch.tensor([[1.0, 0.0], [0.0, 2.0], [3.0, 1.0], [1.0, 5.0]])
    >>> round(float(dcca_objective([view, -view], 2)), 3)
    2.0
    """
    if len(views) != 2:
        raise ValueError(f"DCCA takes exactly 2 views, not {len(views)}. GCCA takes more.")
    _check_views(views, n_components, ridge)
    return _SumOfValues.apply(lambda both: DCCASolution(both, n_components, ridge), *views)


class _SumOfValues(torch.autograd.Function):
    """Autograd through a decomposition divides by eigenvalue gaps. The closed forms do not."""

    @staticmethod
    def forward(ctx: Any, solve: Callable[[Sequence[Tensor]], Any], *views: Tensor) -> Tensor:
        with torch.autocast(views[0].device.type, enabled=False):
            ctx.solution = solve(views)
        return ctx.solution.values.sum().to(views[0].dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        return None, *(gradient.mul_(upstream) for gradient in ctx.solution.gradients())


def check_weights(weights: Sequence[float] | None, n_views: int) -> list[float]:
    """One weight for each view, of which at least two are positive."""
    checked = [1.0] * n_views if weights is None else [float(weight) for weight in weights]
    if len(checked) != n_views or not all(0 <= weight < math.inf for weight in checked):
        raise ValueError(f"weights must be {n_views} finite numbers from 0, not {checked}.")
    if (n_live := sum(weight > 0 for weight in checked)) < 2:
        raise ValueError(f"CCA needs at least 2 views with a positive weight, not {n_live}.")
    return checked


def check_ridge(ridge: Any) -> None:
    if isinstance(ridge, str) or not 0 <= ridge < math.inf:
        raise ValueError(f"ridge must be finite and at least 0, not {ridge!r}.")


def _check_views(views: Sequence[Tensor], n_components: int, ridge: float) -> None:
    check_ridge(ridge)
    positive_integer("n_components", n_components)
    if not all(isinstance(view, Tensor) and view.is_floating_point() for view in views):
        raise TypeError(
            "Each view must be a floating-point tensor. Use torch.as_tensor(x).float()."
        )
    shapes = [tuple(view.shape) for view in views]
    if any(len(shape) != 2 or shape[0] != shapes[0][0] for shape in shapes):
        raise ValueError(f"The views must be (rows, outputs) with equal row counts, not {shapes}.")
    n_rows, narrowest = shapes[0][0], min(shape[1] for shape in shapes)
    if n_components > narrowest:
        raise ValueError(
            f"n_components={n_components} exceeds the narrowest view's {narrowest} columns."
        )
    if n_rows <= n_components:
        raise ValueError(
            f"{n_components} components need at least {n_components + 1} rows, not {n_rows}."
        )


def _check_mask(observed: Any, views: Sequence[Tensor]) -> Tensor:
    mask, shape = torch.as_tensor(observed, device=views[0].device), (len(views[0]), len(views))
    if mask.dtype != torch.bool or mask.shape != shape:
        raise ValueError(
            f"observed must be booleans of shape {shape}, one per row and view, "
            f"not {mask.dtype} of shape {tuple(mask.shape)}."
        )
    return mask
