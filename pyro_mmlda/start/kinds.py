"""Whether a concept's categories are classes of rows or parts of them."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Generator, Tensor

from pyro_mmlda.start.choices import Choice
from pyro_mmlda.start.clustering import Clustering, Clusters
from pyro_mmlda.start.halves import Halves
from pyro_mmlda.start.parts import Parts
from pyro_mmlda.start.views import Counts

_TRIAL_STEPS = 15
_ALPHAS, _BETAS = (0.02, 0.3, 2.0), (0.05, 0.5)
_STANDARD_ERRORS = 3.0
_MOST_UNEXPLAINED, _MOST_OVERFITTED = 0.02, 0.5
"""Shares of the rows' shared variation."""
_MANY_CATEGORIES, _LEAST_ROWS_EACH = 30, 10
"""With fewer, parts predict text at most about 2% better than classes do, and classify worse."""
_LEAST_GAIN = 0.1
"""Distinct classes owe 0.2 to 0.4 of their evidence to the second half of their number."""


class Verdict(NamedTuple):
    kind: Choice
    alpha: float = _ALPHAS[0]
    """The one under which parts predict best."""
    is_exact: bool = False
    """Whether the rows vary just as the model says, so that its likelihood can be trusted."""


def has_many_categories(views: Mapping[str, Counts], rows: Clustering, size: int) -> bool:
    """Whether they could be the many topics of sparse rows, such as those of a text."""
    is_sparse = bool(views) and all(view.is_sparse() for view in views.values())
    return is_sparse and _MANY_CATEGORIES <= size <= int(rows.embedded.sum()) / _LEAST_ROWS_EACH


def kind_if_redundant(rows: Clustering, rough: Clusters) -> Choice | None:
    """Parts, if the rows do not have as many classes as there are rough clusters."""
    of_half = rows.rough(rough.members.shape[1] // 2).gain
    if 0 < (1 - _LEAST_GAIN) * rough.gain < of_half:
        return Choice("parts", "Half as many classes predict the rows nearly as well.")
    return None


def choose_kind(views: Mapping[str, Counts], rows: Clustering, clusters: Clusters) -> Verdict:
    members, size = clusters.members, clusters.members.shape[1]
    is_many = size >= _MANY_CATEGORIES
    # Mixtures of nearly as many categories as features can explain any rows.
    if not 1 < size <= sum(view.x.width for view in views.values()) * (0.5 if is_many else 0.75):
        return Verdict(Choice("classes", "With so few features or categories, no mixing shows."))
    halves = Halves.of(views, rows.generator)
    if not are_explained(halves, Parts.of(views, members).improved(views, _TRIAL_STEPS)):
        return Verdict(Choice("classes", "The rows vary in ways that no mixture of them would."))
    gains = _gains_of_mixing(views, halves, members, rows.generator)
    alpha = max(gains, key=lambda alpha: float(gains[alpha].sum()))
    # Rows that form one cloud, with no gaps in it, are predicted about as well either way.
    needed = -_STANDARD_ERRORS if alpha == _ALPHAS[-1] else _STANDARD_ERRORS / 2
    # Short rows overfit the trial's parts, but a cloud still shows in its liking for a large alpha.
    if (liking := _z_score(gains[alpha] - gains[_ALPHAS[0]])) > _STANDARD_ERRORS:
        needed = min(needed, -liking / 2)
    if _z_score(gains[alpha]) < needed:
        kind = Choice("classes", "One class predicts a row's tokens as well as a mixture.")
    else:
        kind = Choice("parts", "Mixtures explain the rows, and classes predict them no better.")
    return Verdict(kind, alpha, is_exact=True)


def are_explained(halves: Halves, parts: Parts) -> bool:
    """Whether the rows vary only as mixtures of these parts would."""
    shared, spanned = halves.shared_variation(parts)
    score, unexplained = _z_score(shared - spanned), float(1 - spanned.sum() / shared.sum())
    # Rows may also vary too little, as when a feature never comes twice.
    limit = _MOST_UNEXPLAINED if score > 0 else _MOST_OVERFITTED
    return not (abs(score) > _STANDARD_ERRORS and abs(unexplained) > limit)


def _gains_of_mixing(
    views: Mapping[str, Counts], halves: Halves, members: Tensor, generator: Generator
) -> dict[float, Tensor]:
    """By alpha: how much better parts than classes, fitted to other rows, predict each row."""
    folds = torch.randint(2, (len(members), 1), generator=generator).to(members.device)
    gains: dict[float, list[Tensor]] = {alpha: [] for alpha in _ALPHAS}
    for fitted in folds == 0, folds == 1:
        tested = ~fitted[:, 0] & (members.sum(1) > 0)
        scores = {
            b: halves.under_classes(Parts.of(views, members * fitted, beta=b)) for b in _BETAS
        }
        beta = max(scores, key=lambda beta: float(scores[beta][tested].sum()))
        # Unless the rows form one cloud, parts are found best under the least alpha.
        sharp, cloudy = (
            Parts.of(views, members * fitted, alpha=alpha, beta=beta).improved(views, _TRIAL_STEPS)
            for alpha in (_ALPHAS[0], _ALPHAS[-1])
        )
        for alpha, found in gains.items():
            parts = cloudy if alpha == _ALPHAS[-1] else replace(sharp, alpha=alpha)
            mixed = halves.under_parts(parts)
            found.append((mixed - scores[beta])[tested])
    return {alpha: torch.cat(found) for alpha, found in gains.items()}


def _z_score(terms: Tensor) -> float:
    return float(terms.sum() / (terms.std(correction=0) * len(terms) ** 0.5 + 1e-30))
