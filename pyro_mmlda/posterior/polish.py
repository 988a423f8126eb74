"""The last stage for parts: their decoders and links under each row's own posterior.

A row's proportions can make up for topics that lean towards one another, so EM and SVI hardly move
along that ridge, and a guide's errors tilt it. A quasi-Newton search of the evidence follows it.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from pyro_mmlda.data.batch import Batch
from pyro_mmlda.models.deep import DeepModel
from pyro_mmlda.models.likelihoods import Mixture
from pyro_mmlda.posterior.quasi_newton import descend
from pyro_mmlda.posterior.row_density import RowDensity, Tensors
from pyro_mmlda.posterior.rows import Proposals, RowPosteriors

_NOISE_OF_A_ROW = 0.02
_FIRMNESS = 0.4
"""The precision of a spread's logarithm about its usual value, for each latent of each row. Every
one adds a little error to its slope, which in short rows nothing else would resist."""
_LEAST_ROOT = 0.01
_NOISE_TOKENS = 5.0
"""The data cannot tell a feature's count from 0 within about so many, which blunts its prior."""


class Effort(NamedTuple):
    n_passes: int
    n_pairs: int
    """Of opposite draws, for each row in each pass."""


@torch.no_grad()
def polish(model: DeepModel, batch: Batch, latents: Tensors, effort: Effort, spread: bool) -> None:
    """Move a built-in model to the mode of its marginal posterior, from its rows' `latents`.

    With `spread`, the scale of the top node's prior is fitted too.
    """
    objective = _Objective(model.requires_grad_(False), batch, latents, effort.n_pairs, spread)
    noise = _NOISE_OF_A_ROW * len(batch)
    objective.finish(descend(objective, objective.coordinates(), effort.n_passes, noise))
    model.requires_grad_(True)


class _Objective:
    """Minus the log-posterior, in coordinates of about equal curvature.

    Those of a decoder are the square roots of its expected counts, which can come down to 0.
    """

    def __init__(
        self, model: DeepModel, batch: Batch, latents: Tensors, n_pairs: int, spread: bool
    ) -> None:
        self.model, self.points = model, torch.cat([*latents.values()], 1)
        self.density = RowDensity(model, batch, {n: x.shape[1] for n, x in latents.items()}, {})
        self.decoders = {m: x for m, x in model.likelihoods.items() if isinstance(x, Mixture)}
        self.tokens = {
            name: float(batch.totals[name] @ batch.row_weights(name)) / len(decoder.logits)
            for name, decoder in self.decoders.items()
        }
        self.usual_log_spread = math.log(model.topics.prior_scale)
        self.log_spread = model.origin + self.usual_log_spread
        self.others = [*model.nodes.parameters(), *[self.log_spread] * spread]
        if model.prevalence_effects:
            self.others += model.prevalence_effects.parameters()
        # A row bears on one row of a matrix, and with each of its latents on a spread.
        size = max(model.structure.sizes.values())
        self.units = [
            (len(batch) * (1 / len(x) if x.dim() > 1 else 2 * size)) ** 0.5 for x in self.others
        ]
        half = torch.randn(n_pairs, *self.points.shape).to(self.points)
        self.noise = torch.cat([half, -half])

    def coordinates(self) -> Tensor:
        parts = [2 * (self._counts(name) + 0.1).sqrt() for name in self.decoders]
        parts += [x * unit for x, unit in zip(self.others, self.units, strict=True)]
        return _flat(parts)

    def __call__(self, coordinates: Tensor) -> tuple[float, Tensor]:
        roots = self._move_to(coordinates)
        rows = RowPosteriors.find(self.density, self.points)
        modes = self.density.run(rows.frame.origin, rows.frame.gains).numbers
        self.points = modes.where(modes.isfinite().all(1, keepdim=True), self.points)
        proposals = _centred(Proposals(self.density, rows.proposal_frame(), self.noise))
        parameters = [decoder.logits for decoder in self.decoders.values()] + self.others
        with torch.enable_grad():
            for parameter in parameters:
                parameter.requires_grad_(True)
            self.model.topics.prior_scale = self.log_spread.exp()
            loss = -proposals.log_evidence().sum() - self._log_prior()
            slopes = torch.autograd.grad(loss, parameters, materialize_grads=True)
        for parameter in parameters:
            parameter.requires_grad_(False)
        units = [root / 2 for root in roots] + self.units
        return float(loss), _flat([x / unit for x, unit in zip(slopes, units, strict=True)])

    def finish(self, coordinates: Tensor) -> None:
        """Go there, and give every feature its prior count, as a posterior mean would."""
        self._move_to(coordinates)
        for name, decoder in self.decoders.items():
            decoder.logits.copy_((self._counts(name) + self.model.priors.beta[name]).log())

    def _move_to(self, coordinates: Tensor) -> list[Tensor]:
        """Returns the decoders' own."""
        parameters = [decoder.logits for decoder in self.decoders.values()] + self.others
        flat = coordinates.to(self.points).split([x.numel() for x in parameters])
        parts = [x.view_as(parameter) for x, parameter in zip(flat, parameters, strict=True)]
        roots = [x.abs().clamp_min(_LEAST_ROOT).copysign(x) for x in parts[: len(self.decoders)]]
        values = [2 * root.abs().log() for root in roots]
        values += [x / unit for x, unit in zip(parts[len(roots) :], self.units, strict=True)]
        for parameter, value in zip(parameters, values, strict=True):
            parameter.copy_(value)
        self.model.topics.prior_scale = float(self.log_spread.exp())
        return roots

    def _counts(self, modality: str) -> Tensor:
        return self.tokens[modality] * self.decoders[modality].logits.softmax(1)

    def _log_prior(self) -> Tensor:
        terms = [
            (self.model.priors.beta[name] - 1)
            * (self._counts(name) + _NOISE_TOKENS).double().log().sum()
            for name in self.decoders
        ]
        terms += [effects.log_prior() for effects in self.model.effects().values()]
        terms += [
            link.log_prior(_FIRMNESS * len(self.points))
            for _, link in self.model.nodes.items()
            if link.sizes
        ]
        firmness = _FIRMNESS * len(self.points) * self.model.topics.n_latents
        terms.append(-0.5 * firmness * (self.log_spread - self.usual_log_spread) ** 2)
        return torch.stack(terms).sum()


def _centred(proposals: Proposals) -> Proposals:
    """Moved to where the weighted draws have no slope, as the posterior has none on average.

    In a long row, even a small error there would swamp the slope in the decoders.
    """
    shift = torch.zeros_like(proposals.frame.origin, requires_grad=True)
    with torch.enable_grad():
        moved = proposals.frame._replace(origin=proposals.frame.points(shift))
        (slopes,) = torch.autograd.grad(replace(proposals, frame=moved).log_evidence().sum(), shift)
    step = slopes / (1 + slopes.square().sum(1, keepdim=True) / 4)
    return replace(proposals, frame=proposals.frame._replace(origin=proposals.frame.points(step)))


def _flat(tensors: list[Tensor]) -> Tensor:
    return torch.cat([x.flatten() for x in tensors]).double()
