"""One batch's ELBO and gradients: by running the Pyro programs, or by replaying a trace of them."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pyro_mmlda.data.batch import Batch
from pyro_mmlda.models.traces import Program
from pyro_mmlda.svi.elbo import elbo_terms

EPOCHS_THAT_REPAY_CAPTURE = {"cuda": 500, "cpu": 20_000}
"""Tracing a batch costs about 200 steps, and compiling it for a CPU about 10,000."""
MAX_CAPTURED_GRADIENTS = 50_000_000
"""Parameters times batches. Each batch's CUDA graph keeps several tensors of their size."""


class Gradients(NamedTuple):
    names: list[str]
    terms: Tensor
    """The values of `elbo_terms`, stacked."""
    of_parameters: Sequence[Tensor | None]


def gradients(model: Program, guide: Program, batch: Batch, parameters: list[Tensor]) -> Gradients:
    terms = elbo_terms(model, guide, batch)
    found = torch.autograd.grad(terms["loss"], parameters, allow_unused=True)
    terms["loss"] = terms["loss"].detach()
    return Gradients(list(terms), torch.stack(list(terms.values())), found)


def capture(compute: Callable[[], Gradients], compiled: bool = True) -> Callable[[], Gradients]:
    """A replay of `compute` without Pyro or autograd: a CUDA graph, or compiled code on a CPU.

    It reads the same batch and the parameters' current values, and draws fresh noise.
    """
    from torch.fx.experimental.proxy_tensor import make_fx

    first = compute()  # This also fills the batch's caches, which then stay out of the trace.
    graph = make_fx(lambda: compute()[1:])()
    graph.graph.eliminate_dead_code()
    graph.recompile()
    run: Callable[[], Any] = graph
    if first.terms.is_cuda:
        run = _cuda_graph(graph)
    elif compiled:
        # Where there is no C++ compiler, this leaves the plain trace.
        with torch.no_grad(), suppress(RuntimeError):
            quicker = torch.compile(graph, options={"fallback_random": True, "cpp_wrapper": True})
            quicker()
            run = quicker

    @torch.no_grad()
    def replay() -> Gradients:
        terms, found = run()
        return Gradients(first.names, terms.clone(), found)

    return replay


@torch.no_grad()
def _cuda_graph(run: Callable[[], Any]) -> Callable[[], Any]:
    # Libraries allocate their workspaces in a first run, which must be outside the graph.
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        run()
    torch.cuda.current_stream().wait_stream(side)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = run()

    def replay() -> Any:
        graph.replay()
        return outputs

    return replay
