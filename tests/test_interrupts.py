"""Ctrl-C leaves a usable model, wherever it arrives."""

import signal

import numpy as np
import pytest
from sklearn.exceptions import ConvergenceWarning

from pyro_mmlda import DGCCA, GCCA, DeepMMLDA, GibbsMMLDA, Training, matched_accuracy
from pyro_mmlda.estimators.cca_estimator import CCAEstimator
from pyro_mmlda.estimators.topic_fit import TopicFit
from pyro_mmlda.mcmc import sweeps
from pyro_mmlda.start import memberships as start
from pyro_mmlda.svi.capture import CapturedSteps
from pyro_mmlda.svi.optimiser import Optimiser


@pytest.fixture(autouse=True)
def _as_in_a_terminal():
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    assert signal.signal(signal.SIGINT, earlier) is signal.default_int_handler


@pytest.fixture
def press(monkeypatch):
    """Presses Ctrl-C at the start of a function's n-th call. Returns a list of finished calls."""

    def arrange(owner, name, call=1, times=1):
        function, begun, finished = getattr(owner, name), [], []

        def pressing(*arguments, **options):
            begun.append(None)
            for _ in range(times * (len(begun) == call)):
                signal.raise_signal(signal.SIGINT)
            result = function(*arguments, **options)
            finished.append(None)
            return result

        monkeypatch.setattr(owner, name, pressing)
        return finished

    return arrange


def test_during_the_start(press, make, planted, tmp_path):
    press(start, "view_of")
    with pytest.warns(ConvergenceWarning, match="Interrupted"):
        fit = make(planted.concepts, 3).fit(planted.X)
    assert matched_accuracy(planted.labels["topic"], fit.predict(planted.X)) > 0.9
    fit.save(tmp_path / "model")
    if hasattr(fit, "partial_fit"):
        before = fit.components_["m0"]
        assert not np.allclose(fit.partial_fit(planted.X).components_["m0"], before)


def test_after_training(press, make, planted):
    press(TopicFit, "_count_categories")
    with pytest.warns(UserWarning, match="The model is whole"):
        assert make(planted.concepts, 3).fit(planted.X).category_sizes_["c0"].sum() == 90


@pytest.mark.parametrize(
    ("estimator", "update"),
    [(DeepMMLDA, (CapturedSteps, "__call__")), (DGCCA, (Optimiser, "step"))],
)
def test_an_update_is_never_left_half_made(estimator, update, press, X):
    steps = press(*update, call=5)
    with pytest.warns(ConvergenceWarning, match="Interrupted at step 5"):
        fit = estimator(2, training=Training(batch_size=40), random_state=0).fit(X)
    assert len(steps) == 5
    assert np.isfinite(fit.score(X))


def test_it_is_never_raised_inside_the_gibbs_kernel(press, planted):
    finished = press(sweeps, "assign", call=100, times=2)
    with pytest.warns(ConvergenceWarning, match="Interrupted after 0 draws"):
        fit = GibbsMMLDA(planted.concepts, 3, random_state=0).fit(planted.X)
    assert len(finished) == 102  # The end of that sweep, which has six calls.
    assert matched_accuracy(planted.labels["topic"], fit.predict(planted.X)) > 0.9


def test_a_second_press_during_the_start_keeps_the_earlier_fit(press, make, X):
    expected = (fit := make(3).fit(X)).transform(X)
    press(start, "view_of", times=2)
    with pytest.raises(KeyboardInterrupt):
        fit.fit(X["m0"])
    np.testing.assert_array_equal(fit.transform(X), expected)


def test_a_closed_form_stops_at_once(press, X):
    press(CCAEstimator, "_start")
    with pytest.raises(KeyboardInterrupt):
        GCCA(2).fit(X)
