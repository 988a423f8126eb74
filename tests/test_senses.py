"""What a modality would tell of a row, and draws of the modalities that it lacks."""

import itertools

import numpy as np
import pandas as pd
import pytest
from scipy.stats import entropy, multinomial, norm

from pyro_mmlda import Concept, MultimodalData
from pyro_mmlda.engines import senses


def mutual_information(joint):
    return entropy(joint.sum(0)) + entropy(joint.sum(1)) - entropy(joint.ravel())


def outcome_chances(components, n_tokens):
    """(categories, every row of so many tokens)."""
    counts = itertools.product(range(n_tokens + 1), repeat=components.shape[1])
    rows = [row for row in counts if sum(row) == n_tokens]
    return np.stack([multinomial(n_tokens, p).pmf(rows) for p in components])


@pytest.fixture(scope="module")
def small():
    rng = np.random.default_rng(0)
    classes = np.arange(150) % 3
    sharp, vague = 0.1 + 0.7 * np.eye(3), 0.25 + 0.25 * np.eye(3)
    X = {"sharp": rng.multinomial(12, sharp[classes]), "vague": rng.multinomial(4, vague[classes])}
    return X | {"hint": rng.multinomial(2, sharp[classes])}


@pytest.mark.parametrize(("most_outcomes", "error"), [(8000, 1e-4), (0, 0.03)])
def test_the_gain_equals_enumeration(make, small, most_outcomes, error, monkeypatch):
    monkeypatch.setattr(senses, "_MOST_OUTCOMES", most_outcomes)
    monkeypatch.setattr(senses, "_LEAST_EACH", 1000)
    fit = make(3).fit(small)
    given = {"hint": pd.DataFrame([[1, 1, 0], [2, 0, 0], [0, 0, 0]], index=list("xyz"))}
    gains = fit.information_gain(given)
    assert list(gains.index) == list("xyz")
    assert list(gains["hint"] > 0) == [False, False, True]
    for name, n_tokens in ("sharp", 12), ("vague", 4):
        chances = outcome_chances(fit.components_[name], n_tokens)
        exact = [mutual_information(p[:, None] * chances) for p in fit.transform(given)]
        np.testing.assert_allclose(gains[name], exact, atol=error)


def test_the_gain_of_a_real_modality_equals_quadrature(deep, small):
    position = np.random.default_rng(1).normal(np.arange(150) % 3, 0.7)[:, None]
    fit = deep(3, likelihoods={"at": "gaussian"}).fit(small | {"at": position})
    own, given = fit.model_.likelihoods["at"], {"hint": [[1, 1, 0]]}
    scales = (own.normals().factors[:, 0] * own.unit).detach().numpy()
    chances = norm(fit.components_["at"], scales).pdf(np.linspace(-5, 7, 2000))
    exact = mutual_information(fit.transform(given).T * chances / chances.sum(1, keepdims=True))
    assert fit.information_gain(given)["at"][0] == pytest.approx(exact, abs=0.02)


def test_another_concepts_modality_tells_through_the_links(deep, small):
    concepts = {"a": Concept(3, ["sharp"]), "b": Concept(3, ["vague", "hint"])}
    fit, nothing = deep(concepts, 3).fit(small), {"hint": [[0, 0, 0]]}
    joint, margins = fit.links_["b"].T @ fit.links_["a"], [fit.transform(nothing, c) for c in "ba"]
    for _ in range(100):
        joint *= margins[0].T / joint.sum(1, keepdims=True)
        joint *= margins[1] / joint.sum(0)
    exact = mutual_information(joint @ outcome_chances(fit.components_["sharp"], 12))
    assert exact > 0.1
    assert fit.information_gain(nothing, "b")["sharp"][0] == pytest.approx(exact, abs=1e-3)


def test_missing_modalities_are_drawn_for_each_rows_own_category(fitted, X):
    X["m1"][::2] = np.nan
    given = {name: X[name] for name in ("m0", "m1")}
    drawn = fitted.sample(given=given, random_state=0)
    assert list(drawn) == ["m1", "m2"]
    np.testing.assert_array_equal(drawn["m1"][1::2], X["m1"][1::2])
    assert (drawn["m2"].sum(1) == 30).all()
    predicted = fitted.predict_modality(given, "m2")
    own, others = ((drawn["m2"] * np.log(p)).sum(1).mean() for p in (predicted, predicted.mean(0)))
    assert own > others + 5
    assert not np.array_equal(drawn["m2"], fitted.sample(given=given, random_state=1)["m2"])
    with pytest.raises(ValueError, match="Leave out n_rows"):
        fitted.sample(3, given=MultimodalData(X))


def test_missing_cells_are_filled(deep, small):
    places = np.random.default_rng(1).normal(10 * (np.arange(150) % 3)[:, None], 0.5, (150, 2))
    fit = deep(3, likelihoods={"at": "gaussian"}).fit(small | {"at": places})
    drawn = fit.sample(given=small | {"at": places * [1, np.nan]}, random_state=0)["at"]
    np.testing.assert_allclose(drawn[:, 0], places[:, 0], rtol=1e-6)
    assert np.median(abs(drawn[:, 1] - places[:, 1])) < 1.5
