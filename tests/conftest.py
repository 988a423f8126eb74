import functools
import os

import pyro
import pytest
import torch
from hypothesis import settings
from threadpoolctl import threadpool_limits

from pyro_mmlda import RSBMMLDA, DeepMMLDA, GibbsMMLDA, Sampling, Training
from pyro_mmlda.datasets import make_planted

if "PYTEST_XDIST_WORKER" in os.environ:
    # Workers whose threads compete for the same cores run many times slower.
    os.environ["OMP_NUM_THREADS"] = "1"
    threadpool_limits(1)
    torch.set_num_threads(1)

settings.register_profile("quick", max_examples=30, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")

collect_ignore = ["pretend_device.py", "whole_fits_elsewhere.py"]
"""They change PyTorch, so a test runs them in a process of their own."""

BRIEF = Training(max_epochs=25, early_stopping=False, pretraining_steps=5)


def _deep(concepts, n_topics=None, **options):
    return DeepMMLDA(concepts, n_topics, **{"training": BRIEF, "random_state": 0} | options)


def _gibbs(concepts, n_topics=None, **options):
    sampling = Sampling(warmup=10, draws=10)
    return GibbsMMLDA(concepts, n_topics, **{"sampling": sampling, "random_state": 0} | options)


def _rsb(concepts, n_topics=None, **options):
    return RSBMMLDA(concepts, **{"training": BRIEF, "random_state": 0} | options)


@pytest.fixture(autouse=True)
def _fresh_pyro():
    pyro.clear_param_store()
    pyro.set_rng_seed(0)


@pytest.fixture(scope="session")
def planted():
    """Three concepts of three categories, tied together by three topics."""
    return make_planted(90, 3, 3, n_tokens=30, n_features=12)


@pytest.fixture
def X(planted):
    return {name: frame.to_numpy(float, copy=True) for name, frame in planted.X.items()}


@pytest.fixture(scope="session")
def deep():
    """Makes a DeepMMLDA that fits in a moment."""
    return _deep


@pytest.fixture(scope="session", params=[_deep, _gibbs, _rsb], ids=["deep", "gibbs", "rsb"])
def make(request):
    """Makes each kind of topic model, set to fit in a moment."""
    return request.param


@pytest.fixture(scope="session")
def fit_of(planted):
    return functools.cache(lambda make: make(planted.concepts, 3).fit(planted.X))


@pytest.fixture
def fitted(make, fit_of):
    """Shared between tests, which must leave it as it is."""
    return fit_of(make)
