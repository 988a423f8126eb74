"""Drawing the assignments of tokens, which is the inner loop of the Gibbs sampler."""

import numpy as np

from pyro_mmlda.data.matrices import Array
from pyro_mmlda.kernels.compiling import kernel

MANY_TOKENS = 32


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
    cumulative = np.empty(n_classes)
    for row in range(n_rows):
        for entry in range(offsets[row], offsets[row + 1]):
            column, left = columns[entry], counts[entry]
            if left == 0:
                continue
            total = 0.0
            for label in range(n_classes):
                total += proportions[row, label] * by_feature[column, label]
                cumulative[label] = total
            # Many tokens are dealt out by binomials, from the last class down, until few are left.
            last = n_classes - 1
            while left > MANY_TOKENS and last > 0 and cumulative[last] > 0:
                share = max(0.0, 1 - cumulative[last - 1] / cumulative[last])
                taken = rng.binomial(left, share)
                row_counts[row, last] += taken
                feature_counts[column, last] += taken
                left, last = left - taken, last - 1
            if last == 0:
                row_counts[row, 0] += left
                feature_counts[column, 0] += left
                continue
            for _ in range(left):
                threshold = rng.random() * cumulative[last]
                # Counting has no branch to mispredict, so it beats a search.
                label = 0
                for other in range(last):
                    label += cumulative[other] <= threshold
                row_counts[row, label] += 1
                feature_counts[column, label] += 1
    return row_counts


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
