"""The likelihood of a sampler's tokens with their assignments summed out, and its slopes."""

from collections.abc import Mapping
from typing import TypeAlias

import numpy as np
from scipy import sparse

from pyro_mmlda.data.matrices import Array
from pyro_mmlda.kernels.assignments import expect, probabilities
from pyro_mmlda.kernels.normals import Normals
from pyro_mmlda.mcmc.sweeps import Sampler
from pyro_mmlda.mcmc.tree import Arrays, pass_down, pass_up, side_by_side
from pyro_mmlda.models import sites

Tokens: TypeAlias = Array | sparse.csr_array

_DENSE_SPEEDUP = 4
"""Dense arithmetic takes about this many entries in the time of one non-zero."""


class Marginal:
    """As a function of theta and of each psi and phi, transposed. The normals are held fixed."""

    def __init__(self, sampler: Sampler) -> None:
        self.structure, self.vectors = sampler.model.structure, sampler.vectors
        self.tokens = {name: quickest(x) for name, x in sampler.tokens.items()}
        # Each row of a real modality is a feature of its own, as when its tokens are assigned.
        for name, vectors in self.vectors.items():
            self.tokens[name] = sparse.diags_array(vectors.n_tokens.astype(float), format="csr")
        self.lengths = sum((x.sum(1) for x in self.tokens.values()), np.zeros(sampler.n_rows))

    def densities(self, normals: Mapping[str, Normals]) -> Arrays:
        """What stands for phi in each real modality."""
        return {sites.components(m): x.densities(normals[m]) for m, x in self.vectors.items()}

    def log_likelihood(self, theta: Array, columns: Arrays) -> Array:
        """Each row's, up to a constant."""
        shares, total = pass_down(self.structure, theta, columns), np.zeros(len(theta))
        for name, x in self.tokens.items():
            mixed, phi = side_by_side(self.structure, shares, name), columns[sites.components(name)]
            total += log_kernel(x, mixed, phi)
        return total

    def expected_counts(self, theta: Array, columns: Arrays) -> tuple[Array, Arrays]:
        """The mean of a sweep's counts, which is the log-likelihood's slope in the logarithms."""
        counts = {}

        def deal(site: str, x: Tokens, proportions: Array) -> Array:
            by_feature = columns[site]
            if isinstance(x, np.ndarray):
                ratios = proportions @ by_feature.T
                np.divide(x, ratios, out=ratios)
                counts[site] = by_feature * (ratios.T @ proportions)
                return proportions * (ratios @ by_feature)
            counts[site] = np.zeros(by_feature.shape)
            return expect(x.indptr, x.indices, x.data, proportions, by_feature, counts[site])

        def deal_leaf(modality: str, proportions: Array) -> Array:
            return deal(sites.components(modality), self.tokens[modality], proportions)

        shares = pass_down(self.structure, theta, columns)
        found = pass_up(self.structure, shares, self.tokens, deal_leaf, deal)
        return found[self.structure.top], counts


def log_kernel(x: Tokens, proportions: Array, by_feature: Array) -> Array:
    """Each row's sum of counts times log-probabilities."""
    if isinstance(x, np.ndarray):
        return np.einsum("rf,rf->r", x, np.log(proportions @ by_feature.T))
    terms = x.data * np.log(probabilities(x.indptr, x.indices, proportions, by_feature))
    return sparse.csr_array((terms, x.indices, x.indptr), x.shape).sum(1)


def n_entries(x: sparse.csr_array) -> float:
    """The non-zeros that would take as long as these tokens do in their quickest form."""
    return min(x.nnz, x.shape[0] * x.shape[1] / _DENSE_SPEEDUP)


def quickest(x: sparse.csr_array) -> Tokens:
    x = x.astype(float)
    return x.toarray() if n_entries(x) < x.nnz else x
