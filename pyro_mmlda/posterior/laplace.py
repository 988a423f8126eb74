"""Each row's posterior by Laplace's method: a mode, and the curvature about it."""

from collections.abc import Callable
from typing import TypeAlias

import torch
from torch import Tensor

from pyro_mmlda.posterior.row_density import Frame, RowDensity

Reframe: TypeAlias = Callable[[RowDensity, Tensor, Frame | None], Frame]
"""Gives a frame about (rows, numbers) points, with the help of the last one."""

_MOST_STEPS = 30
_STEP_LENGTHS = 1.0, 0.3, 0.08, 0.01


@torch.no_grad()
def find_modes(density: RowDensity, points: Tensor, reframe: Reframe, least_gain: float) -> Frame:
    """Newton's method from (rows, numbers) points.

    Each row stops with the first step that gains less than `least_gain` nats for each number.
    """
    found, rows = reframe(density, points, None), torch.arange(len(points), device=points.device)
    frame = found
    for _ in range(_MOST_STEPS):
        _, _, log_density, step = density.slopes(frame, torch.zeros_like(frame.origin))
        # In the frame's units the curvature is 1, so the gradient is Newton's step.
        is_near = step.square().mean(1) < 2 * least_gain
        points, has_risen = _line_search(density, frame, step, log_density[:, 0], is_near)
        found.origin[rows[is_near]] = frame.points(step)[is_near]
        going = has_risen.nonzero()[:, 0]
        if not len(going):
            break
        rows, density = rows[going], density.select(going)
        frame = reframe(density, points[going], frame.select(going))
        found.overwrite(rows, frame)
    return found


def _line_search(
    density: RowDensity, frame: Frame, step: Tensor, least: Tensor, is_done: Tensor
) -> tuple[Tensor, Tensor]:
    """Each row's point at the longest step that raises its density, and whether there is one."""
    points, has_risen = torch.empty_like(step), torch.zeros_like(is_done)
    rows = (~is_done).nonzero()[:, 0]
    for length in _STEP_LENGTHS:
        if not len(rows):
            break
        own, move = frame.select(rows), length * step[rows]
        run = density.select(rows).run(own.points(move), own.gains)
        # A quadratic would rise by at least half of `move . step`.
        rose = run.log_density() > least[rows] + 0.1 * (move * step[rows]).sum(1)
        points[rows], has_risen[rows], rows = run.numbers, rose, rows[~rose]
    return points, has_risen
