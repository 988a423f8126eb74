"""`partial_fit` in closed form: new categories, new words and labels."""

import copy

import numpy as np
import pandas as pd
import pytest

from pyro_mmlda import RSBMMLDA, Concept, DeepMMLDA, Growth, Training, load, matched_accuracy
from pyro_mmlda.datasets import make_planted
from pyro_mmlda.online.moments import Moments, Points
from pyro_mmlda.start import parts

OPTIONS = {"training": Training(25, early_stopping=False), "random_state": 0}
LOOKS = np.random.default_rng(0).dirichlet(np.full(40, 0.3), 5)
PLACES = 6.0 * np.array([[0, 0], [1, 0], [0, 1], [1, 1], [2, 0]])


def things(*classes, each=12, seed=0):
    """Rows of these classes, one class after another, and the class of each."""
    rng, truth = np.random.default_rng([seed, *classes]), np.repeat(classes, each)
    return {"look": rng.multinomial(60, LOOKS[truth]), "place": rng.normal(PLACES[truth])}, truth


def robot(concepts, estimator=RSBMMLDA, **options):
    return estimator(concepts, likelihoods={"place": "gaussian"}, **OPTIONS | options)


def saying(word, n_rows=1):
    return pd.DataFrame({word: [1] * n_rows})


def n_numbers(fit):
    return fit.history_.size + sum(x.numel() for x in fit.modules_.state_dict().values())


@pytest.fixture(scope="module")
def first():
    return robot("auto").fit(things(0, 1)[0])


@pytest.mark.parametrize("way", ["row by row", "by class", "all mixed"])
def test_new_classes_get_categories_and_known_ones_do_not(way, first):
    fit, (early, _), (X, truth) = copy.copy(first), things(0, 1), things(2, 3, 4)
    calls = {"row by row": np.arange(36)[:, None], "by class": np.arange(36).reshape(3, 12)}
    for rows in calls.get(way, [np.random.default_rng(0).permutation(36)]):
        fit.partial_fit({name: x[rows] for name, x in X.items()})
    X, truth = things(0, 1, 2, 3, 4, seed=1)
    assert (first.n_topics_, fit.n_topics_) == (2, 5)
    assert matched_accuracy(truth, fit.predict(X)) > 0.95
    np.testing.assert_array_equal(fit.predict(early), first.predict(early))
    found = fit.predict_modality({"look": X["look"]}, "place")
    assert abs(found - PLACES[truth]).mean() < 0.6
    assert fit.partial_fit(X).n_topics_ == 5
    assert fit.category_sizes_["concept"].sum() == 120


def test_topics_grow_with_the_categories():
    planted = make_planted(150, 5, 5, noise=0.0)
    topics = planted.labels["topic"].to_numpy(int)
    concepts = {name: Concept("auto", x.modalities) for name, x in planted.concepts.items()}
    fit = RSBMMLDA(concepts, **OPTIONS)
    for rows in topics < 2, topics == 2, topics == 3, topics == 4:
        fit.partial_fit({name: x[rows] for name, x in planted.X.items()})
    assert fit.n_topics_ == 5
    assert matched_accuracy(topics, fit.predict(planted.X)) > 0.95
    assert matched_accuracy(planted.labels["c1"], fit.predict({"m0": planted.X["m0"]}, "c1")) > 0.9


def test_a_saved_model_goes_on_alike_and_does_not_grow_with_rows(first, tmp_path):
    fit = copy.copy(first).partial_fit(things(2)[0])
    fit.save(tmp_path / "model")
    before, loaded = n_numbers(fit), load(tmp_path / "model")
    for seed in range(1, 5):
        X = things(0, 1, 2, seed=seed)[0]
        np.testing.assert_array_equal(*(x.partial_fit(X).transform(X) for x in (fit, loaded)))
    assert n_numbers(fit) == before


def test_the_cap_holds_and_warns_until_it_is_raised(first):
    fit = copy.copy(first).set_params(growth=Growth(max_categories=3))
    with pytest.warns(UserWarning, match="cap of 3"):
        assert fit.partial_fit(things(2, 3)[0]).n_topics_ == 3
    assert fit.set_params(growth=Growth()).partial_fit(things(4)[0]).n_topics_ == 4


@pytest.mark.parametrize("way", ["new", "reserved", "absent", "missing"])
def test_a_word_taught_three_times_is_understood_and_said(way, tmp_path):
    X, truth = things(0, 1, 2)
    words = pd.DataFrame({"cup": truth == 0, "ball": truth == 1, "book": False})
    earlier = {"new": words[["cup", "ball"]], "reserved": words, "missing": words * np.nan}
    concepts = {"thing": Concept(3, ["look", "word", "place"])}
    fit = robot(concepts, DeepMMLDA)
    fit.partial_fit(X | ({"word": earlier[way].astype(float)} if way in earlier else {}))
    lessons = {"book": 2} if way in ("new", "reserved") else {"book": 2, "cup": 0, "ball": 1}
    for word, taught in lessons.items():
        for seed in range(3):
            fit.save(tmp_path / "model")
            fit = load(tmp_path / "model")
            fit.partial_fit(things(taught, each=1, seed=seed)[0] | {"word": saying(word)})
    for number, word in enumerate(["cup", "ball", "book"]):
        shown = things(number, each=1, seed=9)[0]
        assert fit.predict({"word": saying(word)}) == fit.predict(shown)
        assert fit.schema_.columns["word"][fit.predict_modality(shown, "word").argmax()] == word
    with pytest.raises(ValueError, match=r"'pen'.*partial_fit"):
        fit.predict({"word": saying("pen")})


def test_another_name_for_a_known_class_adds_no_category():
    X, truth = things(0, 1, each=30)
    fit = robot("auto").fit(X | {"word": 3 * pd.get_dummies(truth).add_prefix("name")})
    for seed in range(1, 9):
        fit.partial_fit(things(0, each=1, seed=seed)[0] | {"word": 3 * saying("mug")})
    assert fit.n_topics_ == 2
    assert fit.predict({"word": saying("mug")}) == fit.predict({"word": saying("name0")})


def test_a_later_modality_leaves_the_others_priors_as_they_were(monkeypatch):
    monkeypatch.setattr(parts, "_PARTS_WITH_A_FULL_PRIOR", 1)
    X = {"look": [[9, 0], [8, 1], [0, 9], [1, 8]], "word": [[3, 0]] * 2 + [[0, 3]] * 2}
    fit = DeepMMLDA({"c": Concept(2, list(X), kind="parts")}, random_state=0)
    assert fit.partial_fit({"look": X["look"]}).priors_.beta == {"look": 0.05}
    assert fit.partial_fit(X).priors_.beta == {"look": 0.05, "word": 0.1}


def test_an_awaited_modality_is_announced_and_may_be_real():
    X, truth = things(0, 1, 2)
    with pytest.warns(UserWarning, match=r"No row has the modalities \['place'\]"):
        fit = robot({"thing": Concept(3, ["look", "place"])}, DeepMMLDA).fit({"look": X["look"]})
    with pytest.raises(ValueError, match="not yet learnt from any row of modality 'place'"):
        fit.predict(X)
    assert matched_accuracy(truth, fit.partial_fit(X).predict({"place": X["place"]})) > 0.95


def test_gradient_steps_take_new_columns_and_refuse_the_rest():
    X = pd.DataFrame(things(0, 1)[0]["look"]).add_prefix("w")
    fit = DeepMMLDA({"c": Concept(2, ["a", "b"])}, likelihoods="product", **OPTIONS)
    fit.partial_fit({"a": X}).partial_fit({"a": X.assign(new=20)})
    np.testing.assert_array_equal(fit.transform({"a": X}), fit.transform({"a": X.assign(new=0)}))
    assert len(fit.history_) == len(fit.partial_fit({"a": X}).history_)
    with pytest.raises(ValueError, match="'b' was not in the first fit"):
        fit.partial_fit({"a": X, "b": X})
    with pytest.raises(ValueError, match="cannot use labels"):
        fit.partial_fit({"a": X}, labels=["cup"] * 24)
    assert (fit.n_rows_, fit.awaited_) == (72, ["b"])


def test_a_new_label_takes_a_new_category_or_an_unowned_one():
    names = np.array(["cup", "ball", "book", "pen"], dtype=object)
    X, truth = things(0, 1)
    growing = robot("auto").partial_fit(X, labels=names[truth])
    X, truth = things(0, 1, 2)
    fixed = robot(3, DeepMMLDA).partial_fit(X, labels=np.where(truth < 2, names[truth], None))
    for fit in growing, fixed:
        fit.partial_fit(things(2, 0, each=1)[0], labels=["book", "cup"])
        assert (fit.predict_label(X) == names[truth]).mean() > 0.9
    with pytest.raises(ValueError, match="4 labels but only 3 categories"):
        fixed.partial_fit(things(3, each=1)[0], labels=["pen"])


def test_moments_in_steps_are_those_of_all_rows():
    rng = np.random.default_rng(0)
    x, members = rng.normal(5, 2, (30, 3)), np.eye(2)[np.arange(30) % 2]
    moments, points = Moments.empty(1, 3), Points.of_reals(x, np.ones(30, bool))
    for rows in np.split(np.arange(30), [1, 7]):
        moments = moments.joined(points[rows], members[rows])
    np.testing.assert_allclose(moments.means[1], x[1::2].mean(0))
    np.testing.assert_allclose(moments.scatters[0], 15 * x[::2].var(0))


def test_a_new_label_names_the_category_that_its_row_is_already_in():
    X, truth = things(0, 1, 2)
    fit = robot("auto").partial_fit(X)
    fit.partial_fit(things(2, each=1)[0], labels=["book"])
    assert fit.n_topics_ == 3
    assert (
        fit.label_counts_[next(iter(fit.n_categories_))].names()[fit.predict(X)[truth == 2][0]]
        == "book"
    )
    assert fit.partial_fit(things(3, each=1)[0], labels=["pen"]).n_topics_ == 4
