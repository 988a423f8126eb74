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
    assert not bag.transform([None]).any()


@pytest.mark.parametrize(
    ("samples", "complaint"),
    [
        (np.ones((4, 2)), r"Sample 0 has shape \(2,\)"),
        ([np.ones((4, 2)), np.ones((4, 3))], r"Sample 1 has shape \(4, 3\)"),
        ([np.ones((4, 2)), [[1, np.nan]]], "Sample 1 must hold finite"),
        ([np.ones((2, 2))], "2 descriptors are too few for 3 codes"),
        (
            [pd.DataFrame(CORNERS, columns=list(order)) for order in ("xy", "yx")],
            "Sample 1 has col",
        ),
    ],
)
def test_bad_samples_are_named(samples, complaint):
    with pytest.raises(ValueError, match=complaint):
        BagOfFeatures(3).fit(samples)
