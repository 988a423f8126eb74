"""The clusters of a concept that has labels: one or more a label, and any that no label reaches."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import one_hot, pad

from pyro_mmlda.data.label_codes import Label, LabelCodes
from pyro_mmlda.start import kmeans
from pyro_mmlda.start.aspects import aspects_of
from pyro_mmlda.start.choices import Choice
from pyro_mmlda.start.clustering import Clustering, Clusters
from pyro_mmlda.start.embedding import directions
from pyro_mmlda.start.spreading import spread_labels

_NEARLY_AS_GOOD = 0.95


class LabelledClusters(NamedTuple):
    members: Tensor
    """One-hot (rows, clusters), in the order of their labels."""
    owners: list[Label | None]
    """Each cluster's label."""
    says: list[float]


def cluster_by_labels(rows: Clustering, labels: LabelCodes, usual: Tensor) -> LabelledClusters:
    """As many clusters as the label-free `usual` ones, and at least one for each label."""
    n_labels = len(labels.values)
    size = max(n_labels, usual.shape[1])
    given = one_hot(torch.from_numpy(labels.codes) + 1, n_labels + 1)[:, 1:].to(usual)
    spread = spread_labels(aspects_of(rows, size), given, rows.present, rows.generator)
    unreached = _unreached(usual, given, size - n_labels)
    of_labels = spread.members * (1 - unreached.sum(1, keepdim=True))
    owned = _divided(of_labels, usual, directions(rows.points), size - unreached.shape[1])
    owners: list[Label | None] = [
        labels.values[n] for n in (owned.T @ of_labels).argmax(1).tolist()
    ]
    members = torch.cat([owned, unreached], 1)
    members = pad(members, (0, size - members.shape[1]))
    return LabelledClusters(members, owners + [None] * (size - len(owners)), spread.says)


def choose_trust(labelled: Clusters, usual: Clusters) -> Choice:
    """Whether the likelihood may judge how far a row's own modalities are to be believed."""
    if labelled.gain >= _NEARLY_AS_GOOD * usual.gain > 0:
        return Choice("learned", "The labels explain the data about as well as any clusters.")
    return Choice("fixed", "Other clusters explain more, so training would distrust the labels.")


def _unreached(usual: Tensor, given: Tensor, most: int) -> Tensor:
    """The largest clusters without a labelled row, which may be classes that nobody has named.

    They are so only if the labels follow these clusters at all: if two labelled rows of one
    cluster agree more often than not.
    """
    counts = usual.T @ given
    totals = counts.sum(1)
    are_followed = 2 * (counts * (counts - 1)).sum() >= (totals * (totals - 1)).sum()
    sizes = usual.sum(0) * (totals == 0) * are_followed
    largest = sizes.argsort(descending=True, stable=True)
    return usual[:, largest[: min(most, int(sizes.count_nonzero()))]]


def _divided(of_labels: Tensor, usual: Tensor, points: Tensor, most: int) -> Tensor:
    """Each label's rows, cut along the usual clusters, and merged by Ward's method to `most`."""
    if most == of_labels.shape[1]:
        return of_labels
    seen = of_labels.any(1)
    pairs = of_labels.argmax(1) * usual.shape[1] + usual.argmax(1)
    pieces = one_hot(pairs[seen].unique(return_inverse=True)[1]).double()
    # Labels are set so far apart that any merger within one costs less.
    apart = torch.cat([points, 2 * len(points) ** 0.5 * of_labels], 1)[seen].double()
    merged = kmeans.merge_nearest(apart, pieces, most).float()
    return merged.new_zeros(len(seen), merged.shape[1]).index_put((seen,), merged)
