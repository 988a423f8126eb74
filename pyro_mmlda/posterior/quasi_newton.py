"""L-BFGS for a loss whose slopes are much more exact than its values.

SciPy's line search compares values, and gives up on such a loss long before its minimum.
"""

from collections import deque
from collections.abc import Callable

import torch
from torch import Tensor

from pyro_mmlda.runtime import interrupts

_MEMORY = 30
_OVERSHOOT = 0.8
"""A step is taken back if its end rises this steeply, as a share of how its beginning fell."""
_LEAST_GAIN = 0.2


def descend(
    loss_and_slopes: Callable[[Tensor], tuple[float, Tensor]],
    point: Tensor,
    n_calls: int,
    noise: float,
) -> Tensor:
    """The coordinates should have a curvature of about 1. `noise` is how far the values may err."""
    pairs: deque[tuple[Tensor, Tensor]] = deque(maxlen=_MEMORY)
    (loss, slopes), length, gains = loss_and_slopes(point), 0.5, deque([torch.inf], maxlen=5)
    for _ in range(n_calls - 1):
        if interrupts.is_requested() or sum(gains) < _LEAST_GAIN:
            break
        step = -length * _newton_step(slopes, pairs)
        new_loss, new_slopes = loss_and_slopes(point + step)
        before, after = float(step @ slopes), float(step @ new_slopes)
        if new_loss < loss + noise and after < -_OVERSHOOT * before:
            if after > 0.95 * before:
                pairs.append((step, new_slopes - slopes))
            point, loss, slopes = point + step, new_loss, new_slopes
            length = 2 * length if after <= 0.95 * before else min(1.0, 2 * length)
            gains.append(-before / 2)
        else:
            length *= 0.3
    return point


def _newton_step(slopes: Tensor, pairs: deque[tuple[Tensor, Tensor]]) -> Tensor:
    """The inverse curvature times the slopes, as earlier steps and their changes of slope imply."""
    shares = []
    for step, change in reversed(pairs):
        shares.append(step @ slopes / (step @ change))
        slopes = slopes - shares[-1] * change
    if pairs:
        step, change = pairs[-1]
        slopes = slopes * (step @ change / (change @ change))
    for (step, change), share in zip(pairs, reversed(shares), strict=True):
        slopes = slopes + (share - change @ slopes / (step @ change)) * step
    return slopes
