"""What every topic model promises."""

import copy
import pickle
import random
import tracemalloc

import numpy as np
import pyro
import pytest
import torch
from scipy import sparse, stats
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV

from pyro_mmlda import (
    Concept,
    DeepMMLDA,
    MultimodalData,
    Priors,
    TokensPerRow,
    Training,
    matched_accuracy,
)
from pyro_mmlda.datasets import make_planted


def global_state():
    return (
        torch.get_rng_state().tolist(),
        np.random.get_state()[1].tolist(),  # noqa: NPY002
        random.getstate(),
        list(pyro.get_param_store().keys()),
        pyro.settings.get(),
        torch.get_num_threads(),
        torch.get_default_dtype(),
        torch.is_grad_enabled(),
    )


def test_results_have_the_documented_shapes_and_sums(fitted, X):
    shapes = [
        (fitted.transform(X), (90, 3)),
        (fitted.transform(X, concept="c1"), (90, 3)),
        (fitted.predict_modality({"m0": X["m0"]}, "m1"), (90, 12)),
        (fitted.inverse_transform(fitted.transform(X), "m1", None), (90, 12)),
        (fitted.components_["m1"], (3, 12)),
        (fitted.links_["c1"], (3, 3)),
    ]
    for result, shape in shapes:
        assert result.shape == shape
        np.testing.assert_allclose(result.sum(1), 1, rtol=1e-12)
    assert (fitted.category_sizes_["c1"] == np.bincount(fitted.predict(X, "c1"), minlength=3)).all()


def test_planted_categories_and_topics_are_recovered(fitted, planted):
    for level in [*planted.concepts, None]:
        labels = planted.labels[level or "topic"]
        assert matched_accuracy(labels, fitted.predict(planted.X, level)) > 0.93


def test_the_upper_layer_carries_information_between_concepts(fitted, planted, X):
    others = {"m0": X["m0"], "m1": X["m1"]}
    assert matched_accuracy(planted.labels["c2"], fitted.predict(others, "c2")) > 0.85
    overall = X["m2"].sum(0) / X["m2"].sum()
    gain = X["m2"] * np.log(fitted.predict_modality(others, "m2") / np.maximum(overall, 1e-9))
    assert gain.sum() / X["m2"].sum() > 0.2


def test_predict_modality_never_sees_its_target(fitted, X):
    scrambled = X | {"m2": X["m2"][::-1]}
    expected = fitted.predict_modality({"m0": X["m0"], "m1": X["m1"]}, "m2")
    np.testing.assert_array_equal(fitted.predict_modality(scrambled, "m2"), expected)


def test_pure_proportions_give_back_the_components(fitted):
    features = fitted.inverse_transform(np.eye(3), "m1", concept="c1")
    np.testing.assert_allclose(features, fitted.components_["m1"], atol=1e-6)
    through_links = fitted.links_["c1"] @ fitted.components_["m1"]
    features = fitted.inverse_transform(5 * np.eye(3), "m1", None)
    np.testing.assert_allclose(features, through_links, atol=1e-6)


def test_samples_resemble_the_training_rows(fitted, X):
    drawn = fitted.sample(3000)["m0"]
    assert (drawn.sum(1) == 30).all()
    np.testing.assert_allclose(drawn.mean(0) / 30, X["m0"].mean(0) / 30, atol=0.06)


@pytest.mark.parametrize("seed", [0, None])
def test_fitting_leaves_global_state_and_arrays_alone(seed, make, planted, X):
    pyro.param("mine", torch.ones(1))
    X["m0"][3], X["m1"] = np.nan, sparse.coo_array(X["m1"])
    original = copy.deepcopy(X)
    torch.set_default_dtype(torch.float64)
    try:
        with torch.no_grad():
            before = global_state()
            fit = make(planted.concepts, 3, random_state=seed).fit(X)
            fit.sample(2), fit.predict_modality(X, "m0"), fit.components_, fit.links_
            assert global_state() == before
    finally:
        torch.set_default_dtype(torch.float32)
    np.testing.assert_array_equal(X["m0"], original["m0"])
    np.testing.assert_array_equal(X["m1"].data, original["m1"].data)


def test_one_seed_gives_one_result_whatever_else_is_fitted(fitted, planted):
    expected = fitted.transform(planted.X)
    other = clone(fitted).set_params(random_state=1).fit(planted.X)
    again = clone(fitted).fit(dict(reversed(planted.X.items())))
    assert not np.array_equal(other.transform(planted.X), expected)
    np.testing.assert_array_equal(again.transform(planted.X), expected)
    np.testing.assert_array_equal(fitted.transform(planted.X), expected)


def test_a_rows_result_does_not_depend_on_the_others(fitted, X):
    data = MultimodalData(X)
    for method in fitted.transform, lambda rows: fitted.predict_modality(rows, "m1"):
        np.testing.assert_allclose(method(data[[17]]), method(data)[[17]], atol=1e-5)


def test_missing_modalities_and_rows_of_any_length(make, planted, X):
    X["m0"][:20], X["m1"][15:30], X["m2"][15], X["m2"][16] = np.nan, 0, 0, np.eye(12)[0]
    fit = make(planted.concepts, 3).fit(X)
    theta = fit.transform(X)
    assert matched_accuracy(planted.labels["topic"], theta.argmax(1)) > 0.85
    np.testing.assert_allclose(theta[15], 1 / fit.n_topics_, atol=1e-6)
    assert fit.category_sizes_["c0"].sum() == 89
    scores = fit.score_samples(X)
    assert np.isfinite(scores).all()
    assert scores[15] == pytest.approx(0, abs=0.05)


def test_an_absent_key_is_a_missing_modality(fitted, X):
    absent = fitted.transform({"m0": X["m0"]}, "c1")
    blank = {name: np.full_like(x, np.nan) for name, x in X.items()} | {"m0": X["m0"]}
    np.testing.assert_allclose(fitted.transform(blank, "c1"), absent, atol=1e-6)


def test_a_small_class_is_not_lost_to_half_of_a_large_one(make):
    rng = np.random.default_rng(0)
    labels = np.repeat([0, 1, 2, 3], [150, 60, 30, 4])
    counts = rng.multinomial(40, rng.dirichlet(np.full(15, 0.4), 4)[labels])
    assert matched_accuracy(labels, make(4).fit_predict(counts)) > 0.97


@pytest.mark.parametrize("counts", [np.ones((1, 3)), np.ones((5, 1)), np.eye(2), np.ones((9, 4))])
@pytest.mark.filterwarnings("ignore:.* rows cannot fill")
def test_degenerate_data_gives_finite_results(counts, make):
    concepts = {"a": Concept(4, ["x"]), "b": Concept(1, ["y"])}
    fit = make(concepts).fit({"x": counts, "y": counts})
    assert np.isfinite(fit.transform({"x": counts})).all()
    assert np.isfinite(fit.components_["x"]).all()


def test_uniform_topics_over_four_features_have_perplexity_four(make):
    counts = np.random.default_rng(0).multinomial(20, [0.7, 0.1, 0.1, 0.1], 30)
    fit = make(2).fit(counts)
    for tensor in fit.model_.state_dict().values():
        tensor.fill_(0.25)
    assert fit.perplexity(counts) == pytest.approx(4, rel=1e-5)


def test_perplexity_does_not_see_the_tokens_that_it_scores(make):
    noise = np.random.default_rng(0).multinomial(6, np.full(8, 1 / 8), 900)
    assert make(8).fit(noise[:300]).perplexity(noise[300:]) > 7.9


def test_proportions_classify_as_well_as_their_counts(make):
    planted = make_planted(120, 4, 4, 1, n_tokens=8)
    counts, labels = planted.X["m0"].to_numpy(), planted.labels["c0"]
    accuracy = matched_accuracy(labels, make(4).fit_predict(counts))
    normalised = make(4).fit(counts / 8)
    assert normalised.weights_ == {"x": pytest.approx(200)}
    assert matched_accuracy(labels, normalised.predict(counts / 8)) >= accuracy - 0.02 > 0.9


def test_weights_balance_long_modalities_unless_overridden(make, X):
    def weights(option, data):
        return make(3, weights=option).fit(data).weights_

    long = {"m0": 100 * X["m0"], "m1": X["m1"]}
    assert weights("auto", long) == {"m0": pytest.approx(200 / 3000), "m1": 1}
    assert weights("auto", {"m0": long["m0"]}) == {"m0": 1}
    assert weights(None, long) == {"m0": 1, "m1": 1}
    assert weights({"m1": 2}, long) == {"m0": pytest.approx(200 / 3000), "m1": 2}


def test_tokens_per_row_makes_a_rows_own_length_irrelevant(make, X):
    fit = make(3, weights=TokensPerRow({"m0": 60, "m1": 15})).fit({m: X[m] for m in ("m0", "m1")})
    stretched = {"m0": X["m0"] * np.arange(1, 91)[:, None], "m1": X["m1"]}
    assert fit.weights_ == {"m0": 2, "m1": 0.5}
    expected = fit.transform({"m0": X["m0"], "m1": X["m1"]})
    np.testing.assert_allclose(fit.transform(stretched), expected, atol=1e-4)


def test_a_shared_modality_is_split_between_its_concepts(make):
    planted = make_planted(200, 3, 3, 2, noise=1.0)
    said = [4 * np.eye(3)[planted.labels[concept]] for concept in ("c0", "c1")]
    X = planted.X | {"words": np.hstack(said)}
    concepts = {"c0": Concept(3, ["m0", "words"]), "c1": Concept(3, ["m1", "words"])}
    fit = make(concepts, 9).fit(X)
    assert set(fit.components_) == {"m0", "m1", ("c0", "words"), ("c1", "words")}
    np.testing.assert_array_equal(fit.components_["c0", "m0"], fit.components_["m0"])
    named = fit.predict_modality(planted.X, "words", concept="c1")[:, 3:].argmax(1)
    assert (named == planted.labels["c1"]).mean() > 0.9
    # No model can beat the nine equally likely rows. Counted twice, they would score about -11.
    assert -7 < fit.score({"words": X["words"]}) < -np.log(9)


def test_wide_sparse_input_is_never_made_dense(make):
    counts = sparse.random_array((2000, 20_000), density=5e-4, format="csr", rng=0)
    counts.data[:] = 1
    estimator = make(3)
    # The profiler is slow, and two steps take all the memory that more would.
    brief = {"training__max_epochs": 2, "sampling__warmup": 1, "sampling__draws": 1}
    estimator.set_params(**{key: x for key, x in brief.items() if key in estimator.get_params()})
    estimator.fit(counts[:50])
    with torch.profiler.profile(profile_memory=True) as profile:
        tracemalloc.start()
        estimator.fit(counts).transform(counts)
        numpy_peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    largest_tensor = max(event.self_cpu_memory_usage for event in profile.events())
    assert max(numpy_peak, largest_tensor) < 2000 * 20_000


def test_a_failed_fit_leaves_the_earlier_model_whole(fitted, X):
    fit, expected = copy.deepcopy(fitted), fitted.transform(X)
    with pytest.raises(ValueError, match="negative"):
        fit.fit(X | {"m2": -X["m2"][:, :5]})
    np.testing.assert_array_equal(fit.transform(X), expected)


def test_pickling_keeps_the_fit_and_cloning_drops_it(fitted, X):
    np.testing.assert_array_equal(
        pickle.loads(pickle.dumps(fitted)).transform(X), fitted.transform(X)
    )
    with pytest.raises(NotFittedError):
        clone(fitted).transform(X)


def test_grid_search_reaches_a_concepts_size(make, X):
    concepts = {"thing": Concept(2, ["m0"])}
    grid = {"concepts__thing__n_categories": [1, 3]}
    search = GridSearchCV(make(concepts), grid, cv=2).fit(MultimodalData({"m0": X["m0"]}))
    assert search.best_estimator_.n_categories_ == {"thing": 3}
    assert concepts["thing"].n_categories == 2


@pytest.mark.parametrize("width", [40, 200])
def test_the_topics_of_well_mixed_rows_are_recovered(width):
    rng = np.random.default_rng(0)
    topics = rng.dirichlet(np.full(width, 0.1), 6)
    counts = rng.multinomial(150, rng.dirichlet(np.full(6, 0.5), 800) @ topics)
    found = DeepMMLDA(6, random_state=0).fit(counts).components_["x"]
    assert (np.abs(topics[:, None] - found).sum(2).min(1) / 2).mean() < 0.08


def test_the_topics_of_few_short_rows_are_recovered():
    rng = np.random.default_rng(0)
    topics = rng.dirichlet(np.full(500, 0.05), 10)
    counts = rng.multinomial(30, rng.dirichlet(np.full(10, 0.3), 500) @ topics)

    def error(priors):
        found = DeepMMLDA(10, priors=priors, random_state=0).fit(counts).components_["x"]
        return (np.abs(topics[:, None] - found).sum(2).min(1) / 2).mean()

    # A stated anchor keeps the categories classes of rows.
    assert error(Priors()) < 0.2 < 0.3 < error(Priors(anchor=0.2))


def test_bursts_in_the_rows_of_true_classes_are_not_taken_for_parts():
    rng = np.random.default_rng(0)
    classes = 0.35 * rng.dirichlet(np.full(100, 0.1), 20) + 0.65 * rng.dirichlet(np.ones(100))
    bursty = rng.gamma(15 * np.repeat(classes, 60, 0))
    counts = rng.multinomial(200, bursty / bursty.sum(1, keepdims=True))
    assert kind_of(20, counts) == "classes"


def kind_of(n_categories, X):
    fit = DeepMMLDA(n_categories, training=Training(1, early_stopping=False), random_state=0).fit(X)
    return fit.start_.loc[("concept", "kind"), "value"]


@pytest.mark.parametrize(("n_classes", "are_parts"), [(8, True), (32, False)])
def test_categories_are_parts_only_if_they_outnumber_the_classes(n_classes, are_parts):
    counts = make_planted(640, n_classes, n_classes, 1, n_features=1000).X["m0"]
    assert (kind_of(32, counts) == "parts") == are_parts


def test_rounded_proportions_are_still_proportions(make):
    planted = make_planted(150, 4, 4, 1, n_tokens=60, n_features=200)
    rounded = np.round(planted.X["m0"].to_numpy() / 60, 2)
    assert matched_accuracy(planted.labels["c0"], make(4).fit_predict(rounded)) > 0.98


def test_huge_rows_are_scored_precisely(make):
    counts = np.random.default_rng(0).multinomial(10**8, [0.1, 0.2, 0.3, 0.4], 5)
    fit = make(1).fit(counts)
    exact = stats.multinomial.logpmf(counts, 10**8, fit.components_["x"][0])
    np.testing.assert_allclose(fit.score_samples(counts), exact, rtol=0.01, atol=0.5)
