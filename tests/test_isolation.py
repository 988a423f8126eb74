"""A result owes nothing to other threads, or to the state in which the caller has left PyTorch."""

import copy
import os
import subprocess
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pyro
import pytest
import torch
from pyro import poutine
from sklearn.base import clone

from pyro_mmlda import DCCA, DGCCA, GCCA, MultimodalData, Training
from pyro_mmlda.runtime.isolation import in_turn, threads_for

BRIEF = {"training": Training(max_epochs=3, early_stopping=False), "random_state": 0}
CCA = [GCCA(2), DCCA(2, weights={"m2": 0}, **BRIEF), DGCCA(2, **BRIEF)]


def calls_of(fit, X):
    few = MultimodalData(X)[:12]
    calls = [lambda: clone(fit).fit(X).transform(few), lambda: fit.transform(few)]
    calls.append(lambda: fit.score(few))
    if hasattr(fit, "embed"):
        return [*calls, lambda: fit.embed(few), lambda: fit.index(few).search(few, 2).scores]
    return [
        *calls,
        lambda: fit.predict_modality(few, "m0"),
        lambda: fit.inverse_transform(np.eye(3), "m0", None),
        lambda: fit.perplexity(few),
        lambda: fit.sample(2),
        lambda: np.array(fit.components_["m0"]),
        lambda: fit.novelty(few),
        lambda: fit.information_gain(few.select(["m0"])).to_numpy(),
        lambda: fit.sample(given=few.select(["m0"])),
        lambda: fit.links_,
        lambda: fit.to_arviz(few, n_draws=2).posterior["theta"].to_numpy(),
    ]


def assert_threads_agree(calls):
    serial, filters = [call() for call in calls], list(warnings.filters)
    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_equal(list(pool.map(lambda call: call(), 3 * calls)), 3 * serial)
    assert not poutine.runtime.am_i_wrapped()
    assert warnings.filters == filters


def test_threads_give_the_serial_results(fitted, X):
    assert_threads_agree(calls_of(fitted, X))


def test_threads_give_the_serial_results_of_cca(X):
    assert_threads_agree([call for cca in CCA for call in calls_of(clone(cca).fit(X), X)])


def test_transform_does_not_wait_for_its_turn(fitted, X):
    with ThreadPoolExecutor(1) as pool, in_turn():
        found = pool.submit(fitted.transform, X).result(timeout=30)
    np.testing.assert_array_equal(found, fitted.transform(X))


def test_no_update_is_lost_between_threads(deep, fit_of, X):
    fit, rows = copy.deepcopy(fit_of(deep)), MultimodalData(X)[:5]
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(fit.partial_fit, [rows] * 3))
    assert fit.category_sizes_["c0"].sum() == 105


def test_a_call_keeps_to_one_fit_when_the_estimator_is_refitted_meanwhile(deep, X):
    fit = deep(3).fit(X["m0"])
    expected = fit.transform(X["m0"])

    class Refitting:
        def __array__(self, dtype=None, copy=None):
            fit.set_params(concepts=2).fit(X["m0"])
            return X["m0"]

    np.testing.assert_array_equal(fit.transform(Refitting()), expected)
    assert fit.n_topics_ == 2


def test_a_thread_that_begins_during_a_small_step_keeps_every_core():
    with ThreadPoolExecutor(1) as before, ThreadPoolExecutor(1) as during:
        expected = before.submit(torch.get_num_threads).result()
        with threads_for(0):
            assert torch.get_num_threads() == 1
            assert during.submit(torch.get_num_threads).result() == expected


@pytest.mark.skipif(not hasattr(os, "fork"), reason="no fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_does_not_wait_for_a_thread_that_it_lacks():
    taken, finished = threading.Event(), threading.Event()
    hold = in_turn()(lambda: (taken.set(), finished.wait()))
    with ThreadPoolExecutor(1) as pool:
        pool.submit(hold), taken.wait()
        if not (child := os.fork()):
            threading.Timer(10, os._exit, [1]).start()
            with in_turn():
                os._exit(0)
        finished.set()
    assert os.waitpid(child, 0)[1] == 0


@contextmanager
def unusual_pytorch_and_pyro():
    torch.set_default_dtype(torch.float64)
    try:
        with (
            pyro.plate("rows", 7, dim=-1),
            poutine.trace() as tracer,
            poutine.scale(scale=9),
            torch.autocast("cpu"),
            torch.inference_mode(),
            torch.device("meta"),
        ):
            yield
            assert torch.is_autocast_enabled("cpu")
        assert not tracer.trace.nodes
    finally:
        torch.set_default_dtype(torch.float32)


def assert_the_callers_state_is_irrelevant(calls):
    expected = [call() for call in calls]
    with unusual_pytorch_and_pyro():
        found = [call() for call in calls]
    np.testing.assert_equal(found, expected)


def test_autocast_defaults_and_handlers_change_no_result(fitted, X):
    assert_the_callers_state_is_irrelevant(calls_of(fitted, X))


@pytest.mark.parametrize("cca", CCA, ids=lambda cca: type(cca).__name__)
def test_autocast_defaults_and_handlers_change_no_result_of_cca(cca, X):
    assert_the_callers_state_is_irrelevant(calls_of(clone(cca).fit(X), X))


def test_draws_repeat_only_under_a_seed(make, X):
    def repeats(draw):
        return np.array_equal(draw(), draw())

    for seed in None, np.random.default_rng(0), 0:
        fit = make(3, random_state=seed).fit(X["m0"])
        theta = lambda f=fit: f.to_arviz(X["m0"], groups="posterior", n_draws=2).posterior  # noqa: E731
        assert repeats(lambda f=fit: f.sample(5)["x"]) == (seed == 0)
        assert repeats(lambda t=theta: t()["theta_concept"]) == (seed == 0)
        assert repeats(lambda f=fit: f.sample(5, random_state=1)["x"])


def test_the_package_works_where_no_cache_folder_is_writable():
    # Numba finds out by opening a temporary file in each folder.
    script = (
        "import numba.core.caching as caching, numpy as np\n"
        "def refuse(*_, **__): raise PermissionError('read-only')\n"
        "caching.tempfile = type('', (), {'TemporaryFile': refuse})\n"
        "from pyro_mmlda import GibbsMMLDA, Sampling\n"
        "from pyro_mmlda.kernels.assignments import assign\n"
        "assert assign.stats.cache_path is None\n"
        "GibbsMMLDA(2, sampling=Sampling(1, 1, 1)).fit(np.eye(4))"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
