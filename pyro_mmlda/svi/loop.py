"""The one SVI loop."""

import hashlib
import itertools
import math
import warnings
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
from sklearn.exceptions import ConvergenceWarning
from torch import Tensor, nn

from pyro_mmlda.data import processes
from pyro_mmlda.data.batch import Batch
from pyro_mmlda.data.epochs import Epochs
from pyro_mmlda.models.traces import Program
from pyro_mmlda.runtime import interrupts
from pyro_mmlda.runtime.isolation import seeded, threads_for
from pyro_mmlda.runtime.progress import progress_bar
from pyro_mmlda.svi.capture import CapturedSteps, repays_capture
from pyro_mmlda.svi.elbo import elbo_terms
from pyro_mmlda.svi.gradients import Gradients, gradients
from pyro_mmlda.svi.optimiser import Optimiser
from pyro_mmlda.svi.schedule import Schedule
from pyro_mmlda.svi.training import Record, Training

DEFAULTS = {
    "max_epochs": 1000,
    "learning_rate": 0.015,
    "weight_decay": 0.0,
    "patience": 15,
    "tolerance": 0.25,
}
_STEPS_A_REFRESH = 15


class State(NamedTuple):
    """All that training needs to go on."""

    position: dict[str, Any]
    """Plain values, as JSON can hold them."""
    tensors: list[Tensor]


class Checkpoint(Protocol):
    def load(self, signature: str) -> State | None:
        """The last state saved under this signature, if there is one."""

    def offer(self, signature: str, state: Callable[[], State], last: bool) -> None:
        """Save the state now, if it is time to."""


@dataclass
class _Stage:
    name: str
    schedule: Schedule
    steps: int = 0
    best_loss: float = math.inf
    best_tensors: list[Tensor] = field(default_factory=list)


class SVILoop:
    """Trains any Pyro model and guide that are called with a `Batch`, in one or more stages.

    `traceable` programs take the same path in every step, so their steps may be captured.
    `keeps_store` says that Pyro's parameter store outlasts training.
    """

    def __init__(
        self,
        model: Program,
        guide: Program,
        training: Training,
        traceable: bool = False,
        checkpoint: Checkpoint | None = None,
        keeps_store: bool = False,
    ) -> None:
        self.model, self.guide, self.keeps_store = model, guide, keeps_store
        options: Any = training.with_defaults(**DEFAULTS)
        self.training = options
        self.traceable, self.checkpoint = traceable, checkpoint
        self.optimiser = Optimiser(options.learning_rate, options.weight_decay)
        self.history: list[Record] = []
        self.refresh: Callable[[], None] = lambda: None
        """Updates what follows from the parameters: between some epochs, and after each stage."""
        self.stopped = False
        """Whether Ctrl-C or a callback has ended training. Later stages then do nothing."""
        self.n_steps = self.n_epochs = 0
        self._seed = int(torch.randint(2**62, ()))
        self._in_training_mode = False
        self._captured: CapturedSteps | None = None

    def run_steps(self, epochs: Epochs, n_steps: int, stage: str) -> None:
        """Take a set number of steps."""
        self._run(_Stage(stage, Schedule(len(epochs), n_steps)), epochs, None, None)

    def converge(self, epochs: Epochs, validation: Epochs | None = None) -> None:
        """Train until the loss levels off. With `validation`, keep the epoch that is best on it."""
        options = self.training
        tolerance = float(options.tolerance) if options.early_stopping else None
        last_step = int(options.max_epochs) * len(epochs)
        stage = _Stage(
            "training", Schedule(len(epochs), last_step, tolerance, int(options.patience))
        )
        self._run(stage, epochs, validation, self.checkpoint)
        if options.early_stopping and not stage.schedule.converged and not self.stopped:
            _warn(
                f"The loss was still falling after {options.max_epochs} epochs. Raise max_epochs."
            )

    @torch.no_grad()
    @processes.together(False)
    def evaluate(self, epochs: Epochs) -> float:
        """The rows' own loss, with the same noise every time."""
        self._set_training_mode(False)

        def read(batch: Batch) -> tuple[int, Gradients]:
            terms = elbo_terms(self.model, self.guide, batch, held_out=True)
            return len(batch), Gradients(list(terms), torch.stack(list(terms.values())), ())

        with seeded(0, epochs.batcher.device):
            means, _ = _means(map(read, epochs))
        return means["loss"]

    @processes.together(False)
    def _run(
        self,
        stage: _Stage,
        epochs: Epochs,
        validation: Epochs | None,
        checkpoint: Checkpoint | None,
    ) -> None:
        if self.stopped or not stage.schedule.last_step:
            return
        with seeded(self._seed, epochs.batcher.device):
            self.optimiser.find_parameters(self.model, self.guide, next(iter(epochs)))
        if self.optimiser.in_store and not self.keeps_store:
            raise ValueError(
                f"What pyro.param({self.optimiser.in_store[0]!r}) learns would be lost, since an "
                "estimator does not keep Pyro's store. Make it an nn.Parameter of your module."
            )
        signature = (
            self._signature(epochs, validation) if checkpoint or processes.count() > 1 else ""
        )
        if len(set(processes.gather(signature))) > 1:
            raise ValueError("The processes differ in their data, options, seed or parameters.")
        if checkpoint and (saved := checkpoint.load(signature)):
            self._restore(stage, saved)
        work = self.optimiser.n_values() + epochs.batcher.n_entries() // len(epochs)
        self._captured = captured = self._capture(stage, epochs, work)
        try:
            with (
                threads_for(work),
                progress_bar(stage.name, self.training.progress, "epochs") as bar,
            ):
                while stage.steps < stage.schedule.last_step and not self.stopped:
                    record = self._epoch(stage, epochs, validation)
                    bar.set_postfix(loss=record["loss"], refresh=False)
                    bar.update()
                    if checkpoint:
                        last = stage.steps >= stage.schedule.last_step
                        checkpoint.offer(signature, partial(self._state, stage), last)
                    if self.training.callbacks:
                        stops = [bool(call(dict(record))) for call in self.training.callbacks]
                        self.stopped = any(processes.gather(any(stops)))
                    if any(processes.gather(interrupts.is_requested())):
                        raise KeyboardInterrupt
        except KeyboardInterrupt:
            self.stopped = True
            interrupts.answer(f"at step {self.n_steps}")
        finally:
            self._set_training_mode(False)
            # The next stage may have other topics, and so needs its own captures.
            self._captured = None
        if captured and captured.failure and self.training.capture:
            warnings.warn(f"The steps ran without capture. {captured.failure}", stacklevel=2)
        self._set_tensors(stage.best_tensors)
        # Running moments, as of a batch normalisation, come from each process's own rows.
        processes.average([buffer for buffer in self._buffers() if buffer.is_floating_point()])
        if not all(tensor.isfinite().all() for tensor in self._tensors()):
            raise _divergence(self.n_steps)
        self.refresh()

    def _epoch(self, stage: _Stage, epochs: Epochs, validation: Epochs | None) -> Record:
        self._set_training_mode(True)
        device = epochs.batcher.device
        # Each epoch has its own seeds, so it is the same after a restart and in every process.
        with seeded(hash((self._seed, self.n_epochs)), device):
            batches = itertools.islice(epochs, stage.schedule.last_step - stage.steps)
        with seeded(hash((self._seed, self.n_epochs, processes.rank())), device):
            means, finite = _means((len(b), self._step(stage, b)) for b in batches)
        if not all(finite):
            raise _divergence(self.n_steps - len(finite) + 1 + finite.index(False))
        self.n_epochs += 1
        if self.n_epochs % math.ceil(_STEPS_A_REFRESH / len(epochs)) == 0:
            self.refresh()
        record: Record = {
            "stage": stage.name,
            "epoch": self.n_epochs,
            "step": self.n_steps,
            **means,
        }
        if validation is not None:
            record["validation_loss"] = self.evaluate(validation)
            if record["validation_loss"] < stage.best_loss:
                stage.best_loss = record["validation_loss"]
                stage.best_tensors = [tensor.clone() for tensor in self._tensors()]
        stage.schedule.record(record["loss" if validation is None else "validation_loss"])
        self.history.append(record)
        return record

    def _step(self, stage: _Stage, batch: Batch) -> Gradients:
        alone = processes.count() == 1
        # Several processes stop only between epochs, where they can agree to.
        if self.n_steps and alone and interrupts.is_requested():
            raise KeyboardInterrupt
        self.optimiser.rate.fill_(stage.schedule.rate(stage.steps))
        found = (self._captured or self._own_step)(batch)
        if not alone:
            summed = iter(processes.add_up([g for g in found.of_parameters if g is not None]))
            self.optimiser.step([None if g is None else next(summed) for g in found.of_parameters])
        stage.steps += 1
        self.n_steps += 1
        return found

    def _own_step(self, batch: Batch) -> Gradients:
        """All of a step that needs no other process."""
        found = gradients(self.model, self.guide, batch, self.optimiser.parameters)
        if processes.count() > 1:
            return found
        self.optimiser.step(found.of_parameters)
        return found._replace(of_parameters=())

    def _capture(self, stage: _Stage, epochs: Epochs, work: int) -> CapturedSteps | None:
        is_wanted = self.training.capture
        if is_wanted is None:
            is_wanted = self.traceable and repays_capture(epochs, stage.schedule.last_step, work)
        variables = [*self._tensors_with_moments(), self.optimiser.rate]
        return CapturedSteps(self._own_step, variables, epochs) if is_wanted else None

    def _signature(self, epochs: Epochs, validation: Epochs | None) -> str:
        """The earlier stages follow from the data, options and seed, and so does where they end."""
        options = replace(self.training, callbacks=(), progress=None)
        sizes = self._seed, len(epochs.batcher), epochs.batcher.n_entries(), processes.count()
        held_out = None if validation is None else self.evaluate(validation)
        fingerprint = hashlib.sha256(
            repr((options, sizes, epochs.batcher.weights, held_out)).encode()
        )
        for tensor in self._tensors():
            fingerprint.update(tensor.cpu().numpy().tobytes())
        return fingerprint.hexdigest()

    def _state(self, stage: _Stage) -> State:
        position = {
            "stage": asdict(replace(stage, best_tensors=[])),
            "loop": (self.n_steps, self.n_epochs, self.history),
        }
        return State(position, self._tensors_with_moments() + stage.best_tensors)

    def _restore(self, stage: _Stage, state: State) -> None:
        saved, own = state.position["stage"], self._tensors_with_moments()
        for tensor, value in zip(own, state.tensors, strict=False):
            tensor.copy_(value)
        vars(stage).update(
            saved, schedule=Schedule(**saved["schedule"]), best_tensors=state.tensors[len(own) :]
        )
        self.n_steps, self.n_epochs, self.history[:] = state.position["loop"]

    def _tensors_with_moments(self) -> list[Tensor]:
        return [*self._tensors(), *itertools.chain(*self.optimiser.state)]

    def _modules(self) -> list[nn.Module]:
        return [program for program in (self.model, self.guide) if isinstance(program, nn.Module)]

    def _buffers(self) -> list[Tensor]:
        return [buffer for module in self._modules() for buffer in module.buffers()]

    def _tensors(self) -> list[Tensor]:
        return [tensor.detach() for tensor in self.optimiser.parameters + self._buffers()]

    def _set_tensors(self, values: list[Tensor]) -> None:
        for tensor, value in zip(self._tensors(), values, strict=bool(values)):
            tensor.copy_(value)

    def _set_training_mode(self, training: bool) -> None:
        # Setting it walks every module, which would show in an epoch of one small step.
        if not (training and self._in_training_mode):
            for module in self._modules():
                module.train(training)
        self._in_training_mode = training


def _means(steps: Iterable[tuple[int, Gradients]]) -> tuple[dict[str, float], list[bool]]:
    """Each term per row, and whether each step was finite. The device is read only once."""
    n_rows, terms, names = 0, [], []
    for size, found in steps:
        n_rows, names = n_rows + size, found.names
        terms.append(found.terms)
    table = torch.stack(terms).double()
    table, n_all = processes.add_up([table, table.new_tensor(n_rows)])
    table = (table / n_all).cpu()
    return dict(zip(names, table.sum(0).tolist(), strict=True)), table.isfinite().all(1).tolist()


def _divergence(step: int) -> FloatingPointError:
    return FloatingPointError(f"Training diverged at step {step}. Lower the learning rate.")


def _warn(message: str) -> None:
    warnings.warn(message, ConvergenceWarning, stacklevel=3)
