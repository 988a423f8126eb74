"""Simulation-based calibration in small, and the posterior over what rows share."""

import arviz as az
import numpy as np
import pytest
import torch
from pyro.distributions import DirichletMultinomial
from scipy.optimize import linear_sum_assignment
from scipy.special import softmax

from pyro_mmlda import Covariates, DeepMMLDA, GibbsMMLDA, Priors, Sampling, Training, load
from pyro_mmlda.datasets import make_places
from pyro_mmlda.posterior.quasi_newton import descend


def covered(draws, truth):
    low, high = np.quantile(draws, [0.05, 0.95], 0)
    return (low <= truth) & (truth <= high)


def fitted_to(theta, n_tokens, estimator, others=None):
    """The fit, its draws, the true topics, and the fit's number for each of them."""
    rng = np.random.default_rng(1)
    topics = rng.dirichlet(np.full(40, 0.1), theta.shape[1])
    X = {"x": rng.multinomial(n_tokens, theta @ topics)} | (others or {})
    fit = estimator.fit(X)
    order = linear_sum_assignment(topics @ fit.components_["x"].T, maximize=True)[1]
    posterior = fit.to_arviz(X, rows=slice(150), groups="posterior", n_draws=100).posterior
    return fit, {name: np.concatenate(x.values) for name, x in posterior.items()}, topics, order


@pytest.mark.parametrize("n_tokens", [15, 3000])
def test_intervals_under_svi_cover_the_truth(n_tokens, tmp_path):
    theta = softmax(np.random.default_rng(0).normal(0, 1.5, (600, 3)), 1)
    fit, draws, topics, order = fitted_to(theta, n_tokens, DeepMMLDA(3, random_state=0))
    assert 0.83 < covered(draws["theta_concept"][..., order], theta[:150]).mean() < 0.95
    assert covered(draws["phi_x"][:, order], topics)[topics > 0.01].mean() > 0.7
    errors = (draws["phi_x"].mean(0)[order] - topics) / draws["phi_x"].std(0)[order]
    assert 0.3 < np.median(abs(errors[topics > 0.01])) < 1.1  # A standard normal has 0.67.
    assert fit.start_.loc[("concept", "decoders"), "value"] == "polished"
    fit.save(tmp_path / "model")
    spread = load(tmp_path / "model").model_.topic_prior().stddev[0]
    assert spread == pytest.approx(1.5, abs=0.25)


def test_intervals_under_gibbs_cover_the_truth():
    theta = np.random.default_rng(0).dirichlet([0.5] * 3, 300)
    gibbs = GibbsMMLDA(3, priors=Priors(0.5), sampling=Sampling(1, 100, 100, 2), random_state=0)
    _, draws, topics, order = fitted_to(theta, 100, gibbs)
    assert 0.83 < covered(draws["theta_concept"][..., order], theta[:150]).mean() < 0.95
    assert covered(draws["phi_x"][:, order], topics)[topics > 0.01].mean() > 0.7


def test_effects_have_the_errors_of_a_regression():
    rng = np.random.default_rng(0)
    # The two columns are nearly the same, so each one's effect is far less certain than their sum.
    u, slopes = rng.normal(size=(500, 1)) + rng.normal(0, 0.2, (500, 2)), [[0.5, -0.5], [0, 0]]
    logits = rng.normal(u @ slopes, 0.8)
    estimator = DeepMMLDA(2, covariates=Covariates(["u"]), random_state=0)
    fit, draws, _, order = fitted_to(softmax(logits, 1), 1000, estimator, {"u": u})
    found = draws["effect_u"][..., order[0]]
    centred = u - u.mean(0)
    errors = (0.8**2 / 2 * np.linalg.inv(centred.T @ centred).diagonal()) ** 0.5
    estimates = np.linalg.lstsq(centred, (logits[:, 0] - logits[:, 1]) / 2)[0]
    np.testing.assert_allclose(found.std(0), errors, rtol=0.3)
    np.testing.assert_allclose(found.mean(0), estimates, atol=errors[0])
    np.testing.assert_allclose(found.mean(0), fit.effects_["u"][:, order[0]], atol=errors[0] / 2)


@pytest.mark.parametrize("likelihood", ["mixture", "product"])
def test_one_categorys_decoder_has_the_conjugate_posterior(likelihood):
    X = np.random.default_rng(0).multinomial(10, [0.1, 0.2, 0.3, 0.4], 50)
    fit = DeepMMLDA(1, likelihoods=likelihood, random_state=0).fit(X)
    exact = torch.distributions.Dirichlet(torch.tensor(X.sum(0) + 0.1))
    phi = fit.to_arviz(X[:1], groups="posterior", n_draws=100).posterior["phi_x"].values[0, :, 0]
    np.testing.assert_allclose(phi.std(0), exact.stddev, rtol=0.25)
    np.testing.assert_allclose(phi.mean(0), exact.mean, atol=0.01)


def test_the_centres_of_normals_have_the_errors_of_means(deep):
    made = make_places("grid")
    x, places = np.asarray(made.X["position"]), made.labels["place"]
    fit = deep(9, likelihoods="gaussian").fit(made.X)
    phi = fit.to_arviz(made.X, rows=[0], groups="posterior", n_draws=40).posterior["phi_position"]
    errors = [x[places == n].std(0) / (places == n).sum() ** 0.5 for n in range(9)]
    assert float(phi.std("draw").mean()) == pytest.approx(np.mean(errors), rel=0.35)


def test_svi_exports_what_rows_share_under_the_names_of_gibbs(fitted, X):
    data = fitted.to_arviz(X, rows=[0], groups="posterior", n_draws=10).posterior
    assert data["psi_c0"].dims == ("chain", "draw", "topic", "category_c0")
    assert data["psiphi_m0"].dims == ("chain", "draw", "topic", "feature_m0")
    for name, estimate in ("psi_c0", fitted.links_["c0"]), ("phi_m0", fitted.components_["m0"]):
        np.testing.assert_allclose(data[name].mean(["chain", "draw"]), estimate, atol=0.1)
        assert data[name].std("draw").mean() > 1e-3


@pytest.mark.filterwarnings("ignore:Estimated shape parameter")
def test_nuts_samples_the_decoders_when_asked_and_loo_is_then_exact(deep):
    X = np.random.default_rng(0).multinomial(10, [0.2, 0.3, 0.5], 12)
    fit = deep(1).fit(X)
    data = fit.nuts(X, Sampling(1, 40, 100), shared=True)
    totals = torch.tensor(X.sum(0) + 0.1)
    exact = torch.distributions.Dirichlet(totals)
    np.testing.assert_allclose(data.posterior["phi_x"][0, :, 0].std("draw"), exact.stddev, rtol=0.3)
    left_out = DirichletMultinomial(totals - torch.tensor(X), 10).log_prob(torch.tensor(X))
    result = az.loo(data)
    elpd = result.elpd if hasattr(result, "elpd") else result.elpd_loo
    assert elpd == pytest.approx(float(left_out.sum()), abs=0.7)
    with pytest.raises(ValueError, match="shared=True"):
        fit.nuts(X, groups="log_likelihood")
    with pytest.raises(ValueError, match="temper"):
        deep(1, weights={"x": 0.5}).fit(X).nuts(X, shared=True, groups="log_likelihood")


def test_a_stated_length_of_training_is_not_followed_by_a_polish():
    rng = np.random.default_rng(0)
    X = rng.multinomial(200, rng.dirichlet([1, 1], 100) @ rng.dirichlet([0.1] * 30, 2))
    fit = DeepMMLDA(2, training=Training(5, early_stopping=False), random_state=0).fit(X)
    assert fit.start_.loc[("concept", "kind"), "value"] == "parts"
    assert "decoders" not in fit.start_.loc["concept"].index
    assert len(fit.history_) == 5


def test_the_search_follows_a_ridge_whose_values_are_noisy():
    curvatures, rng = torch.logspace(-3, 0, 10).double(), np.random.default_rng(0)

    def loss_and_slopes(point):
        return float(curvatures @ point**2 / 2) + rng.normal(), curvatures * point

    found = descend(loss_and_slopes, torch.full((10,), 1000.0).double(), 100, noise=6.0)
    assert curvatures @ found**2 < 1
