import numpy as np
import pytest
from scipy.stats import kstest

from pyro_mmlda import MultimodalData, load
from pyro_mmlda.novelty.centres import Centres, Sources
from pyro_mmlda.novelty.features import Points

TOPICS = {name: np.random.default_rng(n).dirichlet([0.2] * 60, 5) for n, name in enumerate("ab")}
PLACES = 6 * np.eye(5)[:, :4]


def rows_of(classes, n_tokens=40, seed=0):
    rng = np.random.default_rng(seed)
    counts = {name: rng.multinomial(n_tokens, topics[classes]) for name, topics in TOPICS.items()}
    return MultimodalData(counts | {"place": rng.normal(PLACES[classes])})


KNOWN, NEW = np.arange(600) % 4, np.full(60, 4)


@pytest.fixture(scope="module")
def fit(deep):
    return deep(4, likelihoods={"place": "gaussian"}).fit(rows_of(KNOWN))


@pytest.mark.parametrize("modalities", [["a"], ["place"], ["a", "b"], ["a", "b", "place"]])
def test_known_rows_are_uniform_and_a_new_class_is_not_whatever_is_observed(fit, modalities):
    assert kstest(fit.novelty(rows_of(KNOWN, seed=1).select(modalities)), "uniform").statistic < 0.1
    assert np.median(fit.novelty(rows_of(NEW).select(modalities))) > 0.98


@pytest.mark.parametrize("n_tokens", [8, 20, 4000])
def test_a_rows_length_does_not_make_it_new(fit, n_tokens):
    known, new = (fit.novelty(rows_of(x, n_tokens, 1).select("ab")) for x in (KNOWN, NEW))
    assert (known > 0.95).mean() < 0.09
    assert (new > 0.95).mean() > 0.8


def test_a_few_fractional_counts_do_not_hide_the_lengths(deep):
    x = rows_of(KNOWN).matrices["a"].astype(float)
    x[0] /= 3
    short = rows_of(KNOWN, 8, 1).matrices["a"]
    assert (deep(4).fit(x).novelty(short) > 0.95).mean() < 0.09


def test_scaling_a_row_up_changes_nothing(fit):
    x = rows_of(KNOWN[:20], seed=1).matrices["a"]
    np.testing.assert_allclose(fit.novelty({"a": 100 * x}), fit.novelty({"a": x}), atol=1e-4)


def test_far_rows_keep_their_order_and_empty_ones_are_not_new(fit):
    found = fit.novelty({"place": np.outer([20, 100, 1e4, 1e8], np.ones(4))})
    assert (np.diff([0.99, *found, 1]) > 0).all()
    assert fit.novelty({"a": np.zeros((1, 60))}) == 0


def test_a_row_is_left_out_of_its_own_centre_exactly():
    rng = np.random.default_rng(0)
    x, members = rng.normal(size=(7, 3)), np.eye(2)[[0, 0, 0, 1, 1, 1, 1]]

    def points(values):
        return Points(values, (values**2).sum(1), np.ones(len(values)))

    empty, other = Centres.empty(points(x)), points(rng.normal(size=(1, 3)))
    without = empty.joined(points(x[1:]), members[1:]).log_distances(other)
    found = empty.joined(points(x), members).log_distances(
        other, Sources(points(x[:1]), members[:1])
    )
    np.testing.assert_allclose(found, without, rtol=1e-5)


def test_every_level_answers_and_a_saved_model_agrees(fitted, X, tmp_path):
    fitted.save(tmp_path / "model")
    odd = X | {"m1": X["m1"][:, ::-1]}
    for fit in fitted, load(tmp_path / "model"):
        np.testing.assert_array_equal(fit.novelty(odd, "c0"), fitted.novelty(X, "c0"))
        assert fit.novelty(odd, "c1").mean() > 0.9
        assert fit.novelty(odd).mean() > fit.novelty(X).mean() + 0.3
    np.testing.assert_allclose(
        fitted.novelty(MultimodalData(X)[[5]]), fitted.novelty(X)[5], atol=1e-5
    )


def test_the_summary_does_not_grow_with_the_rows(fit, deep):
    small = deep(4, likelihoods={"place": "gaussian"}).fit(rows_of(KNOWN[:20]))
    shapes = [x.familiar_.nodes["concept"].references.ratios.shape for x in (small, fit)]
    assert shapes[0] == shapes[1]
