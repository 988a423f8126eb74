"""The E step of an admixture, in which each token comes from one of its row's categories."""

from torch import Tensor

from pyro_mmlda.data.sparse_rows import SparseRows
from pyro_mmlda.kernels.sparse import SMALLEST_PROBABILITY, matmul, products_at


def explain(x: SparseRows, proportions: Tensor, by_feature: Tensor) -> tuple[Tensor, SparseRows]:
    """The log-likelihood's slope in the proportions, and each count over its probability.

    `proportions * slope` are the tokens that each row owes to each category, and
    `by_feature * transposed_matmul(ratios, proportions)` are those of each feature.
    """
    probabilities = products_at(x, proportions, by_feature).add_(SMALLEST_PROBABILITY)
    ratios = x.with_values(x.values / probabilities)
    return matmul(ratios, by_feature), ratios
