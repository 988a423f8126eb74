"""An exact Gibbs sampler for the Dirichlet model, as a step from state to state.

It draws theta, psi, phi and the normals explicitly. Given them the rows are independent, so
threads change nothing, and no token needs to be stored.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from numpy.random import Generator
from scipy import sparse
from torch import Tensor

from pyro_mmlda.data.batch import Batch, as_scipy
from pyro_mmlda.data.matrices import Array
from pyro_mmlda.data.slices import even_slices
from pyro_mmlda.kernels.assignments import assign
from pyro_mmlda.kernels.dirichlets import draw_gammas, overrelax
from pyro_mmlda.kernels.normals import Normals
from pyro_mmlda.mcmc.threads import in_threads
from pyro_mmlda.mcmc.tree import Arrays, pass_down, pass_up
from pyro_mmlda.mcmc.vectors import Vectors
from pyro_mmlda.models import sites
from pyro_mmlda.models.dirichlet import DirichletModel
from pyro_mmlda.runtime import interrupts

_BLOCK_ENTRIES = 60_000
_BLOCK_GAMMAS = 25_000
_MAX_BLOCKS = 32
_SETTLING_SWEEPS = 10
_TOKENS_TO_RELAX = 5
"""With fewer for each parameter most counts are 0, and over-relaxing does not repay its cost."""
_RELAXED_SHARE = 0.9
"""The other sweeps draw afresh, which frees a value so far out that its mirror image is refused."""


class State(NamedTuple):
    theta: Array
    """The top node's proportions."""
    columns: Arrays
    """Each psi and phi, transposed."""
    normals: dict[str, Normals]
    """Those of each real modality."""


class Counts(NamedTuple):
    """The tokens that one sweep has assigned."""

    nodes: Arrays
    """For each node, the (rows, categories) tokens at and below it."""
    columns: Arrays
    """In the shapes of a state's."""
    members: Arrays
    """For each real modality, the (rows, categories) tokens that are not strays."""


class Sampler:
    """A model and its tokens, which no step changes. Weighted counts are rounded at random."""

    def __init__(
        self, model: DirichletModel, batch: Batch, rng: Generator, n_threads: int | None = None
    ) -> None:
        self.model, self.n_rows = model, len(batch)
        self.tokens = tokens = {
            name: _tokens(name, batch, rng) for name in batch.values if name not in model.gaussians
        }
        self.vectors = {name: Vectors(x, batch) for name, x in model.gaussians.items()}
        n_entries = sum(x.nnz for x in tokens.values())
        n_entries += sum(vectors.x.numel() for vectors in self.vectors.values())
        # The blocks follow from the data alone, so any number of threads gives the same chain.
        n_blocks = min(_MAX_BLOCKS, 1 + n_entries // _BLOCK_ENTRIES)
        self.blocks = [
            (rows, {name: _compressed(x[rows]) for name, x in tokens.items()})
            for rows in even_slices(slice(0, len(batch)), max(1, math.ceil(len(batch) / n_blocks)))
        ]
        self.n_threads = min(n_threads or torch.get_num_threads(), len(self.blocks))
        self.n_parameters = sum(model.estimates[name].numel() for name in model.concentrations)
        self.n_parameters += len(batch) * model.structure.sizes[model.structure.top]
        self.tokens_per_parameter = sum(x.sum() for x in tokens.values()) / self.n_parameters

    def step(self, state: State, rng: Generator) -> tuple[State, Counts]:
        """Draw everything once."""
        relaxed = self.tokens_per_parameter >= _TOKENS_TO_RELAX and rng.random() < _RELAXED_SHARE
        state, counts = self.step_rows(state, rng, relaxed)
        columns = {}
        for name, prior in self.model.concentrations.items():
            posterior, last = counts.columns[name] + prior, state.columns[name]
            columns[name] = (
                draw_dirichlet(posterior, 0, rng, last) if relaxed else self._fresh(posterior, rng)
            )
        normals = {
            name: vectors.draw_normals(counts.members[name], state.normals[name], rng)
            for name, vectors in self.vectors.items()
        }
        return State(state.theta, columns, normals), counts

    def _fresh(self, concentration: Array, rng: Generator) -> Array:
        """Dirichlet columns, whose gammas are drawn in blocks if they are many."""
        n_blocks = min(_MAX_BLOCKS, concentration.size // _BLOCK_GAMMAS)
        if n_blocks < 2:
            return draw_dirichlet(concentration, 0, rng)
        blocks = list(
            zip(np.array_split(concentration, n_blocks), rng.spawn(n_blocks), strict=True)
        )
        gammas = np.vstack(in_threads(lambda block: draw_gammas(*block), blocks, self.n_threads))
        return gammas / gammas.sum(0)

    def step_rows(
        self, state: State, rng: Generator, relaxed: bool = False
    ) -> tuple[State, Counts]:
        """Draw the assignments and theta, with all that rows share fixed."""
        theta, structure = np.empty_like(state.theta), self.model.structure
        nodes = {n: np.empty((self.n_rows, size), np.int64) for n, size in structure.sizes.items()}
        seeds = rng.integers(2**63, size=len(self.blocks))
        members = {
            name: np.empty((self.n_rows, len(normals.means)), np.int64)
            for name, normals in state.normals.items()
        }

        def work(thread: int) -> Arrays:
            counts = {name: np.zeros(x.shape, np.int64) for name, x in state.columns.items()}
            for number in range(thread, len(self.blocks), self.n_threads):
                (rows, tokens), own = self.blocks[number], np.random.default_rng(seeds[number])
                for node, found in self._assign(rows, tokens, state, counts, members, own).items():
                    nodes[node][rows] = found
                posterior = nodes[structure.top][rows] + self.model.priors.alpha
                last = state.theta[rows] if relaxed else None
                theta[rows] = draw_dirichlet(posterior, 1, own, last)
            return counts

        shares = in_threads(work, range(self.n_threads), self.n_threads)
        counts = {
            name: sum((share[name] for share in shares[1:]), n) for name, n in shares[0].items()
        }
        return state._replace(theta=theta), Counts(nodes, counts, members)

    def settled(self, values: Mapping[str, Tensor], rng: Generator) -> State:
        """A state with the given shared values, under which theta has reached its posterior."""
        size = self.model.structure.sizes[self.model.structure.top]
        state = self.state_of(np.full((self.n_rows, size), 1 / size), values)
        for _ in range(_SETTLING_SWEEPS):
            state, _ = self.step_rows(state, rng)
        return state

    def state_of(self, theta: Array, values: Mapping[str, Tensor]) -> State:
        """From the values of the sites that rows share."""
        names = self.model.concentrations
        columns = {name: values[name].T.double().contiguous().numpy() + 1e-300 for name in names}
        return State(theta, columns, self.model.normals(values))

    def values_of(self, state: State) -> dict[str, Tensor]:
        """The value of every latent site."""
        arrays = {name: x.T for name, x in state.columns.items()}
        arrays[sites.proportions(self.model.structure.top)] = state.theta
        like = self.model.origin
        values = {
            name: torch.from_numpy(x).to(like).clamp_min(torch.finfo(like.dtype).tiny)
            for name, x in arrays.items()
        }
        for name, normals in state.normals.items():
            values |= self.model.gaussians[name].named(normals)
        return {name: x.to(like).contiguous() for name, x in values.items()}

    def _assign(
        self,
        rows: slice,
        tokens: Mapping[str, tuple],
        state: State,
        counts: Arrays,
        members: Arrays,
        rng: Generator,
    ) -> Arrays:
        """Give each token a category, and then one of each node above. Returns their counts."""
        structure, columns = self.model.structure, state.columns

        def deal_leaf(modality: str, proportions: Array) -> Array:
            if modality in tokens:
                name = sites.components(modality)
                return assign(*tokens[modality], proportions, columns[name], counts[name], rng)
            vectors, normals = self.vectors[modality], state.normals[modality]
            drawn, members[modality][rows] = vectors.assign(rows, proportions, normals, rng)
            return drawn

        def deal_link(name: str, below: Array, proportions: Array) -> Array:
            return assign(*_in_full(below), proportions, columns[name], counts[name], rng)

        shares = pass_down(structure, state.theta[rows], columns)
        return pass_up(structure, shares, [*tokens, *self.vectors], deal_leaf, deal_link)


def _tokens(modality: str, batch: Batch, rng: Generator) -> sparse.csr_array:
    counts = as_scipy(batch.values[modality])
    weights = np.repeat(batch.row_weights(modality).double().numpy(), np.diff(counts.indptr))
    rounded = np.floor(counts.data * weights + rng.random(counts.nnz)).astype(np.int64)
    tokens = sparse.csr_array((rounded, counts.indices, counts.indptr), counts.shape, copy=True)
    tokens.eliminate_zeros()
    return tokens


def _compressed(x: sparse.csr_array) -> tuple[Array, Array, Array]:
    return x.indptr.astype(np.int64), x.indices.astype(np.int32), x.data


def _in_full(counts: Array) -> tuple[Array, Array, Array]:
    """A dense matrix as compressed rows, with its zeros."""
    n_rows, size = counts.shape
    columns = np.tile(np.arange(size, dtype=np.int32), n_rows)
    return np.arange(n_rows + 1) * size, columns, counts.ravel()


def draw_dirichlet(
    concentration: Array, axis: int, rng: Generator, opposite: Array | None = None
) -> Array:
    """A fresh draw or, given an earlier one, a draw that tends to lie `opposite` it."""
    if opposite is not None and axis:
        return overrelax(opposite, concentration, rng)
    if opposite is not None:
        return overrelax(opposite.T.copy(), concentration.T.copy(), rng).T.copy()
    with interrupts.held_back():  # As in `in_threads`.
        gammas = draw_gammas(np.ascontiguousarray(concentration, float), rng)
    return gammas / gammas.sum(axis, keepdims=True)


def dispersed(
    model: DirichletModel, values: Mapping[str, Tensor], share: float
) -> dict[str, Tensor]:
    """Distributions of which a share is replaced by noise, and normals moved by so much of it."""
    found = {
        name: x.lerp(torch.randn_like(x).softmax(-1), share)
        for name, x in values.items()
        if name not in model.normal_sites()
    }
    for gaussian in model.gaussians.values():
        normals = gaussian.read(values)
        moves = share * torch.randn_like(normals.means)
        found |= gaussian.named(normals.moved(moves, torch.zeros_like(normals.factors)))
    return found
