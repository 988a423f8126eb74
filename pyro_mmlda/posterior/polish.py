"""The last stage for parts: their decoders and links under each row's own posterior.

A row's proportions can make up for topics that lean towards one another, so EM and SVI hardly move
along that ridge, and a guide's errors tilt it. A quasi-Newton search of the evidence follows it.
"""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from scipy.optimize import minimize
from torch import Tensor

from pyro_mmlda.data.batch import Batch
from pyro_mmlda.data.matrices import Array
from pyro_mmlda.models.deep import DeepModel
from pyro_mmlda.models.likelihoods import Mixture
from pyro_mmlda.posterior.row_density import RowDensity, Tensors
from pyro_mmlda.posterior.rows import Proposals, RowPosteriors
from pyro_mmlda.runtime import interrupts

_N_PAIRS = 4
_LEAST_ROOT = 0.01
_NOISE_TOKENS = 5.0
"""The data cannot tell a feature's count from 0 within about so many, which blunts its prior."""


@torch.no_grad()
def polish(model: DeepModel, batch: Batch, latents: Tensors, n_passes: int, spread: bool) -> None:
    """Move a built-in model to the mode of its marginal posterior, from its rows' `latents`.

    With `spread`, the scale of the top node's prior is fitted too.
    """
    objective = _Objective(model.requires_grad_(False), batch, latents, spread)

    def stop_if_asked(_: Any) -> None:
        if interrupts.is_requested():
            raise StopIteration

    # The objective is a little rough, so the search ends when no step can be seen to gain.
    options = {"maxfun": n_passes, "maxcor": 30, "maxls": 4, "ftol": 0}
    first = objective.coordinates()
    best = minimize(
        objective, first, method="L-BFGS-B", jac=True, callback=stop_if_asked, options=options
    )
    objective.finish(best.x)
    model.requires_grad_(True)


class _Objective:
    """Minus the log-posterior, in coordinates of about equal curvature.

    Those of a decoder are the square roots of its expected counts, which can come down to 0.
    """

    def __init__(self, model: DeepModel, batch: Batch, latents: Tensors, spread: bool) -> None:
        self.model, self.points = model, torch.cat([*latents.values()], 1)
        self.density = RowDensity(model, batch, {n: x.shape[1] for n, x in latents.items()}, {})
        self.decoders = {m: x for m, x in model.likelihoods.items() if isinstance(x, Mixture)}
        self.tokens = {
            name: float(batch.totals[name] @ batch.row_weights(name)) / len(decoder.logits)
            for name, decoder in self.decoders.items()
        }
        self.log_spread = model.origin + math.log(model.topics.prior_scale)
        self.others = [*model.nodes.parameters(), *[self.log_spread] * spread]
        if model.prevalence_effects:
            self.others += model.prevalence_effects.parameters()
        # A row bears on one row of a matrix, and on every other parameter.
        self.units = [(len(batch) / (len(x) if x.dim() > 1 else 1)) ** 0.5 for x in self.others]
        half = torch.randn(_N_PAIRS, *self.points.shape).to(self.points)
        self.noise = torch.cat([half, -half])

    def coordinates(self) -> Array:
        parts = [2 * (self._counts(name) + 0.1).sqrt() for name in self.decoders]
        parts += [x * unit for x, unit in zip(self.others, self.units, strict=True)]
        return _flat(parts)

    def __call__(self, coordinates: Array) -> tuple[float, Array]:
        roots = self._move_to(coordinates)
        rows = RowPosteriors.find(self.density, self.points)
        self.points = self.density.run(rows.frame.origin, rows.frame.gains).numbers
        proposals = _centred(Proposals(self.density, rows.about_means(), self.noise))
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

    def finish(self, coordinates: Array) -> None:
        """Go there, and give every feature its prior count, as a posterior mean would."""
        self._move_to(coordinates)
        for name, decoder in self.decoders.items():
            decoder.logits.copy_((self._counts(name) + self.model.priors.beta[name]).log())

    def _move_to(self, coordinates: Array) -> list[Tensor]:
        """Returns the decoders' own."""
        parameters = [decoder.logits for decoder in self.decoders.values()] + self.others
        flat = self.points.new_tensor(coordinates).split([x.numel() for x in parameters])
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
        return sum((x.log_prior() for x in self.model.effects().values()), torch.stack(terms).sum())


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


def _flat(tensors: list[Tensor]) -> Array:
    return np.concatenate([x.numpy(force=True).ravel() for x in tensors], dtype=float)
