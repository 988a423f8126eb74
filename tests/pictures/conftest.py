import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

from pyro_mmlda import Concept, DeepMMLDA


@pytest.fixture(scope="session")
def scenes():
    """Three kinds of scene, each with a word and a sensor of its own, under awkward names."""
    rng = np.random.default_rng(0)
    words = np.array(["寝室", "<script>alert(1)</script>", "_$x^$"])
    kinds = np.arange(60) % 3
    marks = np.eye(3)[kinds]
    X = {
        "<b>words": pd.DataFrame(rng.poisson(0.2 + 9 * marks), columns=words),
        # The last sensor has by far the largest values, in every category.
        "force": rng.normal(marks + np.array([0, 0, 1000]), 0.1),
    }
    return X, words[kinds]


@pytest.fixture(scope="session")
def fit(scenes):
    concepts = {"<i>place": Concept(3, ["<b>words"]), "touch": Concept(3, ["force", "<b>words"])}
    return DeepMMLDA(concepts, likelihoods={"force": "gaussian"}, random_state=0).fit(scenes[0])


@pytest.fixture
def ax():
    return Figure().add_subplot()
