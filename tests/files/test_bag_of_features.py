import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone

from pyro_mmlda import BagOfFeatures

CORNERS = np.array([[0.0, 0.0], [0.0, 9.0], [9.0, 0.0]])
VISITS = np.array([[5, 0, 1], [0, 12, 3], [0, 0, 0], [2, 2, 20]])


def walks(units=(1, 1)):
    rng = np.random.default_rng(0)
    return [rng.normal(CORNERS.repeat(counts, axis=0), 0.3) * units for counts in VISITS]


@pytest.mark.parametrize(
    ("units", "options"),
    [((1, 1), {}), ((1, 1), {"max_descriptors": 30}), ((1000, 1), {"standardize": True})],
)
def test_it_counts_the_visits_to_each_place(units, options):
    bag = BagOfFeatures(3, random_state=0, **options)
    counts = bag.fit_transform(iter(walks(units)))
    codes = np.linalg.norm(bag.codebook_ / units - CORNERS[:, None], axis=2).argmin(1)
    np.testing.assert_array_equal(counts[:, codes], VISITS)


def test_a_row_depends_on_the_seed_and_its_own_sample_only():
    bag = BagOfFeatures(8, random_state=1).fit(walks())
    alone = clone(bag).fit(walks()).transform([None, walks()[3]])
    np.testing.assert_array_equal(alone, [np.zeros(8), bag.transform(walks())[3]])
    assert bag.transform([None]).tolist() == [[0] * 8]


@pytest.mark.parametrize(
    ("samples", "complaint"),
    [
        (np.ones((4, 2)), r"Sample 0 has shape \(2,\)"),
        ([np.ones((4, 2)), np.ones((4, 3))], r"Sample 1 has shape \(4, 3\)"),
        ([np.ones((4, 2)), [[1, np.nan]]], "Sample 1 must hold finite"),
        ([np.ones((2, 2))], "2 descriptors are too few for 3 codes"),
        (
            [pd.DataFrame(CORNERS, columns=list(labels)) for labels in ("xy", "xz")],
            "Column 1 of sample 1 is labelled 'z'",
        ),
        ([np.array([[1, "2"]], object)], "Sample 0 must hold finite"),
        ([np.ma.masked_equal(CORNERS, 9)], "Sample 0 must hold finite"),
    ],
)
def test_bad_samples_are_named(samples, complaint):
    with pytest.raises(ValueError, match=complaint):
        BagOfFeatures(3).fit(samples)


def test_columns_in_another_order_are_aligned():
    frames = [pd.DataFrame(walk, columns=["x", "y"]) for walk in walks()]
    bag = BagOfFeatures(3, random_state=0)
    expected = bag.fit_transform(frames)
    turned = [frame[["y", "x"]] for frame in frames]
    np.testing.assert_array_equal(bag.transform(turned), expected)
    np.testing.assert_array_equal(bag.fit_transform(frames[:1] + turned[1:]), expected)


@pytest.mark.parametrize(
    "form", [np.asarray, lambda x: x.astype(object), lambda x: pd.DataFrame(x).astype({0: "Int64"})]
)
def test_booleans_and_objects_count_as_numbers(form):
    switches = [walk > 4 for walk in walks()]
    bag = BagOfFeatures(3, standardize=True, random_state=0)
    expected = bag.fit_transform([x.astype(float) for x in switches])
    np.testing.assert_array_equal(bag.fit_transform(map(form, switches)), expected)


def test_standardize_is_true_or_false():
    with pytest.raises(ValueError, match="standardize must be True or False"):
        BagOfFeatures(3, standardize=2).fit(walks())


def test_the_codebook_sees_no_more_than_max_descriptors():
    # With as many descriptors as codes, each code is a descriptor and not a mean of several.
    codebook = BagOfFeatures(3, max_descriptors=3, random_state=0).fit(walks()).codebook_
    distances = np.linalg.norm(codebook[:, None] - np.concatenate(walks()), axis=2)
    np.testing.assert_allclose(distances.min(1), 0, atol=1e-9)
