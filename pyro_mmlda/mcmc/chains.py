"""Gibbs chains that can be lengthened, and the draws of their shared sites."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from pyro_mmlda.data.batch import Batch
from pyro_mmlda.mcmc.monitor import Monitor
from pyro_mmlda.mcmc.moves import Moves, Position
from pyro_mmlda.mcmc.sampling import Draws, Lengths, Sampling
from pyro_mmlda.mcmc.sweeps import Sampler, dispersed
from pyro_mmlda.models import sites
from pyro_mmlda.models.dirichlet import DirichletModel
from pyro_mmlda.runtime import interrupts
from pyro_mmlda.runtime.isolation import numpy_generator
from pyro_mmlda.svi.training import Record

_DISPERSION = 0.5
_WARMUP_THINNING = 5

FIT = "data_log_likelihood"
"""The statistic of each draw: the weighted log-likelihood of all rows, given theta."""


class Chains:
    """With room for `capacity` draws each. All see the same tokens, and so the same posterior."""

    def __init__(
        self, model: DirichletModel, batch: Batch, sampling: Sampling, capacity: int
    ) -> None:
        sampler = Sampler(model, batch, numpy_generator(), sampling.threads)
        self.model, self.weights, self.moves = model, batch.weights, Moves(sampler)
        self.monitor = Monitor(model, batch, sampler)
        self.rngs = [numpy_generator() for _ in range(sampling.chains)]
        self.positions: dict[int, Position] = {}
        self.lengths = Lengths(0, 0, 1)
        self.n_kept = [0] * sampling.chains
        self.records: list[tuple[int, int, dict[str, float]]] = []
        self.stored = {}
        for name, start in one_draw(model).items():
            self.stored[name] = start.new_empty(sampling.chains, capacity, *start.shape)
            self.stored[name][0, 0] = start  # This is what an early Ctrl-C leaves.

    def run_to(self, lengths: Lengths, on_step: Callable[[], object]) -> None:
        """Go on as if these had been the lengths all along.

        Those of their draws that lie in the past must be among the ones that were kept.
        """
        wanted = lengths.kept_steps
        staying = [n for n, step in enumerate(self.lengths.kept_steps) if step in wanted]
        for values in self.stored.values():
            values[:, : len(staying)] = values[:, staying]
        self.lengths, self.n_kept = lengths, [len(staying)] * len(self.rngs)
        for chain, rng in enumerate(self.rngs):
            position = self.positions.get(chain) or self._start(chain)
            while position.step < lengths.n_steps:
                if interrupts.is_requested():
                    raise KeyboardInterrupt
                is_warming = position.step < lengths.warmup
                position = self.moves.step(position, rng, is_warming)
                on_step()
                if position.step in wanted or (is_warming and not position.step % _WARMUP_THINNING):
                    self._note(chain, position)
            self.positions[chain] = position

    def draws(self) -> Draws:
        """As views. If the chains were stopped, the most draws that equally long chains give."""
        sizes = [(chain + 1) * n_kept for chain, n_kept in enumerate(self.n_kept)]
        last = int(np.argmax(sizes))
        kept = {name: x[: last + 1, : max(1, self.n_kept[last])] for name, x in self.stored.items()}
        fit = kept.pop(FIT)
        return Draws("Gibbs", kept, {FIT: fit})

    def history(self) -> list[Record]:
        warmup = self.lengths.warmup
        return [
            {"stage": "warmup" if step <= warmup else "sampling", "chain": chain, "step": step}
            | means
            for chain, step, means in sorted(self.records, key=lambda record: record[:2])
        ]

    def _start(self, chain: int) -> Position:
        values = dispersed(self.model, self.model.estimates.as_dict(), _DISPERSION if chain else 0)
        return Position(self.moves.sampler.settled(values, self.rngs[chain]))

    def _note(self, chain: int, position: Position) -> None:
        values = self.moves.sampler.values_of(position.state)
        terms = self.monitor.log_likelihoods(position.state, values)
        means = {
            f"log_likelihood/{sites.observation(m)}": t.mean().item() for m, t in terms.items()
        }
        self.records.append((chain, position.step, means))
        if position.step > self.lengths.warmup:
            weighted = [t * self.weights[m] for m, t in terms.items()]
            values[FIT] = torch.stack(weighted).sum()
            for name, stored in self.stored.items():
                stored[chain, self.n_kept[chain]] = values[name]
            self.n_kept[chain] += 1


def one_draw(model: DirichletModel) -> dict[str, Tensor]:
    """The model's estimates in the form of a stored draw."""
    return model.estimates.as_dict() | {FIT: torch.zeros((), dtype=torch.float64)}
