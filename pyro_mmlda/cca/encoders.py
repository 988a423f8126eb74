"""From one view's raw rows to the outputs that are correlated."""

import itertools
import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

_USERS_STEP_SCALE = 0.2
"""An arbitrary network is safer at a lower rate than the built-in ones take."""


class Standardiser(nn.Module):
    """Gives each column mean 0 and variance 1 or, if `pooled`, all columns together.

    It works in float64, since a large offset would cost float32 the digits that matter.
    """

    mean: Tensor
    gain: Tensor

    def __init__(self, width: int, pooled: bool) -> None:
        super().__init__()
        for name in ("mean", "gain"):
            self.register_buffer(name, torch.zeros(1 if pooled else width, dtype=torch.float64))

    def fit(self, blocks: Iterable[Tensor]) -> None:
        """Merge the moments of blocks of rows. A constant column is ignored from then on."""
        n_seen, origin = 0, None
        mean, spread = torch.zeros_like(self.mean), torch.zeros_like(self.mean)
        for block in filter(len, blocks):
            block = block.reshape(-1, len(mean))
            origin = block[0] if origin is None else origin
            block = block - origin
            unit = block.abs().amax(0).clamp_min(torch.finfo(block.dtype).tiny)
            n_before, n_seen = n_seen, n_seen + len(block)
            shift = block.mean(0) - mean
            # The root of the summed squares, built from terms that cannot overflow.
            within = ((block - block.mean(0)) / unit).norm(dim=0) * unit
            spread = spread.hypot(within).hypot(shift * math.sqrt(n_before * len(block) / n_seen))
            mean += shift * (len(block) / n_seen)
        self.mean = mean if origin is None else mean + origin
        self.gain = (math.sqrt(max(n_seen - 1, 0)) / spread).nan_to_num(0, 0)

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.mean) * self.gain


class ViewEncoder(nn.Module):
    """Standardises rows, adds noise to them in training, and runs a network on them."""

    def __init__(
        self, standardiser: Standardiser, network: nn.Module, shape: Sequence[int], noise: float
    ) -> None:
        super().__init__()
        self.standardiser, self.network = standardiser, network
        self.shape, self.noise = list(shape), noise

    def forward(self, x: Tensor) -> Tensor:
        dtype = next((parameter.dtype for parameter in self.network.parameters()), x.dtype)
        x = self.standardiser(x).to(dtype)
        if self.training and self.noise:
            x = x.add(torch.randn_like(x), alpha=self.noise)
        return self.network(x.unflatten(1, self.shape)).flatten(1)

    @torch.no_grad()
    def count_outputs(self) -> int:
        return self.eval()(self.standardiser.mean.new_zeros(2, math.prod(self.shape))).shape[1]


class UsersNetwork(nn.Module):
    """A user's module, which need not cope with a batch in which its view is all but absent."""

    step_scale = _USERS_STEP_SCALE

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, x: Tensor) -> Tensor:
        if len(x) > 1:
            return self.module(x)
        return self.module(torch.cat([x, x.new_zeros(2, *x.shape[1:])]))[: len(x)]


def deep_network(n_inputs: int, n_outputs: int) -> nn.Module:
    """Two normalised layers, which learn to ignore whatever the views do not share."""
    widths = [n_inputs, *[max(128, 2 * n_outputs)] * 2]
    hidden = [
        layer
        for before, after in itertools.pairwise(widths)
        for layer in (nn.Linear(before, after), nn.LayerNorm(after), nn.SiLU())
    ]
    return nn.Sequential(*hidden, nn.Linear(widths[-1], n_outputs, bias=False))


def wide_network(n_inputs: int, n_outputs: int) -> nn.Module:
    """One wide layer that starts well curved, and like a kernel keeps a row's own detail."""
    first = nn.Linear(n_inputs, max(512, 2 * n_outputs))
    nn.init.normal_(first.weight, std=math.sqrt(3 / n_inputs))
    return nn.Sequential(first, nn.SiLU(), nn.Linear(first.out_features, n_outputs, bias=False))
