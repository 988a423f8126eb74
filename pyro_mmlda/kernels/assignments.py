"""Drawing the assignments of tokens, which is the inner loop of the Gibbs sampler."""

import numpy as np

from pyro_mmlda.data.matrices import Array
from pyro_mmlda.kernels.compiling import kernel

MANY_TOKENS = 32
_USUAL_COPIES, _MOST_WAITING = 4, 1024


@kernel
def assign(
    offsets: Array,
    columns: Array,
    counts: Array,
    proportions: Array,
    by_feature: Array,
    feature_counts: Array,
    rng: np.random.Generator,
) -> Array:
    """Give each token of the compressed rows to class l with odds `proportions[row, l]` times
    `by_feature[column, l]`.

    Adds to the (features, classes) `feature_counts`, and returns the (rows, classes) counts.
    """
    n_rows, n_classes = proportions.shape
    row_counts = np.zeros((n_rows, n_classes), np.int64)
    # For each of a row's tokens that has no class yet: its column, and the odds still to pass.
    waiting = np.empty(_MOST_WAITING + MANY_TOKENS, np.uint32)
    thresholds, spans = np.empty(len(waiting)), np.empty(len(waiting))
    order = np.zeros(n_classes + 1, np.uint32)
    for row in range(n_rows):
        shares, entry = proportions[row], offsets[row]
        _order_roughly(shares, order)
        while entry < offsets[row + 1]:
            n_waiting = np.uint64(0)
            while entry < offsets[row + 1] and n_waiting < _MOST_WAITING:
                column, count = np.uint32(columns[np.uint64(entry)]), counts[np.uint64(entry)]
                entry, total = entry + 1, 0.0
                for label in range(n_classes):
                    total += shares[label] * by_feature[column, label]
                # Many tokens are dealt out by binomials, class by class, until few are left.
                rest, turn = total, 0
                while count > MANY_TOKENS:
                    label, turn = order[turn], turn + 1
                    odds = shares[label] * by_feature[column, label]
                    is_all = odds >= rest or turn == n_classes
                    taken = count if is_all else rng.binomial(count, odds / rest)
                    row_counts[row, label] += taken
                    feature_counts[column, label] += taken
                    count, rest = count - taken, rest - odds
                # Most counts are small, and writing spare copies is quicker than a branch on them.
                for copy in range(_USUAL_COPIES):
                    place = n_waiting + np.uint64(copy)
                    waiting[place], thresholds[place], spans[place] = column, total, rest
                for copy in range(_USUAL_COPIES, count):
                    place = n_waiting + np.uint64(copy)
                    waiting[place], thresholds[place], spans[place] = column, total, rest
                n_waiting += np.uint64(count)
            for token in range(n_waiting):
                thresholds[token] -= spans[token] * rng.random()
            # A row has few large classes, so few tokens are still waiting after those.
            for turn in range(n_classes):
                label, n_left = order[turn], np.uint64(0)
                share, is_last = shares[label], turn == n_classes - 1
                for token in range(n_waiting):
                    column = waiting[token]
                    rest = thresholds[token] - share * by_feature[column, label]
                    is_taken = (rest < 0) | is_last
                    feature_counts[column, label] += is_taken
                    waiting[n_left], thresholds[n_left] = column, rest
                    n_left += np.uint64(not is_taken)
                row_counts[row, label] += np.int64(n_waiting - n_left)
                if not (n_waiting := n_left):
                    break
    return row_counts


@kernel
def _order_roughly(shares: Array, order: Array) -> None:
    """Fill `order`, which has one spare place, with the classes from the large to the small."""
    n_placed, ceiling = np.uint64(0), 1e300
    for floor in 1 / 4, 1 / 16, 1 / 64, -1.0:
        for label in range(len(shares)):
            order[n_placed] = label
            n_placed += np.uint64((shares[label] > floor) & (shares[label] <= ceiling))
        ceiling = floor


@kernel
def expect(
    offsets: Array,
    columns: Array,
    counts: Array,
    proportions: Array,
    by_feature: Array,
    feature_counts: Array,
) -> Array:
    """As `assign`, but with the expected counts in place of drawn ones."""
    n_rows, n_classes = proportions.shape
    row_counts = np.zeros((n_rows, n_classes))
    for row in range(n_rows):
        for entry in range(offsets[row], offsets[row + 1]):
            column, total = np.uint32(columns[entry]), 0.0
            for label in range(n_classes):
                total += proportions[row, label] * by_feature[column, label]
            ratio = counts[entry] / total
            for label in range(n_classes):
                owed = ratio * proportions[row, label] * by_feature[column, label]
                row_counts[row, label] += owed
                feature_counts[column, label] += owed
    return row_counts


@kernel
def probabilities(offsets: Array, columns: Array, proportions: Array, by_feature: Array) -> Array:
    """The sum of the odds of each entry of the compressed rows."""
    totals = np.zeros(len(columns))
    for row in range(len(proportions)):
        for entry in range(offsets[row], offsets[row + 1]):
            column, total = np.uint32(columns[entry]), 0.0
            for label in range(proportions.shape[1]):
                total += proportions[row, label] * by_feature[column, label]
            totals[entry] = total
    return totals
