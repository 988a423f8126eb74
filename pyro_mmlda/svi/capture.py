"""Running a training step again without Python: as a CUDA graph, or from a tape on a CPU."""

from collections.abc import Callable, Hashable
from typing import TypeAlias

import torch
from torch import Tensor

from pyro_mmlda.data.batch import CPU, Batch
from pyro_mmlda.data.buffers import Buffers
from pyro_mmlda.data.epochs import Epochs
from pyro_mmlda.svi.gradients import Gradients
from pyro_mmlda.svi.tape import Results, Tape

Replay: TypeAlias = Callable[[], Results]

_FEW_BATCHES = 4
"""So many are captured one by one, which keeps all that follows from a batch out of its replay."""
_MOST_CAPTURES = 16
"""Batches in any further shapes take ordinary steps, since each capture holds memory."""
_STEPS_THAT_REPAY = 12
_MOST_ROWS, _MOST_WORK, _MOST_WORK_EACH = 2048, 10_000_000, 2_000_000
"""On a CPU; the last is for each modality. Python has a small share in a larger step, and a
recording holds all of its intermediate results."""


def repays_capture(epochs: Epochs, most_steps: int, work: int) -> bool:
    """Whether a run of steps, each with so many parameters and entries, is quicker captured."""
    is_long = most_steps >= _STEPS_THAT_REPAY * min(len(epochs), _FEW_BATCHES)
    if epochs.batcher.device == CPU:
        most = min(_MOST_WORK, _MOST_WORK_EACH * len(epochs.batcher.schema.kinds))
        return is_long and work <= most and len(epochs.batcher) <= _MOST_ROWS * len(epochs)
    return is_long and epochs.batcher.device.type == "cuda"


class CapturedSteps:
    """Takes each batch's step: in the ordinary way the first time, and afterwards by replay.

    `variables` are the tensors that may change from one step to the next. If a capture fails,
    `failure` says why, and all later steps are ordinary ones.
    """

    def __init__(
        self, step: Callable[[Batch], Gradients], variables: list[Tensor], epochs: Epochs
    ) -> None:
        self.step, self.variables = step, variables
        are_few = epochs.kept is not None and len(epochs) <= _FEW_BATCHES
        self.buffers = None if are_few else Buffers(epochs.kept or [])
        self.replays: dict[Hashable, Replay] = {}
        self.names: list[str] = []
        self.failure: RuntimeError | None = None

    def __call__(self, batch: Batch) -> Gradients:
        key = id(batch) if self.buffers is None else self.buffers.shape_for(batch)
        if self.failure or (key not in self.replays and len(self.replays) == _MOST_CAPTURES):
            return self.step(batch)
        if self.buffers is not None:
            batch = self.buffers.filled_with(batch)
        terms, *of_parameters = (
            self.replays[key]() if key in self.replays else self._first(key, batch)
        )
        assert terms is not None
        # The next replay overwrites its results.
        return Gradients(self.names, terms.clone(), of_parameters)

    def _first(self, key: Hashable, batch: Batch) -> Results:
        variables = self.variables + ([] if self.buffers is None else batch.tensors())

        def run() -> Results:
            # What the last contents of the buffers have left in their caches must not be used.
            self.names, terms, found = self.step(batch.afresh() if self.buffers else batch)
            return [terms, *found]

        results, capture = (
            _warm_up(run, batch.rows.device) if batch.rows.is_cuda else _record(run, variables)
        )
        try:
            self.replays[key] = capture()
        except RuntimeError as error:
            self.failure = error
        return results


def _record(run: Replay, variables: list[Tensor]) -> tuple[Results, Callable[[], Replay]]:
    """The results of one run, and a function that makes the replay."""
    with Tape() as tape:
        results = run()
    return results, lambda: tape.replay(variables, results)


def _warm_up(run: Replay, device: torch.device) -> tuple[Results, Callable[[], Replay]]:
    """The same on a GPU, whose libraries must allocate their workspaces before a capture."""
    usual, side = torch.cuda.current_stream(device), torch.cuda.Stream(device)
    side.wait_stream(usual)
    with torch.cuda.stream(side):
        results = run()
    side.synchronize()
    return results, lambda: _cuda_graph(run, side)


def _cuda_graph(run: Replay, stream: torch.cuda.Stream) -> Replay:
    graph, generator = torch.cuda.CUDAGraph(), torch.cuda.default_generators[stream.device.index]
    unspoilt = generator.clone_state()
    try:
        # The outer contexts restore the stream even if the capture fails. Other threads stay free
        # to use the device, as the one that fetches the next batch must.
        with (
            torch.cuda.device(stream.device),
            torch.cuda.stream(stream),
            torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"),
        ):
            results = run()
    except RuntimeError:
        generator.graphsafe_set_state(unspoilt)  # It would go on expecting a capture.
        raise

    def replay() -> Results:
        with torch.cuda.device(stream.device):
            graph.replay()
        return results

    return replay
