"""An exact Gibbs sampler for the Dirichlet mMLDA.

It draws theta, psi and phi explicitly. Given them the rows are independent, so threads change
nothing, and no token needs to be stored.
"""

import math
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import TypeAlias

import numpy as np
import torch
from scipy import sparse

from pyro_mmlda.data.batch import Batch, as_scipy
from pyro_mmlda.data.matrices import Array
from pyro_mmlda.data.slices import even_slices
from pyro_mmlda.kernels.assignments import assign
from pyro_mmlda.models import sites
from pyro_mmlda.models.dirichlet import DirichletModel
from pyro_mmlda.runtime import interrupts

Arrays: TypeAlias = dict[str, Array]

_BLOCK_ENTRIES = 60_000
_MAX_BLOCKS = 32
_SETTLING_SWEEPS = 10


class _Block:
    """Some rows, with their own random stream."""

    def __init__(
        self,
        model: DirichletModel,
        tokens: Mapping[str, sparse.csr_array],
        rng: np.random.Generator,
        n_rows: int,
    ) -> None:
        self.model, self.rng = model, rng
        self.tokens = {
            name: (x.indptr.astype(np.int64), x.indices.astype(np.int32), x.data)
            for name, x in tokens.items()
        }
        self.theta = np.full((n_rows, model.n_top), 1 / model.n_top)
        self.top_counts = np.zeros(self.theta.shape, np.int64)
        # A concept's (rows, categories) counts, seen as compressed rows, are the topics' tokens.
        self.layouts = {
            concept: (
                np.arange(n_rows + 1) * size,
                np.tile(np.arange(size, dtype=np.int32), n_rows),
            )
            for concept, size in model.structure.n_categories.items()
        }

    def sweep(self, columns: Arrays, counts: Arrays) -> None:
        """Draw the assignments and then theta. `columns` holds each psi and phi transposed."""
        structure = self.model.structure
        if structure.n_topics:
            below = {c: self.theta @ columns[sites.links(c)].T for c in structure.members}
        else:
            below = dict.fromkeys(structure.members, self.theta)
        categories = {concept: np.zeros(p.shape, np.int64) for concept, p in below.items()}
        for modality, tokens in self.tokens.items():
            owners, name = structure.owners(modality), sites.components(modality)
            proportions = np.hstack([below[concept] for concept in owners])
            drawn = assign(*tokens, proportions, columns[name], counts[name], self.rng)
            for concept in owners:
                categories[concept] += drawn[:, structure.category_slice(concept, modality)]
        self.top_counts[:] = 0
        for concept, drawn in categories.items():
            if structure.n_topics:
                name, tokens = sites.links(concept), (*self.layouts[concept], drawn.ravel())
                drawn = assign(*tokens, self.theta, columns[name], counts[name], self.rng)
            self.top_counts += drawn
        self.theta = _dirichlet(self.top_counts + self.model.priors.alpha, 1, self.rng)


class Sweeper:
    """The state of one chain. Weighted or fractional counts are rounded to tokens at random."""

    def __init__(
        self,
        model: DirichletModel,
        batch: Batch,
        rng: np.random.Generator,
        n_threads: int | None = None,
    ) -> None:
        self.model, self.rng = model, rng
        tokens = {name: _tokens(name, batch, rng) for name in batch.values}
        # The blocks follow from the data alone, so any number of threads gives the same chain.
        n_blocks = min(_MAX_BLOCKS, 1 + sum(x.nnz for x in tokens.values()) // _BLOCK_ENTRIES)
        parts = even_slices(slice(0, len(batch)), max(1, math.ceil(len(batch) / n_blocks)))
        self.blocks = [
            _Block(
                model, {name: x[rows] for name, x in tokens.items()}, stream, rows.stop - rows.start
            )
            for rows, stream in zip(parts, rng.spawn(len(parts)), strict=True)
        ]
        self.n_threads = min(n_threads or torch.get_num_threads(), len(self.blocks))
        self.columns: Arrays = {}
        self.set_parameters(model.estimates.as_dict())

    def set_parameters(self, values: Mapping[str, torch.Tensor]) -> None:
        self.columns = {
            name: values[name].T.double().contiguous().numpy() + 1e-300
            for name in self.model.concentrations
        }

    def sweep_rows(self) -> Arrays:
        """Draw the assignments and theta, with psi and phi fixed. Returns their counts."""

        def work(blocks: list[_Block]) -> Arrays:
            counts = {name: np.zeros(x.shape, np.int64) for name, x in self.columns.items()}
            for block in blocks:
                block.sweep(self.columns, counts)
            return counts

        # Numba runs Python code to unpack a generator, and crashes if that code raises.
        with interrupts.held_back():
            if self.n_threads == 1:
                return work(self.blocks)
            shares = [self.blocks[first :: self.n_threads] for first in range(self.n_threads)]
            with ThreadPoolExecutor(self.n_threads) as pool:
                counted = list(pool.map(work, shares))
        return {name: np.sum([counts[name] for counts in counted], 0) for name in self.columns}

    def settle(self) -> None:
        """Begin theta afresh, and let it reach the posterior under the present psi and phi."""
        for block in self.blocks:
            block.theta[:] = 1 / self.model.n_top
        for _ in range(_SETTLING_SWEEPS):
            self.sweep_rows()

    def sweep(self) -> Arrays:
        """Draw everything once. Returns the counts behind psi and phi, transposed."""
        counted = self.sweep_rows()
        for name, counts in counted.items():
            self.columns[name] = _dirichlet(counts + self.model.concentrations[name], 0, self.rng)
        return counted

    def top_counts(self) -> Array:
        """(rows, topics): how many tokens the last sweep gave to each."""
        return np.concatenate([block.top_counts for block in self.blocks])

    def state(self) -> dict[str, torch.Tensor]:
        """The value of every latent site."""
        theta = np.concatenate([block.theta for block in self.blocks])
        arrays = {name: x.T for name, x in self.columns.items()}
        arrays[sites.proportions(self.model.top)] = theta
        like = self.model.origin
        return {
            name: torch.from_numpy(x).to(like).clamp_min(torch.finfo(like.dtype).tiny).contiguous()
            for name, x in arrays.items()
        }


def _tokens(modality: str, batch: Batch, rng: np.random.Generator) -> sparse.csr_array:
    counts = as_scipy(batch.values[modality])
    weights = np.repeat(batch.row_weights(modality).double().numpy(), np.diff(counts.indptr))
    rounded = np.floor(counts.data * weights + rng.random(counts.nnz)).astype(np.int64)
    tokens = sparse.csr_array((rounded, counts.indices, counts.indptr), counts.shape, copy=True)
    tokens.eliminate_zeros()
    return tokens


def _dirichlet(concentration: Array, axis: int, rng: np.random.Generator) -> Array:
    gammas = rng.standard_gamma(concentration) + 1e-150  # So that no product of two underflows.
    return gammas / gammas.sum(axis, keepdims=True)
