"""Each view's own points, and how much it counts beside the others."""

from operator import attrgetter
from typing import NamedTuple

from torch import Generator, Tensor

from pyro_mmlda.data.batch import Values
from pyro_mmlda.start import kmeans, mixtures
from pyro_mmlda.start.embedding import MAX_RANK, directions, principal_components
from pyro_mmlda.start.views import Reals, View

_TRIAL_CLUSTERS, _TRIAL_PLACES, _ROWS_EACH = (3, 10), 30, 20
_HALF_SAY = 0.3
"""In nats a row: a view that clusters help this much to predict has half a full say."""
_BORROWED = 0.3
"""Told its cluster, a row gains more than when the cluster must be inferred from the row."""
_CLEAR_GAIN = 0.1


class _Trial(NamedTuple):
    points: Tensor
    members: Tensor
    gain: float


_gain = attrgetter("gain")


def weigh_views(views: list[View], generator: Generator) -> tuple[list[Tensor], list[float]]:
    """The points, and says that sum to 1. Noise has none, since no clusters predict it."""
    own = [_points(view, generator) for view in views]
    if len(views) == 1:
        return own, [1.0]
    trials = [
        max((_try(view, points, size, generator) for size in _TRIAL_CLUSTERS), key=_gain)
        for view, points in zip(views, own, strict=True)
    ]
    ranked, says = sorted(trials, key=_gain, reverse=True), []
    for view, trial in zip(views, trials, strict=True):
        # One token, such as a label, shows no clusters alone, but may follow another view's.
        other = next(rival for rival in ranked if rival is not trial)
        gain = max(trial.gain, _BORROWED * _foretold(view, other.members), 1e-3)
        says.append(gain / (gain + _HALF_SAY))
    return own, [say / sum(says) for say in says]


def _points(view: View, generator: Generator) -> Tensor:
    """Standardising would magnify a feature of noise, so a few real ones may keep their units."""

    def of(features: Values) -> Tensor:
        return principal_components(features, view.embedded, MAX_RANK, generator)

    standard = of(view.features())
    if not isinstance(view, Reals) or view.units is None:
        return standard
    both = standard, of(view.features().to_dense() * view.units)
    usual, as_given = (_try(view, x, _TRIAL_PLACES, generator) for x in both)
    return as_given.points if as_given.gain > usual.gain + _CLEAR_GAIN else standard


def _try(view: View, points: Tensor, most: int, generator: Generator) -> _Trial:
    seen, n_rows = view.embedded, int(view.embedded.sum())
    size = min(most, max(2, n_rows // _ROWS_EACH), n_rows)
    members = points.new_zeros(len(points), size)
    members[seen] = kmeans.cluster(directions(points[seen, : 3 * size]), size, generator, 1)[0]
    gain = mixtures.evidence([view], members) - mixtures.evidence([view], members.sum(1, True))
    return _Trial(points, members, gain / n_rows)


def _foretold(view: View, members: Tensor) -> float:
    """The nats that knowing a row's cluster gains on this view."""
    members = members * view.observed[:, None]
    if not members.any():
        return 0.0
    known, unknown = ((view.scorer(x)(0.5) * x).sum() for x in (members, members.sum(1, True)))
    return float((known - unknown) / members.sum())
