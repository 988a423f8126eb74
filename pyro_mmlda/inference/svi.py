"""The one SVI loop."""

import itertools
import warnings
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from typing import Any

import torch
from pyro import poutine
from sklearn.exceptions import ConvergenceWarning
from torch import Tensor, nn

from pyro_mmlda.data.batch import Batch
from pyro_mmlda.data.epochs import Epochs
from pyro_mmlda.inference.elbo import Program, elbo_terms
from pyro_mmlda.inference.isolation import one_thread, seeded
from pyro_mmlda.inference.progress import progress_bar
from pyro_mmlda.inference.schedule import Schedule
from pyro_mmlda.inference.training import Record, Training
from pyro_mmlda.models.sites import PARAMETER_PRIOR

_DEFAULTS = {
    "max_epochs": 1000,
    "learning_rate": 0.015,
    "weight_decay": 0.0,
    "patience": 15,
    "tolerance": 0.25,
}
_SMALL_STEP = 200_000
"""With fewer parameters and batch entries than this, threads cost more than they save."""


class SVILoop:
    """Trains any Pyro model and guide that are called with a `Batch`, in one or more stages.

    It finds parameters in `nn.Module`s and at `pyro.param` sites. A module's `step_scale`
    attribute multiplies the learning rate of everything inside it.
    """

    def __init__(self, model: Program, guide: Program, training: Training) -> None:
        self.model, self.guide = model, guide
        self.training: Any = training.with_defaults(**_DEFAULTS)
        self.history: list[Record] = []
        self.stopped = False
        """Whether Ctrl-C or a callback has ended training. Later stages then do nothing."""
        self.n_steps = self.n_epochs = 0
        self._optimiser: torch.optim.Optimizer | None = None

    def run_steps(self, epochs: Epochs, n_steps: int, stage: str) -> None:
        """Take a set number of steps."""
        self._run(epochs, Schedule(len(epochs), n_steps), stage, None)

    def converge(self, epochs: Epochs, validation: Epochs | None = None) -> None:
        """Train until the loss levels off. With `validation`, keep the epoch that is best on it."""
        max_epochs = self.training.max_epochs
        tolerance = self.training.tolerance if self.training.early_stopping else None
        schedule = Schedule(
            len(epochs), max_epochs * len(epochs), tolerance, self.training.patience
        )
        self._run(epochs, schedule, "training", validation)
        if tolerance is not None and not schedule.converged and not self.stopped:
            _warn(f"The loss was still falling after {max_epochs} epochs. Raise max_epochs.")

    def step(self, batch: Batch, rate: float = 1.0) -> dict[str, Tensor]:
        """One update, at a share of the full learning rate."""
        if self._optimiser is None:
            self._find_parameters(batch)
        assert self._optimiser is not None
        for group in self._optimiser.param_groups:
            group["lr"] = rate * group["full_rate"]
        self._optimiser.zero_grad()
        terms = elbo_terms(self.model, self.guide, batch)
        terms["loss"].backward()
        self._optimiser.step()
        self.n_steps += 1
        return terms | {"loss": terms["loss"].detach()}

    def _run(
        self, epochs: Epochs, schedule: Schedule, stage: str, validation: Epochs | None
    ) -> None:
        if self.stopped or not schedule.last_step:
            return
        self._find_parameters(next(iter(epochs)))
        best_loss, best_state = torch.inf, None
        work = sum(p.numel() for p in self._parameters()) + epochs.batcher.n_entries() / len(epochs)
        try:
            with (
                one_thread() if work < _SMALL_STEP else nullcontext(),
                progress_bar(stage, self.training.progress, "epochs") as bar,
            ):
                for record in self._epochs(epochs, schedule):
                    record = {"stage": stage} | record
                    if validation is not None:
                        record["validation_loss"] = self.evaluate(validation)
                        if record["validation_loss"] < best_loss:
                            best_loss = record["validation_loss"]
                            best_state = [tensor.detach().clone() for tensor in self._state()]
                    schedule.record(record["loss" if validation is None else "validation_loss"])
                    self.history.append(record)
                    bar.set_postfix(loss=record["loss"], refresh=False)
                    bar.update()
                    # A list, so that every callback sees the last record.
                    if any([call(dict(record)) for call in self.training.callbacks]):  # noqa: C419
                        self.stopped = True
                        break
        except KeyboardInterrupt:
            self.stopped = True
            _warn(f"Interrupted at step {self.n_steps}. The model is usable, but not converged.")
        finally:
            self._set_training_mode(False)
        if best_state is not None:
            for tensor, best in zip(self._state(), best_state, strict=True):
                tensor.detach().copy_(best)
        if not all(tensor.isfinite().all() for tensor in self._state()):
            raise _divergence(self.n_steps)

    def _epochs(self, epochs: Epochs, schedule: Schedule) -> Iterator[Record]:
        first = self.n_steps
        while (remaining := schedule.last_step - (self.n_steps - first)) > 0:
            self._set_training_mode(True)
            names, readings = _read(
                (len(batch), self.step(batch, schedule.rate(self.n_steps - first)))
                for batch in itertools.islice(epochs, remaining)
            )
            if not (finite := readings.isfinite().all(1)).all():
                raise _divergence(self.n_steps - len(finite) + 1 + int(finite.int().argmin()))
            means = dict(zip(names, readings.sum(0).tolist(), strict=True))
            self.n_epochs += 1
            yield {"epoch": self.n_epochs, "step": self.n_steps} | means

    @torch.no_grad()
    def evaluate(self, epochs: Epochs) -> float:
        """The loss without the parameters' prior, and with the same noise every time."""
        self._set_training_mode(False)
        with seeded(0, epochs.batcher.device):
            names, readings = _read((len(b), elbo_terms(self.model, self.guide, b)) for b in epochs)
        means = dict(zip(names, readings.sum(0).tolist(), strict=True))
        return means["loss"] + means.get(f"factor/{PARAMETER_PRIOR}", 0.0)

    def _find_parameters(self, batch: Batch) -> None:
        """Add new parameters to the optimiser, which keeps its state for the others."""
        with torch.no_grad(), poutine.trace(param_only=True) as tracer:
            elbo_terms(self.model, self.guide, batch)
        scales = {site["value"].unconstrained(): 1.0 for site in tracer.trace.nodes.values()}
        for module in self._modules():
            scales.update(_step_scales(module, 1.0))
        known = set(self._parameters())
        new = {p: scale for p, scale in scales.items() if p.requires_grad and p not in known}
        rate = self.training.learning_rate
        for scale in dict.fromkeys(new.values()):
            group = {"params": [p for p in new if new[p] == scale], "full_rate": rate * scale}
            if self._optimiser is None:
                self._optimiser = torch.optim.AdamW(
                    [group], betas=(0.9, 0.99), weight_decay=self.training.weight_decay, fused=True
                )
            else:
                self._optimiser.add_param_group(group)
        if self._optimiser is None:
            raise ValueError("Neither the model nor the guide has a parameter to train.")

    def _modules(self) -> list[nn.Module]:
        return [program for program in (self.model, self.guide) if isinstance(program, nn.Module)]

    def _parameters(self) -> list[Tensor]:
        groups = self._optimiser.param_groups if self._optimiser else []
        return [parameter for group in groups for parameter in group["params"]]

    def _state(self) -> list[Tensor]:
        return self._parameters() + [b for module in self._modules() for b in module.buffers()]

    def _set_training_mode(self, training: bool) -> None:
        for module in self._modules():
            if module.training != training:
                module.train(training)


def _read(steps: Iterable[tuple[int, dict[str, Tensor]]]) -> tuple[list[str], Tensor]:
    """Each step's terms over the number of all their rows, fetched from the device all at once."""
    sizes, readings, names = [], [], []
    for size, terms in steps:
        names = list(terms)
        sizes.append(size)
        readings.append(torch.stack(list(terms.values())))
    return names, torch.stack(readings).cpu().double() / sum(sizes)


def _step_scales(module: nn.Module, scale: float) -> Iterator[tuple[Tensor, float]]:
    scale = getattr(module, "step_scale", scale)
    yield from ((parameter, scale) for parameter in module.parameters(recurse=False))
    for child in module.children():
        yield from _step_scales(child, scale)


def _divergence(step: int) -> FloatingPointError:
    return FloatingPointError(f"Training diverged at step {step}. Lower the learning rate.")


def _warn(message: str) -> None:
    warnings.warn(message, ConvergenceWarning, stacklevel=3)
