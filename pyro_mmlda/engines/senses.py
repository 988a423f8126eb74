"""What each modality would tell of a row's category, as in active perception.

See Taniguchi et al., 2018. The row is taken to be of one category in each node, and an
observation to come from the category of its own concept.
"""

import itertools
import math
from collections.abc import Container, Mapping
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor

from pyro_mmlda.data.batch import Batch
from pyro_mmlda.data.matrices import Array
from pyro_mmlda.distributions.multinomial import FactorisedMultinomial, log_coefficient
from pyro_mmlda.engines.base import Engine
from pyro_mmlda.posterior.information import Experience
from pyro_mmlda.runtime.isolation import seeded

_NUMBERS, _MOST_OUTCOMES, _LEAST_EACH = 50_000, 8000, 8
"""Outcomes are drawn until they hold so many numbers, within limits."""
_SCALING_STEPS = 30


class Outcomes(NamedTuple):
    """Observations of a modality that stand for all: every possible one, or draws."""

    concept: str
    likelihoods: Tensor
    """(outcomes, the concept's categories), up to a factor for each outcome."""
    chances: Tensor
    """The same shape. Each category's chances of the outcomes sum to 1."""


class Senses:
    """Every row is judged by the same outcomes, so its gains do not depend on the other rows."""

    @torch.no_grad()
    def __init__(
        self,
        engine: Engine,
        node: str,
        modalities: Container[str],
        experience: Experience,
        sizes: Mapping[str, Array],
    ) -> None:
        """`sizes` has the training rows in each concept's categories."""
        self.engine, self.node, structure = engine, node, engine.model.structure
        self.shares = {
            c: engine.model.origin.new_tensor((n + 0.5) / (n + 0.5).sum()) for c, n in sizes.items()
        }
        self.outcomes: dict[str, list[Outcomes]] = {}
        for number, name in enumerate(structure.widths):
            if name in modalities:
                owners = [node] if node in structure.owners(name) else structure.owners(name)
                # Its own seed, so that no gain depends on which others are asked for.
                with seeded(number, engine.model.origin.device):
                    self.outcomes[name] = [self._outcomes(name, c, experience) for c in owners]
        found = list(itertools.chain(*self.outcomes.values()))
        links = {child: x.double() for child, x in engine.links().items()}
        self.joints = {x.concept: self._joint(x.concept, links) for x in found if x.concept != node}
        largest = max(structure.sizes.values())
        self.width = largest * max((max(len(x.chances), largest) for x in found), default=1)
        """How many numbers a row takes."""

    @torch.no_grad()
    def gains(self, batch: Batch) -> Tensor:
        """(rows, modalities)."""
        shares = {node: x.double() + 1e-12 for node, x in self.engine.proportions(batch).items()}
        own, names = shares[self.node], list(self.engine.model.structure.widths)
        joints = {c: _with_margins(joint, shares[c], own) for c, joint in self.joints.items()}
        found = own.new_zeros(len(batch), len(names))
        for name, each in self.outcomes.items():
            gains = [_information(x, joints.get(x.concept), own) for x in each]
            gain = reduce(torch.maximum, gains).clamp_min(0)
            found[:, names.index(name)] = (
                gain * ~batch.observed[name] if name in batch.observed else gain
            )
        return found

    def _outcomes(self, modality: str, concept: str, experience: Experience) -> Outcomes:
        engine, model = self.engine, self.engine.model
        size, likelihood = model.structure.sizes[concept], model.likelihoods[modality]
        # Other concepts that share the modality give it their usual mixtures.
        shares = {c: x.expand(size, -1) for c, x in self.shares.items()}
        pure = model.mix(modality, shares | {concept: torch.eye(size).to(model.origin)})
        length = experience.lengths[modality]
        if likelihood.kind == "tokens":
            length = max(1, round(experience.token_weight(modality, "tokens")))
        with engine.at_fit(blank := engine.blank_batch(size)):
            row = likelihood(pure, length * blank.totals[modality])
        width = row.event_shape[0]
        n_outcomes = min(_MOST_OUTCOMES, _NUMBERS // width)
        is_multinomial = isinstance(row, FactorisedMultinomial)
        if (
            is_multinomial
            and math.comb(int(length) + width - 1, min(int(length), width - 1)) <= n_outcomes
        ):
            x = _all_rows(int(length), width).to(pure)
            logs = _log_kernels(row, x)
            return Outcomes(
                concept, logs.softmax(1), (logs + log_coefficient(x)[:, None]).softmax(0)
            )
        n_each = max(_LEAST_EACH, n_outcomes // size)
        x = row.sample((n_each,)).flatten(0, 1)
        if is_multinomial:
            logs = _log_kernels(row, x)
        else:
            step = max(1, 20 * _NUMBERS // (size * max(size, width)))
            logs = torch.cat([row.log_prob(part[:, None]) for part in x.split(step)]).double()
        return Outcomes(
            concept, logs.softmax(1), torch.eye(size).to(logs).repeat(n_each, 1) / n_each
        )

    def _joint(self, concept: str, links: Mapping[str, Tensor]) -> Tensor:
        """(a concept's categories, the node's), through their nearest common ancestor."""
        structure = self.engine.model.structure
        theirs, ours = structure.lineage(concept), structure.lineage(self.node)
        common = next(node for node in theirs if node in ours)
        size = structure.sizes[common]
        identity = torch.eye(size).to(next(iter(links.values())))

        def down(lineage: list[str]) -> Tensor:
            steps = (links[node] for node in reversed(lineage[: lineage.index(common)]))
            return reduce(torch.matmul, steps, identity)

        shares = self.shares[common].double()[:, None] if common in self.shares else 1 / size
        return down(theirs).T @ (shares * down(ours))


def _log_kernels(row: FactorisedMultinomial, x: Tensor) -> Tensor:
    return x.double() @ row.probs.double().clamp_min(1e-30).log().T


def _all_rows(n_tokens: int, width: int) -> Tensor:
    """Every way to deal the tokens out over the features, by stars and bars."""
    bars = torch.tensor(
        [
            (-1, *x, n_tokens + width - 1)
            for x in itertools.combinations(range(n_tokens + width - 1), width - 1)
        ]
    )
    return bars.diff() - 1


def _with_margins(joint: Tensor, first: Tensor, second: Tensor) -> Tensor:
    """(rows, a, b). Evidence at either end rescales a joint's rows or columns, so this finds it."""
    joint, across = joint + 1e-12, torch.ones_like(second)
    for _ in range(_SCALING_STEPS):
        down = first / (across @ joint.T)
        across = second / (down @ joint)
    return down[:, :, None] * joint * across[:, None]


def _information(outcomes: Outcomes, joint: Tensor | None, own: Tensor) -> Tensor:
    """The mean divergence of the node's posterior from `own`. No joint means the same node."""
    after = outcomes.likelihoods * own[:, None] if joint is None else outcomes.likelihoods @ joint
    after /= after.sum(2, keepdim=True)
    divergences = after.xlogy(after / own[:, None]).sum(2)
    return ((divergences @ outcomes.chances) * (own if joint is None else joint.sum(2))).sum(1)
