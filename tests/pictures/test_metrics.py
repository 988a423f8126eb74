import numpy as np
import pytest
from scipy import sparse

from pyro_mmlda import matched_accuracy, nmi, topic_coherence, topic_diversity


def test_matching_is_one_to_one():
    assert matched_accuracy(list("aaaabb"), [0, 0, 1, 1, 2, 2]) == pytest.approx(4 / 6)


def test_nmi_of_a_partition_split_in_two():
    # One bit is shared, between entropies of one bit and two.
    assert nmi([0, 0, 1, 1], [0, 1, 2, 3]) == pytest.approx(2 / 3)


@pytest.mark.parametrize("metric", [matched_accuracy, nmi])
@pytest.mark.parametrize("labels", [["a", None], [1.0, np.nan], ["a"]])
def test_every_row_needs_a_label(metric, labels):
    with pytest.raises(ValueError, match="label"):
        metric(labels, [0, 1])


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_coherence_of_pairs_that_always_never_and_sometimes_meet(form):
    counts = [[2, 5, 0, 1, 1], [1, 1, 0, 0, 1], [0, 0, 3, 1, 1], [0, 0, 1, 0, 0], [0, 0, 0, 0, 0]]
    pairs = np.eye(5)[[0, 0, 0, 0]] + np.eye(5)[[1, 2, 3, 4]]
    expected = [1, -1, 0, np.log(4 / 3) / np.log(2)]
    np.testing.assert_allclose(topic_coherence(pairs, form(counts), n_top=2), expected)


def test_coherence_needs_the_same_features():
    with pytest.raises(ValueError, match="same features"):
        topic_coherence(np.eye(3), np.ones((2, 4)))


def test_diversity_runs_from_copies_to_distinct_categories():
    assert topic_diversity(np.tile([0.7, 0.2, 0.1], (4, 1)), n_top=2) == 1 / 4
    assert topic_diversity(np.eye(4), n_top=1) == 1
