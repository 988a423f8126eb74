"""The start, the choice between classes and parts, and what training makes of them."""

import numpy as np
import pytest
import torch
from scipy.optimize import linear_sum_assignment
from scipy.special import softmax
from sklearn.cluster import AgglomerativeClustering
from sklearn.linear_model import LogisticRegression

from pyro_mmlda import RSBMMLDA, Concept, DeepMMLDA, GibbsMMLDA, Sampling, load, matched_accuracy
from pyro_mmlda.data.sparse_rows import SparseRows
from pyro_mmlda.datasets import load_digits, make_places, make_planted
from pyro_mmlda.start import classifiers, kmeans, neighbours
from pyro_mmlda.start.clustering import Clustering
from pyro_mmlda.start.views import Counts


def view(counts):
    return Counts(SparseRows.of(counts), torch.ones(len(counts)).bool(), torch.ones(len(counts)))


def admixture(n_tokens, n_rows=800):
    rng = np.random.default_rng(0)
    topics = rng.dirichlet(np.full(100, 0.05), 4)
    return rng.multinomial(n_tokens, rng.dirichlet(np.full(4, 0.2), n_rows) @ topics), topics


def kind_of(fit, concept="concept"):
    return fit.start_.loc[(concept, "kind"), "value"]


def test_scores_are_those_of_clusters_without_the_row():
    counts = np.random.default_rng(0).poisson(1.5, (12, 7))
    members = np.eye(3)[np.arange(12) % 3]
    expected = []
    for row in range(12):
        others = np.delete(members, row, 0).T @ np.delete(counts, row, 0) + 0.1
        expected.append(np.log(others / others.sum(1, keepdims=True)) @ counts[row])
    found = view(counts).scorer(torch.tensor(members).float())(0.1)
    np.testing.assert_allclose(found, expected, rtol=1e-4)


def test_merging_by_the_nearest_is_wards_method():
    points = torch.tensor(np.random.default_rng(0).normal(size=(40, 3))).float()
    merged = kmeans.merge_nearest(points, torch.eye(40), 5).argmax(1)
    assert matched_accuracy(AgglomerativeClustering(5).fit_predict(points), merged) == 1


def test_the_classifier_is_scikit_learns_logistic_regression():
    rng = np.random.default_rng(0)
    y = np.arange(90) % 3
    x = rng.normal(rng.normal(0, 0.5, (3, 4))[y])
    x = (x - x.mean(0)) / np.sqrt(x.var(0).sum())
    block = classifiers.Block(torch.tensor(x).float(), torch.ones(90, 1), torch.ones(4, 1), 1.0)
    effort = classifiers.Effort(n_steps=600)
    [(weight, _)] = classifiers.regress([block], torch.eye(3)[y], torch.zeros(90, 3), effort)
    peer = LogisticRegression(C=effort.prior_variance).fit(x, y)
    np.testing.assert_allclose(weight, peer.coef_.T, atol=0.05)


def test_clusters_come_from_their_own_generator_alone_and_need_few_candidates(monkeypatch):
    monkeypatch.setattr(neighbours, "_MAX_CANDIDATES", 100)
    planted, before = make_planted(600, 6, 6, 1), torch.get_rng_state()
    counts = planted.X["m0"].to_numpy()
    runs = [Clustering([view(counts)], torch.Generator().manual_seed(1)).divide(6) for _ in "ab"]
    assert runs[0].members.equal(runs[1].members)
    assert torch.get_rng_state().equal(before)
    assert matched_accuracy(planted.labels["c0"], runs[0].members.argmax(1)) == 1


@pytest.mark.parametrize("likelihood", ["mixture", "gaussian"])
def test_a_class_of_one_row_in_a_hundred_is_found_and_kept(likelihood):
    rng, y = np.random.default_rng(0), (np.arange(1010) < 11).astype(int)
    classes = rng.dirichlet(np.full(40, 0.5), 2)
    x = (
        rng.multinomial(50, classes[y])
        if likelihood == "mixture"
        else rng.normal(classes[y], 0.015)
    )
    fit = DeepMMLDA(2, likelihoods=likelihood, random_state=0).fit(x)
    found = fit.predict(x)
    assert matched_accuracy(y, found) == 1
    assert abs(fit.components_["x"][found[0]] - classes[1]).sum() / 2 < 0.2


def test_many_classes_of_little_contrast_survive_training():
    rng, y = np.random.default_rng(0), np.arange(600) % 60
    X = {m: softmax(rng.normal(rng.normal(0, 0.15, (60, 40))[y], 0.1), 1) for m in "ab"}
    assert matched_accuracy(y, DeepMMLDA(60, random_state=0).fit_predict(X)) > 0.97


def test_digits_are_classes_and_beat_k_means():
    digits = load_digits()
    fit = DeepMMLDA(10, random_state=0).fit(digits.X)
    assert kind_of(fit) == "classes"
    assert matched_accuracy(digits.labels.iloc[:, 0], fit.predict(digits.X)) > 0.82


def test_a_view_of_noise_has_no_say():
    planted = make_planted(300, 5, 5, 1, n_tokens=15)
    X = planted.X | {"noise": np.random.default_rng(0).normal(size=(300, 2))}
    fit = DeepMMLDA(5, likelihoods={"noise": "gaussian"}, random_state=0).fit(X)
    assert fit.start_.loc[("concept", "says"), "value"]["noise"] < 0.05
    assert matched_accuracy(planted.labels["c0"], fit.predict(X)) > 0.97


@pytest.mark.parametrize(("n_tokens", "most"), [(15, 0.1), (3000, 0.015)])
@pytest.mark.parametrize("extra", [{}, {"noise": np.random.default_rng(1).normal(size=(800, 1))}])
def test_an_admixture_is_taken_for_parts_and_recovered(n_tokens, most, extra):
    counts, topics = admixture(n_tokens)
    fit = DeepMMLDA(4, likelihoods=dict.fromkeys(extra, "gaussian"), random_state=0)
    gaps = (
        abs(topics[:, None] - np.asarray(fit.fit({"x": counts} | extra).components_["x"])).sum(2)
        / 2
    )
    assert kind_of(fit) == "parts"
    assert gaps[linear_sum_assignment(gaps)].mean() < most


def test_a_stated_kind_is_obeyed_and_saved(tmp_path):
    counts, topics = admixture(100, 300)
    X, errors = {"x": counts}, {}
    for kind in "classes", "parts":
        DeepMMLDA({"c": Concept(4, ["x"], kind=kind)}, random_state=0).fit(X).save(tmp_path / kind)
        fit = load(tmp_path / kind)
        assert fit.start_.loc[("c", "kind")].tolist() == [kind, "The concept states it."]
        assert fit.start_.loc[("c", "guide"), "value"] == ("held" if kind == "classes" else "free")
        errors[kind] = abs(topics[:, None] - fit.components_["x"]).sum(2).min(1).mean()
    assert errors["parts"] < errors["classes"]
    gibbs = GibbsMMLDA({"c": Concept(4, ["x"], kind="parts")}, sampling=Sampling(1, 1, 1)).fit(X)
    assert kind_of(gibbs, "c") == "parts"
    with pytest.raises(ValueError, match="kind of concept 'c'"):
        DeepMMLDA({"c": Concept(4, ["x"], kind="topics")}).fit(X)


def test_the_number_of_places_and_of_digits_is_found():
    assert (
        RSBMMLDA("auto", likelihoods="gaussian", random_state=0).fit(make_places().X).n_topics_ == 9
    )
    assert 5 <= RSBMMLDA("auto", random_state=0).fit(load_digits().X).n_topics_ <= 20


def test_a_label_has_a_say_although_it_is_one_token():
    rng, y = np.random.default_rng(0), np.arange(300) % 6
    X = {"words": rng.multinomial(12, rng.dirichlet(np.ones(40), 6)[y]), "label": np.eye(6)[y]}
    assert matched_accuracy(y, DeepMMLDA(6, random_state=0).fit_predict(X)) > 0.99


def test_places_on_a_line_are_not_divided_by_noise_or_by_a_discrete_column():
    rng, y = np.random.default_rng(0), np.arange(480) % 12
    x = np.c_[rng.normal(4 * y, 0.5), rng.normal(0, 0.5, 480), rng.random(480) < 0.1]
    fit = DeepMMLDA(12, likelihoods="gaussian", random_state=0)
    assert matched_accuracy(y, fit.fit_predict(x)) > 0.98


def test_a_rare_class_is_counted():
    rng, y = np.random.default_rng(0), (np.arange(1010) < 11).astype(int)
    counts = rng.multinomial(30, rng.dirichlet(np.full(200, 0.2), 2)[y])
    assert RSBMMLDA("auto", random_state=0).fit(counts).n_topics_ == 2


def test_gibbs_finds_places_among_missing_cells():
    made = make_places(n_rows=450)
    x = made.X["position"].mask(np.random.default_rng(0).random((450, 2)) < 0.1)
    fit = GibbsMMLDA(9, likelihoods="gaussian", sampling=Sampling(1, 10, 10), random_state=0).fit(x)
    assert matched_accuracy(made.labels["place"], fit.predict(made.X["position"])) > 0.98
