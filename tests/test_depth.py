"""Concepts above concepts, to any depth."""

import functools

import numpy as np
import pytest
from matplotlib.figure import Figure

from pyro_mmlda import (
    RSBMMLDA,
    Concept,
    DeepMMLDA,
    GibbsMMLDA,
    Sampling,
    load,
    matched_accuracy,
    plots,
    write_report,
)
from pyro_mmlda.datasets import make_tree

LOWEST = ["m0.0", "m0.1", "m0.2", "m1.0", "m1.1", "m1.2", "m2.0", "m2.1", "m2.2"]


@functools.cache
def three_levels(make):
    tree = make_tree(150, [3, 4, 5], n_features=20)
    return tree, make(tree.concepts).fit(tree.X)


@pytest.mark.parametrize("estimator", [DeepMMLDA, RSBMMLDA, GibbsMMLDA])
@pytest.mark.parametrize(("sizes", "n_children"), [([4, 4, 4], 3), ([3, 3, 3, 3, 3], 2)])
def test_every_level_follows_from_the_lowest_modalities(estimator, sizes, n_children):
    tree = make_tree(300, sizes, n_children, noise=0.02, n_features=20)
    options = {"sampling": Sampling(1, 10, 10)} if estimator is GibbsMMLDA else {}
    fit = estimator(tree.concepts, random_state=0, **options).fit(tree.X)
    lowest = [c.modalities[0] for c in tree.concepts.values() if not c.children]
    for concept in tree.concepts:
        found = fit.predict({name: tree.X[name] for name in lowest}, concept)
        assert matched_accuracy(tree.labels[concept], found) > 0.9, concept


def test_a_modality_at_the_top_informs_the_bottom_and_the_reverse(make):
    tree, fit = three_levels(make)
    from_top = fit.predict({"m": tree.X["m"]}, "c")
    assert matched_accuracy(tree.labels["c"], from_top) > 0.9
    counts, overall = tree.X["m"].to_numpy(), tree.X["m"].sum().to_numpy() + 1.0
    predicted = fit.predict_modality({name: tree.X[name] for name in LOWEST}, "m")
    assert (counts * np.log(predicted * overall.sum() / overall)).sum() / counts.sum() > 0.3
    from_top = fit.predict({"m": tree.X["m"]}, "c1.2")
    assert matched_accuracy(tree.labels["c1.2"], from_top) > 0.7


def test_every_method_answers_for_every_level(make, tmp_path):
    tree, fit = three_levels(make)
    assert fit.n_topics_ == 3
    np.testing.assert_array_equal(fit.transform(tree.X), fit.transform(tree.X, "c"))
    assert (fit.links_["c1"].shape, fit.links_["c1.2"].shape) == ((3, 4), (4, 5))
    through_links = fit.links_["c1.2"] @ fit.components_["m1.2"]
    np.testing.assert_allclose(fit.inverse_transform(np.eye(4), "m1.2", "c1"), through_links, 1e-4)
    with pytest.raises(ValueError, match="categories of 'c0', but modality"):
        fit.inverse_transform(np.eye(4), "m1.2", "c0")
    exported = fit.to_arviz(tree.X, rows=slice(3), n_draws=2).posterior
    assert exported["theta_c1"].dims == ("chain", "draw", "row", "category_c1")
    assert set(fit.summary().index.get_level_values("concept")) == set(tree.concepts)
    assert plots.plot_links(fit, "c1.2", ax=Figure().add_subplot()).get_ylabel() == "category of c1"
    fit.save(tmp_path / "model")
    loaded = load(tmp_path / "model")
    assert loaded.concepts == tree.concepts
    np.testing.assert_array_equal(loaded.transform(tree.X, "c1"), fit.transform(tree.X, "c1"))


def test_a_concept_may_have_children_alone_and_topics_above_it(make, planted, tmp_path):
    concepts = planted.concepts | {"pair": Concept(3, children=["c0", "c1"])}
    fit = make(concepts).fit(planted.X)
    for level in "pair", None:
        assert matched_accuracy(planted.labels["topic"], fit.predict(planted.X, level)) > 0.85
    assert list(fit.summary().loc["pair", 0].index) == ["categories of c0", "categories of c1"]
    assert np.isfinite(fit.score({"m0": planted.X["m0"][:3]}))
    write_report(fit, planted.X, tmp_path / "page", labels={"pair": planted.labels["topic"]})
    page = (tmp_path / "page").read_text()
    assert "pair, with 3 categories, is above c0, c1" in page
    assert page.count('alt="Links to') == 4


def test_the_size_of_an_upper_concept_is_found(planted):
    concepts = planted.concepts | {"all": Concept("auto", children=list(planted.concepts))}
    assert RSBMMLDA(concepts, random_state=0).fit(planted.X).n_categories_["all"] == 3


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ({"a": Concept(2, children=["c9"])}, "Unknown child of concept 'a': 'c9'"),
        ({"a": Concept(2, children=["c0"]), "b": Concept(2, children=["c0"])}, "two parents"),
        ({"a": Concept(2, children=["b"]), "b": Concept(2, children=["a"])}, "cycle: 'b' > 'a'"),
        ({"a": Concept(2, children=["c0", "a"])}, "cycle: 'a' > 'a'"),
        ({"a": Concept(2, children="c0")}, "list of distinct child names"),
        ({"a": Concept(2)}, "'a' explains nothing"),
    ],
)
def test_an_impossible_graph_is_refused(more, message, make, planted):
    with pytest.raises(ValueError, match=message):
        make(planted.concepts | more).fit(planted.X)


@pytest.mark.parametrize(
    ("upper", "message"),
    [
        (Concept(3, ["c0", "c1"]), r"that is a concept. Pass it as children=\['c0'\]"),
        (Concept(3, None, children=["c0"]), "list of distinct modality names, not None"),
        (Concept(3, children=[Concept(3, ["m0"])]), "child names.*Each is a key of concepts"),
    ],
)
def test_children_in_the_wrong_form_are_refused(upper, message, deep, planted):
    with pytest.raises(ValueError, match=message):
        deep(planted.concepts | {"upper": upper}).fit(planted.X)
