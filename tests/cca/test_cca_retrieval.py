"""Search against brute force, and the metrics against scikit-learn and NumPy."""

from contextlib import contextmanager

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import average_precision_score
from sklearn.metrics.pairwise import cosine_similarity
from torch.overrides import TorchFunctionMode

from pyro_mmlda import GCCA, component_correlations, mean_average_precision, recall_at_k
from pyro_mmlda.analysis import retrieval


@pytest.fixture
def X():
    rng = np.random.default_rng(0)
    shared = rng.normal(size=(150, 4))
    return {n: shared @ rng.normal(size=(4, 6)) + rng.normal(0, 0.2, (150, 6)) for n in "abc"}


@pytest.mark.parametrize("k", [1, 5, 40])
def test_search_in_blocks_equals_brute_force(X, k, monkeypatch):
    monkeypatch.setattr(retrieval, "_GALLERY_BLOCK", 16)
    monkeypatch.setattr(retrieval, "_QUERY_BLOCK", 64)
    fit, query = GCCA(4).fit(X), {"a": X["a"], "b": X["b"]}
    ids, scores = fit.index({"c": X["c"]}).search(query, k)
    similarity = cosine_similarity(fit.embed(query), fit.transform(X)["c"])
    np.testing.assert_allclose(scores, -np.sort(-similarity)[:, :k], atol=1e-5)
    np.testing.assert_allclose(scores, np.take_along_axis(similarity, ids, 1), atol=1e-5)
    assert recall_at_k(ids, 1) > 0.6


def test_a_million_rows_need_no_queries_by_gallery_matrix():
    class LargestTensor(TorchFunctionMode):
        entries = 0

        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            if hasattr(result, "numel"):
                self.entries = max(self.entries, result.numel())
            return result

    gallery = np.random.default_rng(0).normal(size=(1_000_000, 6))
    index = retrieval.Index(lambda x: (x, np.ones(len(x), bool)), gallery)
    with LargestTensor() as largest:
        ids, _ = index.search(gallery[::20_000], 3)
    np.testing.assert_array_equal(ids[:, 0], np.arange(0, 1_000_000, 20_000))
    assert 0 < largest.entries < 1_000_000


def test_missing_gallery_rows_are_never_returned(X):
    fit = GCCA(4).fit(X)
    X["b"][::2] = np.nan
    ids, _ = fit.index({"b": X["b"]}).search({"a": X["a"]}, k=150)
    np.testing.assert_array_equal(np.sort(ids), np.tile(np.arange(1, 150, 2), (150, 1)))


def test_an_index_outlives_a_later_fit(X):
    fit = GCCA(4).fit(X)
    index = fit.index({"b": X["b"]})
    before = index.search({"a": X["a"]}).ids
    fit.fit({"a": -X["a"], "b": X["b"]})
    np.testing.assert_array_equal(index.search({"a": X["a"]}).ids, before)


def test_empty_queries_and_galleries_raise(X):
    fit = GCCA(4).fit(X)
    index = fit.index({"b": X["b"]})
    X["a"][3] = np.nan
    for query, k, message in [
        ({"a": X["a"]}, 1, "Row 3 of the query"),
        ({"a": X["a"][:0]}, 1, "no rows"),
        ({}, 1, "at least one modality"),
        ({"c": X["c"]}, 0, "k must"),
    ]:
        with pytest.raises(ValueError, match=message):
            index.search(query, k)
    with pytest.raises(ValueError, match="None of the gallery's 1 rows"):
        fit.index({"a": X["a"][3:4]})


def test_mean_average_precision_equals_scikit_learn():
    rng = np.random.default_rng(0)
    scores, wanted, gallery = rng.random((9, 30)), rng.integers(3, size=9), np.arange(30) % 3
    pairs = zip(wanted, scores, strict=True)
    expected = np.mean([average_precision_score(gallery == label, row) for label, row in pairs])
    assert mean_average_precision(np.argsort(-scores), wanted, gallery) == pytest.approx(expected)


def test_short_rankings_and_absent_classes():
    found = mean_average_precision([[0, 3], [0, 1]], ["x", "z"], ["x", "x", "x", "y"])
    assert found == (1 / 2 + 0) / 2
    assert recall_at_k([[4, 2, 0], [1, 3, 5]], 2, partners=[2, 5]) == 0.5
    with pytest.raises(ValueError, match="k=4 exceeds the 3"):
        recall_at_k([[4, 2, 0]], 4)
    with pytest.raises(ValueError, match="each of the 1 rows of ids"):
        mean_average_precision([[0, 1]], ["x", "y"], ["x", "y"])


def test_correlations_use_the_rows_that_a_pair_shares(X):
    seen = np.arange(150) < 90
    pairs = [("a", "b", seen), ("a", "c", seen), ("b", "c", slice(None))]
    expected = [np.corrcoef(X[p][rows].T, X[q][rows].T).diagonal(6) for p, q, rows in pairs]
    np.testing.assert_allclose(component_correlations(X, {"a": seen}), np.mean(expected, 0))


def test_correlations_align_columns_and_leave_out_missing_rows(X):
    seen = np.arange(150) < 90
    expected = component_correlations(X, {"a": seen})
    frames = {name: pd.DataFrame(x, columns=list("uvwxyz")) for name, x in X.items()}
    frames["a"].iloc[90:] = np.nan
    frames["b"] = frames["b"][list("wxyzuv")]
    np.testing.assert_allclose(component_correlations(frames), expected)


def test_correlations_refuse_what_they_would_misread(X):
    frames, seen = {name: pd.DataFrame(x) for name, x in X.items()}, np.arange(150) < 90
    for variates, observed, message in [
        (frames | {"b": frames["b"][::-1]}, None, "Row 0 is labelled 149"),
        (frames, {"a": pd.Series(seen)[::-1]}, "Row 0 is labelled 149"),
        (frames | {"b": frames["b"].add_prefix("z")}, None, "Column 0 of view 'b'"),
        (X, {"d": seen}, "Unknown modality in observed: 'd'"),
        (X, {"a": np.arange(150)}, "must be 150 booleans"),
        (X | {"a": np.where(np.eye(150, 6), np.nan, X["a"])}, None, "nan at row 0, column 0"),
    ]:
        with pytest.raises(ValueError, match=message):
            component_correlations(variates, observed)


def test_rankings_may_be_frames_or_objects_whose_rows_agree():
    ids, partners = pd.DataFrame([[0, 1], [1, 0]], ["p", "q"]), pd.Series([0, 1], ["p", "q"])
    assert recall_at_k(ids.astype(object), 1, partners.astype(object)) == 1
    assert mean_average_precision(ids.astype("Int64"), partners > 0, [False, True]) == 1
    for measure, message in [
        (lambda: recall_at_k(ids, 1, partners[::-1]), "'q' in partners but 'p' in ids"),
        (lambda: mean_average_precision(ids, partners[::-1], [0, 1]), "'q' in query_labels"),
        (lambda: recall_at_k(ids, 1, ["p", "q"]), "partners must be .* positions"),
        (lambda: mean_average_precision(ids, [0, 1], [0, np.nan]), "Row 1 of gallery_labels"),
    ]:
        with pytest.raises(ValueError, match=message):
            measure()


@contextmanager
def double_by_default():
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize(
    "setting",
    [lambda: torch.autocast("cpu"), double_by_default, lambda: torch.device("meta")],
    ids=["autocast", "float64", "meta"],
)
def test_pytorchs_settings_change_neither_search_nor_correlations(X, setting):
    def results():
        index = retrieval.Index(lambda x: (x, np.ones(len(x), bool)), X["a"])
        return *index.search(X["b"]), component_correlations(X)

    with setting():
        found = results()
    np.testing.assert_equal(found, results())
