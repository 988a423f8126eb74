import itertools

import numpy as np
import pytest
from sklearn.cluster import KMeans

from pyro_mmlda import matched_accuracy
from pyro_mmlda.datasets import make_planted, make_smart_house


@pytest.mark.parametrize(("inputs", "sizes"), [(4, [25, 17]), (9, [25, 17, 5, 3])])
def test_the_smart_house_has_the_papers_shape(inputs, sizes):
    house = make_smart_house(inputs=inputs)
    assert [len(frame) for frame in house.X.values()] == [446] * inputs
    assert [concept.n_categories for concept in house.concepts.values()] == sizes
    assert house.labels.nunique().tolist() == [*sizes, 17]


@pytest.mark.parametrize("dataset", [make_smart_house(), make_planted(900, 30, 6)])
def test_any_two_topics_differ_in_two_concepts(dataset):
    usual = dataset.labels.groupby("topic").agg(lambda labels: labels.mode().iloc[0]).to_numpy()
    assert min((a != b).sum() for a, b in itertools.combinations(usual, 2)) >= 2


def test_kmeans_on_one_concept_is_clearly_imperfect():
    house = make_smart_house()
    features = np.sqrt(np.hstack([house.X["image"], house.X["object_word"]]))
    found = KMeans(25, n_init=3, random_state=0).fit_predict(features)
    assert 0.3 < matched_accuracy(house.labels["object"], found) < 0.85
