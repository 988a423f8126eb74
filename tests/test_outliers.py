"""No single row or cell decides a fit, and the weights follow the data smoothly."""

import copy

import numpy as np
import pytest
from scipy import sparse

from pyro_mmlda import DGCCA, GCCA, MultimodalData, Training, matched_accuracy
from pyro_mmlda.data.matrices import dense
from pyro_mmlda.data.outliers import Usual
from pyro_mmlda.data.schema import Schema
from pyro_mmlda.data.weights import Weights

LABELS = np.arange(200) % 4
OTHERS = np.arange(200) != 5
WILD = 999_999_999


@pytest.fixture
def counts():
    rng = np.random.default_rng(0)
    return {m: rng.multinomial(40, rng.dirichlet(np.full(30, 0.2), 4)[LABELS]) for m in "ab"}


def spoilt(X, where=(5, 0)):
    X = copy.deepcopy(X)
    for matrix in X.values():
        matrix[where] = WILD
    return X


def tamed(matrix, kind, observed=None):
    data = MultimodalData(matrix, observed and {"x": observed})
    return dense(Usual.of(data, Schema.of(data, {"x": kind})).tame(data, len(data)).matrices["x"])


@pytest.mark.parametrize("where", [(5, 0), 5], ids=["cell", "row"])
def test_the_other_rows_are_classified_as_without_a_wild_one(where, make, counts):
    with pytest.warns(UserWarning, match="modality '.'.* row 5"):
        fit = make(4).fit(X := spoilt(counts, where))
    assert matched_accuracy(LABELS[OTHERS], fit.predict(X)[OTHERS]) > 0.99
    assert fit.weights_ == {"a": 1, "b": 1}
    assert fit.sample(1)["a"].sum() == 40
    assert fit.category_sizes_["concept"].sum() == 200


def test_a_wild_reading_leaves_its_column_useful(deep):
    readings = np.random.default_rng(0).normal(8 * np.c_[LABELS % 2, LABELS // 2] + 100)
    with pytest.warns(UserWarning, match=r"1e\+09 at row 5, column 0"):
        fit = deep(4, likelihoods="gaussian").fit(X := spoilt({"x": readings}))
    assert matched_accuracy(LABELS[OTHERS], fit.predict(X)[OTHERS]) > 0.99


@pytest.mark.parametrize("estimator", [GCCA(2), DGCCA(2, random_state=0)], ids=["gcca", "dgcca"])
def test_a_wild_cell_makes_no_correlation_and_hides_none(estimator):
    rng = np.random.default_rng(0)
    shared = rng.normal(size=(200, 2))
    X = {name: rng.normal(shared, 0.2) for name in "ab"}
    expected = estimator.fit(X).score(X)
    with pytest.warns(UserWarning, match="row 5, column 0"):
        assert estimator.fit(spoilt(X)).score(X) == pytest.approx(expected, abs=0.05)


@pytest.mark.filterwarnings("ignore:In modality")
def test_a_wild_cell_among_later_or_validation_rows_changes_little(deep, counts):
    clean, wild = MultimodalData(counts)[:8], MultimodalData(spoilt(counts))[:8]
    training = Training(max_epochs=5, early_stopping=False)
    fits = [deep(4, training=training).fit(counts, validation=rows) for rows in (clean, wild)]
    np.testing.assert_allclose(*(fit.history_["validation_loss"] for fit in fits), rtol=0.3)
    fits = [copy.deepcopy(fits[0]).partial_fit(rows) for rows in (clean, wild)]
    np.testing.assert_allclose(*(fit.components_["a"] for fit in fits), atol=0.02)
    assert fits[1].history_["loss"].max() < 2 * fits[0].history_["loss"].max()


@pytest.mark.filterwarnings("ignore:In modality")
@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("kind", ["tokens", "real"])
def test_only_the_wild_cell_changes_and_the_callers_array_does_not(kind, form, counts):
    found = tamed(given := form(spoilt(counts)["a"]), kind)
    assert np.argwhere(found != dense(given)).tolist() == [[5, 0]]
    assert found[5, 0] <= counts["a"].max()


@pytest.mark.filterwarnings("ignore:In modality")
def test_a_very_long_row_keeps_its_proportions(counts):
    long = counts["a"] * np.where(OTHERS, 1, 10**6)[:, None]
    np.testing.assert_allclose(tamed(long, "tokens"), counts["a"], rtol=0.02)


@pytest.mark.filterwarnings("error")
def test_long_tails_rare_classes_and_missing_rows_are_left_alone():
    rng = np.random.default_rng(0)
    documents = rng.multinomial(rng.lognormal(4, 1, 2000).astype(int), np.full(50, 0.02))
    np.testing.assert_array_equal(tamed(documents, "tokens"), documents)
    places = rng.normal(1e4, 1, (1000, 2))
    places[::140] += 5000  # Every seventh row is in one of the groups that measure the range.
    places[1] = 0
    np.testing.assert_array_equal(tamed(places, "real", list(np.arange(1000) != 1)), places)


def test_without_weights_every_token_counts(make, counts):
    fit = make(1, weights=None).fit({"a": spoilt(counts)["a"]})
    assert fit.components_["a"][0, 0] > 0.99


def automatic_weight(X):
    data = MultimodalData(X)
    schema = Schema.of(data, dict.fromkeys(X, "tokens"))
    return Weights.resolve("auto", data, schema).multipliers["a"]


@pytest.mark.parametrize("modalities", ["a", "ab"])
@pytest.mark.parametrize(("width", "length"), [(2, 3), (30, 40), (1000, 900)])
def test_weights_have_no_cliff(modalities, width, length):
    x = np.random.default_rng(0).multinomial(length, np.full(width, 1 / width), 20)
    scales = 1.04 ** np.arange(-250, 80)
    weights = np.array([automatic_weight(dict.fromkeys(modalities, x * s)) for s in scales])
    assert np.abs(np.diff(np.log(weights))).max() < np.log(1.18)
    assert weights[0] * scales[0] * length == pytest.approx(200)


def test_a_dust_of_smoothing_does_not_make_counts_proportions():
    x = np.random.default_rng(0).multinomial(40, np.full(3000, 1 / 3000), 20)
    assert automatic_weight({"a": x + 1e-9}) == pytest.approx(1, abs=0.02)
