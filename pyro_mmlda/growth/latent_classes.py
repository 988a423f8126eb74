"""Partitions of the rows into topics, judged from the rows' categories alone.

A row counts as one observation of each concept, however many tokens it has, so the number of
topics does not depend on row length.
"""

from collections.abc import Iterator, Mapping

import numpy as np
import torch
from scipy.special import betaln, entr, gammaln, softmax
from torch import Tensor

from pyro_mmlda.data.matrices import Array
from pyro_mmlda.growth.controller import Partition
from pyro_mmlda.runtime.isolation import numpy_generator

_CANDIDATES = 12
_TRIAL_STEPS = 2
_FINAL_STEPS = 10
_PRIOR_ROWS = 1.0
"""The Dirichlet prior of a topic's categories in one concept weighs as much as this many rows."""
_USUAL, _STRAY = 8.0, 1.0
"""The Beta prior of the share of a topic's rows that are in its usual category."""


class LatentClasses:
    """Under a latent-class model whose parameters are integrated out."""

    def __init__(self, categories: Mapping[str, Tensor]) -> None:
        joined = torch.cat(list(categories.values()), 1).double().numpy()
        # Rows with the same categories are handled once, so more rows cost little more.
        self.x, self.pattern, repeats = np.unique(
            joined, axis=0, return_inverse=True, return_counts=True
        )
        self.repeats = (repeats * self.x.any(1)).astype(float)[:, None]
        self.first_row = np.unique(self.pattern, return_index=True)[1]
        sizes = [members.shape[1] for members in categories.values()]
        self.concept_of = np.repeat(np.eye(len(sizes)), sizes, axis=0)
        self.prior = np.repeat(_PRIOR_ROWS / np.array(sizes), sizes)[:, None]
        self.has = self.x @ self.concept_of
        self.rng = numpy_generator()

    def whole(self) -> Partition:
        return self._partition(np.ones((len(self.x), 1)))

    def larger(self, current: Partition, attempt: int) -> Partition:
        """The best of several classes, each made of the rows that resemble a poorly fitted one."""
        shares = self._shares(current)
        surprise = -(shares * self._log_joint(shares)).sum(1) * self.repeats[:, 0] + 1e-12
        trials = []
        for seed in self.rng.choice(len(self.x), _CANDIDATES, p=surprise / surprise.sum()):
            n_concepts = int(self.has[seed].sum())
            needed = self.rng.integers(min(2, n_concepts), n_concepts + 1)
            taken = (self.x @ self.x[seed] >= needed)[:, None]
            trials.append(self._em(np.hstack([shares * ~taken, taken]), _TRIAL_STEPS))
        return self._partition(self._em(max(trials, key=self._evidence), _FINAL_STEPS))

    def smaller(self, current: Partition) -> Iterator[Partition]:
        """Without the emptiest class, and without the one whose rows another would take as well."""
        shares = self._shares(current)
        sizes = (shares * self.repeats).sum(0) + 1e-12
        joint = self._log_joint(shares)
        rivals = np.sort(joint, 1)[:, -2:]
        margins = (shares * self.repeats).T @ (rivals[:, 1] - rivals[:, 0]) / sizes
        for dropped in {sizes.argmin(), margins.argmin()}:
            rest = softmax(np.delete(joint, dropped, 1), 1)
            yield self._partition(self._em(rest, _TRIAL_STEPS))

    def _em(self, shares: Array, n_steps: int) -> Array:
        for _ in range(n_steps):
            shares = softmax(self._log_joint(shares), 1)
        return shares

    def _log_joint(self, shares: Array) -> Array:
        weighted = shares * self.repeats
        counts = self.x.T @ weighted + self.prior
        links = np.log(counts) - np.log(self.concept_of @ (self.concept_of.T @ counts))
        sizes = weighted.sum(0) + 1
        return self.x @ links + np.log(sizes / sizes.sum())

    def _evidence(self, shares: Array) -> float:
        """A lower bound on the log marginal likelihood: Dirichlet integrals, plus the entropy."""
        weighted, size = shares * self.repeats, shares.shape[1]
        counts = np.split(self.x.T @ weighted, self.concept_of.sum(0).cumsum().astype(int)[:-1])
        links = sum(_link_evidence(of_concept).sum() for of_concept in counts)
        sizes = gammaln(weighted.sum(0) + 1).sum() + gammaln(size) - gammaln(weighted.sum() + size)
        numberings = gammaln(size + 1)
        return float(links + sizes + numberings + (entr(shares) * self.repeats).sum())

    def _shares(self, partition: Partition) -> Array:
        return partition.members.double().numpy()[self.first_row]

    def _partition(self, shares: Array) -> Partition:
        members = (shares * (self.repeats > 0))[self.pattern]
        return Partition(torch.from_numpy(members).float(), self._evidence(shares))


def _link_evidence(counts: Array) -> Array:
    """The log marginal likelihood of each column of (categories, topics) counts.

    At even odds, a topic has any distribution over the categories, or one usual category and
    evenly spread strays. Without the second, every stray would cost a topic a parameter.
    """
    size, total, usual = len(counts), counts.sum(0), counts.max(0)
    free = (gammaln(counts + _PRIOR_ROWS / size) - gammaln(_PRIOR_ROWS / size)).sum(0)
    free -= gammaln(total + _PRIOR_ROWS) - gammaln(_PRIOR_ROWS)
    peaked = betaln(usual + _USUAL, total - usual + _STRAY) - betaln(_USUAL, _STRAY)
    peaked -= np.log(size) + (total - usual) * np.log(max(size - 1, 1))
    return np.logaddexp(free, peaked) - np.log(2)
