import array
from collections import deque
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import sparse
from sklearn.model_selection import train_test_split

from pyro_mmlda import GCCA, Concept, MultimodalData, Priors, TokensPerRow, Training
from pyro_mmlda.data.matrices import dense

FORMS = {
    "list": lambda x: x.tolist(),
    "rows of a ROS message": lambda x: deque(array.array("f", row) for row in x),
    "uint8": lambda x: x.astype(np.uint8),
    "float16": lambda x: x.astype(np.float16),
    "object": lambda x: x.astype(object),
    "object frame": lambda x: pd.DataFrame(x.astype(object)),
    "fortran": np.asfortranarray,
    "csr": sparse.csr_matrix,
    "csc": sparse.csc_array,
    "dok": sparse.dok_array,
    "tensor": lambda x: torch.tensor(x, requires_grad=True),
    "sparse tensor": lambda x: torch.tensor(x).to_sparse(),
    "frame": pd.DataFrame,
    "nullable frame": lambda x: pd.DataFrame(x).astype("Int64"),
    "sparse frame": lambda x: pd.DataFrame(x).astype(pd.SparseDtype(float, 0)),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_matrix_gives_the_same_result(form, deep, fit_of, X):
    converted = {name: FORMS[form](x) for name, x in X.items()}
    np.testing.assert_array_equal(fit_of(deep).transform(converted), fit_of(deep).transform(X))


def test_repeated_sparse_entries_of_a_narrow_type_do_not_overflow():
    entries = sparse.coo_array((np.array([200, 200], np.uint8), ([0, 0], [1, 1])), (1, 2))
    assert dense(MultimodalData(entries).matrices["x"]).tolist() == [[0, 400]]


def test_totals_of_a_narrow_type_do_not_overflow(deep):
    counts = np.full((6, 4), 200, np.uint8)
    assert deep(2).fit(sparse.csr_array(counts)).sample(1)["x"].sum() == 800


def test_scikit_learn_splits_rows_with_their_masks_and_labels():
    frame = pd.DataFrame(np.arange(10.0).reshape(5, 2), index=list("abcde"))
    data = MultimodalData({"m": frame}, observed={"m": [True, False, True, True, True]})
    first, _ = train_test_split(data, train_size=2, shuffle=False)
    assert list(first.index) == ["a", "b"]
    assert first.observed["m"].tolist() == [True, False]
    assert first.matrices["m"].tolist() == [[0, 1], [0, 0]]


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("value", [-1.0, np.inf, np.nan, 1e30])
def test_a_bad_value_is_named_with_its_place(value, form, make, planted, X):
    X["m1"][7, 3] = value
    with pytest.raises(ValueError, match=r"'m1' has .* at row 7, column 3\. \w+"):
        make(planted.concepts).fit(X | {"m1": form(X["m1"])})


def test_a_masked_row_may_hold_anything(fitted, X):
    mask = np.arange(90) != 7
    expected = fitted.transform(MultimodalData(X, observed={"m1": mask}))
    X["m1"][7, :2] = -1, np.nan
    np.testing.assert_array_equal(fitted.transform(MultimodalData(X, {"m1": mask})), expected)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda X: X | {"m1": X["m1"][:-1]}, r"unequal row counts.*'m1': 89"),
        (lambda X: X | {"m1": X["m1"][:, :-1]}, "'m1' has 11 features, but .* 12"),
        (lambda X: X | {"smell": X["m1"]}, r"Unknown modality: 'smell'.*m0"),
        (lambda X: {"m1": X["m1"][0]}, r"'m1' has shape \(12,\).*reshape"),
        (lambda X: {"m1": [[1, 2], [3]]}, "'m1' needs rows of one length"),
        (lambda X: {"m1": pd.DataFrame(X["m1"]).assign(name="a")}, "'name' of modality 'm1'"),
        (lambda X: {"m1": pd.DataFrame(X["m1"]).rename(columns={2: "b"})}, "Column 2 of .*'m1'"),
        (lambda X: {"m1": X["m1"][:0]}, "no rows"),
        (lambda X: list(X.values()), "list of matrices"),
        (lambda X: {}, "at least one modality"),
    ],
)
def test_input_that_does_not_suit_the_fit_is_refused(spoil, message, fitted, X):
    with pytest.raises(ValueError, match=message):
        fitted.transform(spoil(X))


def test_columns_in_another_order_are_aligned(fitted, planted):
    reversed_columns = {name: frame.iloc[:, ::-1] for name, frame in planted.X.items()}
    np.testing.assert_array_equal(fitted.transform(reversed_columns), fitted.transform(planted.X))


def test_rows_in_another_order_are_refused(planted):
    with pytest.raises(ValueError, match="Row 0 is labelled 89 in modality 'm1' but 0 in"):
        MultimodalData(planted.X | {"m1": planted.X["m1"].iloc[::-1]})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"concepts": {"a": Concept(2, ["m0", "m9"])}}, "names modality 'm9'"),
        ({"concepts": {"a": Concept(2, ["m0"])}}, "'m1' belongs to no concept"),
        ({"concepts": {"a": Concept(2, "m0")}}, "list of distinct modality names"),
        ({"concepts": 0}, "must be a positive integer"),
        ({"concepts": "auto"}, "Only RSBMMLDA"),
        ({"concepts": 3, "n_topics": 2}, "no upper layer"),
        ({"weights": {"m0": 0}}, "weight of modality 'm0'"),
        ({"weights": TokensPerRow({"m9": 10})}, "modality in weights: 'm9'"),
        ({"priors": Priors(beta={"m9": 1})}, "priors.beta: 'm9'"),
        ({"priors": Priors(alpha=-1)}, "priors.alpha must be"),
        ({"training": Training(batch_size=0)}, "training.batch_size"),
        ({"likelihoods": {"m0": "poisson"}}, "Unknown likelihood.*mixture"),
        ({"device": "tpu"}, "device='tpu' is not available"),
    ],
)
def test_an_impossible_option_is_refused_by_name(options, message, deep, planted):
    with pytest.raises(ValueError, match=message):
        deep(**{"concepts": planted.concepts} | options).fit(planted.X)


def test_a_modality_that_is_never_observed_is_refused(make, planted, X):
    with pytest.raises(ValueError, match="'m2' is observed in none"):
        make(planted.concepts).fit(X | {"m2": 0 * X["m2"]})


@pytest.mark.parametrize(("unit", "offset"), [(1, 1.7e9), (1e-25, 0), (1e20, 0)])
def test_real_values_beyond_single_precision_are_refused(unit, offset, deep, X):
    with pytest.raises(ValueError, match=r"modality 'x' varies by|Scale the modality down"):
        deep(3, likelihoods="gaussian").fit(X["m0"] * unit + offset)


def test_a_sparse_matrix_that_changes_between_calls_is_read_afresh():
    counts = sparse.csr_array(np.ones((2, 4)))
    MultimodalData(counts)
    counts.indices //= 2
    assert MultimodalData(counts).matrices["x"].data.tolist() == [2, 2, 2, 2]


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array, pd.DataFrame, torch.tensor])
def test_booleans_are_counts_of_one(form, make, X):
    present = X["m0"] > 2
    expected, found = (make(3).fit(x) for x in (present.astype(float), form(present)))
    np.testing.assert_array_equal(found.transform(form(present)), expected.transform(present))
    assert found.perplexity(form(present)) == pytest.approx(expected.perplexity(1.0 * present))


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("max_width", [4, 512])
def test_booleans_are_real_values_too(form, max_width, X):
    views = [{name: convert(x > 2) for name, x in X.items()} for convert in (form, np.float64)]
    scores = [GCCA(2, max_width=max_width).fit(x).score(x) for x in views]
    assert scores[0] == pytest.approx(scores[1], abs=1e-3)


def test_an_object_array_may_mark_a_missing_row_but_not_hold_text():
    cells = np.array([[1, 2.5], [None, pd.NA], [True, Decimal(3)]], dtype=object)
    for data in MultimodalData(cells), MultimodalData(pd.DataFrame(cells)):
        assert data.matrices["x"].tolist() == [[1, 2.5], [0, 0], [1, 3]]
        assert data.observed["x"].tolist() == [True, False, True]
    cells[2, 1] = "3"
    with pytest.raises(ValueError, match=r"has a str at \[2, 1\]"):
        MultimodalData(cells)


class Bottomless:
    """Like a MuData, each of its rows is another of its kind."""

    shape = 3, 2

    def __len__(self):
        return 3

    def __getitem__(self, row):
        return (Bottomless(), Bottomless(), Bottomless())[row]


@pytest.mark.parametrize("X", [Bottomless(), {"rna": Bottomless()}, {"rna": [Bottomless()]}])
def test_a_container_is_refused_at_once_with_the_cure(X):
    with pytest.raises(ValueError, match=r"not Bottomless\. Pass an array"):
        MultimodalData(X)
