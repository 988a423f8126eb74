import copy
import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from pyro_mmlda import matched_accuracy, nmi, topic_coherence, topic_diversity
from pyro_mmlda.data.labelled_array import columns_of, with_labels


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


@pytest.mark.parametrize("metric", [matched_accuracy, nmi])
def test_rows_in_another_order_are_refused(metric):
    labels = pd.Series(list("aabbb"), index=list("vwxyz"))
    assert metric(labels, labels) == metric(labels[::-1], labels[::-1].to_numpy()) == 1
    with pytest.raises(ValueError, match="Row 0 is labelled 'z' in categories but 'v' in labels"):
        metric(labels, labels[::-1])


@pytest.mark.parametrize("metric", [matched_accuracy, nmi])
def test_labels_may_be_of_any_type_but_no_category_may_be_missing(metric):
    for labels in [True, True, False], np.array([1, 1, "a"], object), np.array([2, 2, 3], object):
        assert metric(labels, [0, 0, 1]) == 1
    with pytest.raises(ValueError, match="Row 1 of categories is missing"):
        metric([0, 1], [0, np.nan])


@pytest.fixture
def words(planted):
    return planted.X["m0"].add_prefix("w")


@pytest.fixture
def components(words):
    values = np.random.default_rng(0).dirichlet(np.ones(12), 3)
    return with_labels(values, list(words.columns))


def test_coherence_aligns_labelled_columns(components, words):
    expected = topic_coherence(np.asarray(components), words.to_numpy(), 4)
    rolled = words[np.roll(words.columns, 5)]
    frame = pd.DataFrame(components, columns=words.columns)
    assert not np.allclose(topic_coherence(components, rolled.to_numpy(), 4), expected)
    for labelled in components, frame, frame.iloc[:, ::-1], frame.astype(object):
        np.testing.assert_allclose(topic_coherence(labelled, rolled, 4), expected)
    np.testing.assert_allclose(topic_coherence(components, rolled > 0, 4), expected)
    with pytest.raises(ValueError, match="Column 3 of counts is labelled 'cup', but was 'w3'"):
        topic_coherence(components, words.rename(columns={"w3": "cup"}))


def test_coherence_aligns_a_frame_with_the_fit(fitted, planted):
    components, counts = fitted.components_["m0"], planted.X["m0"]
    np.testing.assert_array_equal(
        topic_coherence(components, counts[counts.columns[::-1]], 4),
        topic_coherence(components, counts.to_numpy(), 4),
    )


def test_components_keep_their_labels_while_the_columns_stay(components, words):
    for kept in (
        components[1:],
        components[[2, 0], :],
        components[np.array([True, False, True]), ...],
        components.copy(),
        components.astype(np.float32),
        copy.copy(components),
        copy.deepcopy(components),
        pickle.loads(pickle.dumps(components, protocol=5)),
    ):
        assert columns_of(kept) == tuple(words.columns)


def test_components_otherwise_behave_as_a_plain_array(components):
    plain = np.asarray(components)
    for use in (
        lambda x: x[:, ::-1],
        lambda x: x[..., np.arange(12)[::-1]],
        lambda x: x[0],
        lambda x: x[0, 1],
        lambda x: x[x > 0.1],
        lambda x: x @ np.eye(12)[::-1],
        lambda x: 2 * x,
        lambda x: x.sum(),
        lambda x: x.mean(0),
        lambda x: np.roll(x, 1, axis=1),
        np.sort,
        repr,
    ):
        assert type(use(components)) is type(use(plain))
        np.testing.assert_array_equal(use(components), use(plain))
    assert columns_of(components.T) is columns_of(components.take([1, 0], axis=1)) is None


def test_diversity_takes_any_matrix_of_numbers_and_refuses_others():
    for form in pd.DataFrame, lambda x: x > 0, lambda x: x.astype(object):
        assert topic_diversity(form(np.eye(4)[[0, 0, 1]]), n_top=1) == 2 / 3
    with pytest.raises(ValueError, match=r"not shape \(4,\)"):
        topic_diversity(np.ones(4))
    with pytest.raises(ValueError, match="Category 1 of components holds NaN"):
        topic_diversity([[1, 0], [np.nan, 1]])
