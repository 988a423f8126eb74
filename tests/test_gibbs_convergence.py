import itertools
import warnings
from pathlib import Path

import arviz as az
import numpy as np
import pandas as pd
import pytest
import torch
from scipy.signal import lfilter
from sklearn.exceptions import ConvergenceWarning

from pyro_mmlda import GibbsMMLDA, Sampling, load
from pyro_mmlda.mcmc import stopping, sweeps
from pyro_mmlda.mcmc.diagnostics import r_hat_and_ess

_rng = np.random.default_rng(0)
COUNTS = _rng.multinomial(25, _rng.dirichlet([0.3] * 3, 60) @ _rng.dirichlet([0.2] * 15, 3))


@pytest.fixture(scope="module")
def automatic():
    with warnings.catch_warnings():
        warnings.simplefilter("error", ConvergenceWarning)
        return GibbsMMLDA(3, random_state=0).fit(COUNTS)


def by_arviz(draws):
    draws = np.moveaxis(draws.reshape(*draws.shape[:2], -1), 2, 0)
    return np.array([[az.rhat(x), az.ess(x)] for x in draws], float).T


def test_the_diagnostics_are_those_of_arviz():
    noise = np.random.default_rng(0).normal(size=(3, 401))
    entries = [lfilter([1], [1, -correlation], noise) for correlation in (0, 0.5, 0.95)]
    entries += [np.exp(20 * entries[1]), noise + np.c_[[0, 0, 1]], noise * np.c_[[1, 1, 4]]]
    draws = np.stack([*entries, entries[1].clip(0)], 2)
    (r_hat, ess), expected = r_hat_and_ess(draws), by_arviz(draws)
    np.testing.assert_allclose(r_hat, expected[0], atol=1e-3)
    np.testing.assert_allclose(ess, expected[1], rtol=0.05)


def test_default_chains_run_until_they_converge(automatic):
    r_hat, ess = by_arviz(automatic.draws_.latents["phi_x"].numpy())
    assert np.quantile(r_hat, 0.95) <= 1.05
    assert automatic.diagnostics_.loc["phi_x", "ess"] == pytest.approx(np.median(ess), rel=0.05)
    assert automatic.diagnostics_["converged"].all()
    short = GibbsMMLDA(3, sampling=Sampling(2, 100, 100), random_state=0).fit(COUNTS)
    assert not short.diagnostics_["converged"].all()


def test_lengthened_chains_keep_evenly_spaced_draws_of_one_run(monkeypatch):
    monkeypatch.setattr(stopping, "MAX_STEPS", 400)
    monkeypatch.setattr(stopping, "MAX_DRAW_BYTES", 2 * 20 * (4 * 3 * 15 + 8))
    with pytest.warns(
        ConvergenceWarning, match=r"at 416 sweeps.*R-hat of at most 1\.\d+"
    ) as caught:
        fit = GibbsMMLDA(3, random_state=0).fit(COUNTS)
    assert f"{fit.diagnostics_['r_hat'].max():.3f}" in str(caught[0].message)
    assert fit.draws_.shape == (2, 19)
    given = GibbsMMLDA(3, sampling=Sampling(2, 112, 19, 16), random_state=0).fit(COUNTS)
    torch.testing.assert_close(fit.draws_.latents, given.draws_.latents)


def test_costly_data_gets_only_the_first_round(monkeypatch):
    monkeypatch.setattr(stopping, "MAX_WORK", 1e6)
    with pytest.warns(ConvergenceWarning, match="at 200 sweeps"):
        GibbsMMLDA(3, random_state=0).fit(COUNTS)


@pytest.mark.filterwarnings("error")
def test_given_lengths_are_obeyed_exactly(monkeypatch):
    monkeypatch.setattr(stopping, "MAX_DRAW_BYTES", 1)
    fit = GibbsMMLDA(3, sampling=Sampling(3, 5, 3, 2)).fit(COUNTS)
    assert fit.draws_.shape == (3, 3)
    assert fit.history_["step"].tolist() == [5, 7, 9, 11] * 3
    assert not fit.diagnostics_["converged"].any()
    assert fit.diagnostics_.notna().all(axis=None)


def test_ctrl_c_in_a_later_round_keeps_both_chains(monkeypatch):
    calls, sweep = itertools.count(1), sweeps.Sampler.step

    def interrupted(*arguments):
        if next(calls) == 420:
            raise KeyboardInterrupt
        return sweep(*arguments)

    monkeypatch.setattr(sweeps.Sampler, "step", interrupted)
    with pytest.warns(ConvergenceWarning, match="Interrupted"):
        fit = GibbsMMLDA(3, random_state=0).fit(COUNTS)
    assert fit.draws_.shape in [(2, 50), (2, 100)]
    np.testing.assert_allclose(fit.draws_.latents["phi_x"].sum(3), 1, atol=1e-5)


def test_saved_models_have_diagnostics(automatic, tmp_path):
    automatic.save(tmp_path / "fit.safetensors")
    loaded = load(tmp_path / "fit.safetensors")
    pd.testing.assert_frame_equal(loaded.diagnostics_, automatic.diagnostics_)
    assert loaded.sampling.is_automatic
    old = load(Path(__file__).parent / "saved" / "v1-gibbs.safetensors")
    assert (old.diagnostics_["r_hat"] > 0.8).all()
