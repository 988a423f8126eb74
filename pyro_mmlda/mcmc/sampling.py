"""The options of MCMC, and its result."""

import math
from dataclasses import dataclass, field
from numbers import Integral
from typing import NamedTuple

import torch
from torch import Tensor

from pyro_mmlda.data.checks import positive_integer, refuse_unused


class Lengths(NamedTuple):
    """Those of one chain."""

    warmup: int = 100
    draws: int = 100
    thinning: int = 1

    @property
    def n_steps(self) -> int:
        return self.warmup + self.draws * self.thinning

    @property
    def kept_steps(self) -> range:
        """The steps that give a draw, counted from 1."""
        return range(self.warmup + self.thinning, self.n_steps + 1, self.thinning)


@dataclass(frozen=True)
class Sampling:
    """How to run Gibbs sampling or NUTS. Each chain takes `warmup + draws * thinning` steps.

    If none of those three is given, Gibbs sampling runs until it has converged. Otherwise, and for
    NUTS, the ones that are left out are 100, 100 and 1.

    Args:
        chains: The number of chains, which run one after another.
        warmup: The steps that each chain discards at first.
        draws: The draws that each chain keeps.
        thinning: The steps from one kept draw to the next.
        threads: The threads of Gibbs sampling. None takes PyTorch's number.
        progress: Whether to show a progress bar. None shows it in terminals and notebooks.

    >>> Sampling(chains=4, warmup=500, draws=200, thinning=10).lengths.n_steps
    2500
    """

    chains: int = 2
    warmup: int | None = None
    draws: int | None = None
    thinning: int | None = None
    threads: int | None = None
    progress: bool | None = None

    @property
    def is_automatic(self) -> bool:
        return not self._given()

    @property
    def lengths(self) -> Lengths:
        return Lengths(**self._given())

    def check(self) -> None:
        warmup, draws, thinning = self.lengths
        for name, value in ("chains", self.chains), ("draws", draws), ("thinning", thinning):
            positive_integer(f"sampling.{name}", value)
        if self.threads is not None:
            positive_integer("sampling.threads", self.threads)
        if not isinstance(warmup, Integral) or warmup < 0:
            raise ValueError(f"sampling.warmup must be an integer from 0, not {warmup!r}.")

    def check_for_nuts(self) -> None:
        self.check()
        refuse_unused(self, ["threads"], "NUTS takes its threads from torch.set_num_threads")

    def _given(self) -> dict[str, int]:
        return {name: n for name in Lengths._fields if (n := getattr(self, name)) is not None}


@dataclass(frozen=True)
class Draws:
    """Values of a model's latent sites, and statistics, all shaped (chains, draws, ...)."""

    method: str
    latents: dict[str, Tensor]
    stats: dict[str, Tensor] = field(default_factory=dict)

    @property
    def shape(self) -> tuple[int, int]:
        n_chains, n_draws = next(iter(self.latents.values())).shape[:2]
        return n_chains, n_draws

    def thinned(self, n_draws: int | None) -> "Draws":
        """At most this many evenly spaced draws of each chain, ending with the last."""
        step = math.ceil(self.shape[1] / (n_draws or self.shape[1]))
        kept = slice((self.shape[1] - 1) % step, None, step)
        latents, stats = ({n: x[:, kept] for n, x in d.items()} for d in (self.latents, self.stats))
        return Draws(self.method, latents, stats)

    def each(self, device: torch.device | None = None) -> list[dict[str, Tensor]]:
        """Every draw, chain after chain, as views unless they change device."""
        n_chains, n_draws = self.shape
        return [
            {name: values[chain, draw].to(device) for name, values in self.latents.items()}
            for chain in range(n_chains)
            for draw in range(n_draws)
        ]
