"""A row's score and its exported proportions."""

import numpy as np
import pytest
import torch
from scipy import special

from pyro_mmlda import GibbsMMLDA, Priors, Sampling
from pyro_mmlda.datasets import make_planted
from pyro_mmlda.mcmc.sampling import Draws
from pyro_mmlda.models import sites
from pyro_mmlda.posterior.dirichlet_rows import add_theta

ONE_DRAW = Sampling(1, 0, 1)


def model_and_rows(n_topics, n_tokens, n_rows, alpha=0.1, beta=0.3):
    """A fit that is given the true phi, with rows from it and their theta."""
    rng = np.random.default_rng(0)
    phi, theta = rng.dirichlet([beta] * 40, n_topics), rng.dirichlet([alpha] * n_topics, n_rows)
    fit = GibbsMMLDA(n_topics, priors=Priors(alpha), sampling=ONE_DRAW, random_state=0)
    fit.fit(rng.poisson(1, (30, 40))).model_.estimates["phi_x"] = torch.from_numpy(phi)
    return fit, rng.multinomial(n_tokens, theta @ phi), theta


def log_coefficients(X):
    return special.gammaln(X.sum(1) + 1) - special.gammaln(X + 1).sum(1)


@pytest.mark.parametrize(
    ("n_topics", "n_tokens", "alpha", "tolerance"),
    [
        (5, 1, 0.1, 0.2),
        (5, 60, 0.1, 0.2),
        (5, 30, 0.01, 0.2),
        (5, 60, 3.0, 0.2),
        (20, 15, 0.1, 0.6),
    ],
)
def test_short_rows_score_as_by_brute_force(n_topics, n_tokens, alpha, tolerance):
    fit, X, _ = model_and_rows(n_topics, n_tokens, 15, alpha)
    prior = np.random.default_rng(1).dirichlet([alpha] * n_topics, 100_000)
    exact = special.logsumexp(X @ np.log(prior @ fit.components_["x"]).T, 1, 1 / len(prior))
    np.testing.assert_allclose(fit.score_samples(X), exact + log_coefficients(X), atol=tolerance)


@pytest.mark.parametrize("n_tokens", [3000, 10**7])
def test_long_rows_score_as_by_quadrature(n_tokens):
    fit, X, _ = model_and_rows(2, n_tokens, 12)
    first = special.betaincinv(0.1, 0.1, (np.arange(100_000) + 0.5) / 100_000)
    probabilities = np.column_stack([first, 1 - first]) @ fit.components_["x"]
    exact = special.logsumexp(X @ np.log(probabilities).T, 1, 1 / len(first))
    np.testing.assert_allclose(fit.score_samples(X), exact + log_coefficients(X), atol=0.2)


def test_a_score_depends_on_the_row_alone():
    fit, X, _ = model_and_rows(20, 500, 150)
    scores = fit.score_samples(X)
    np.testing.assert_allclose(fit.score_samples(X[::-1])[::-1], scores, atol=1e-6)
    np.testing.assert_allclose(fit.score_samples(X[[7] * 3]), scores[7], atol=1e-6)


@pytest.mark.parametrize("n_tokens", [15, 3000])
def test_exported_theta_is_calibrated_even_after_a_draw_that_differs(n_tokens):
    fit, X, theta = model_and_rows(4, n_tokens, 300, alpha=0.3, beta=3.0)
    model, _, batch = fit.build(X)
    phi = model.estimates["phi_x"]
    other = 0.9 * phi + 0.1 * phi.roll(1, 0)
    draws = Draws("given", {"phi_x": torch.stack([other, phi] * 19)[None]})
    drawn = (
        add_theta(model, draws, batch)
        .latents[sites.proportions(model.structure.top)][0, 1::2]
        .numpy()
    )
    # Of 20 exchangeable values, the truth is neither the least nor the most with chance 0.9.
    assert np.mean((drawn.min(0) < theta) & (theta < drawn.max(0))) == pytest.approx(0.9, abs=0.035)


def test_exported_categories_are_the_rows_own_and_new_tokens_follow_the_topics():
    planted = make_planted(60, 3, 3, 2, noise=0.2, n_tokens=30)
    fit = GibbsMMLDA(planted.concepts, 3, sampling=Sampling(1, 10, 30), random_state=0)
    tree = fit.fit(planted.X).to_arviz(planted.X, groups=["posterior", "posterior_predictive"])
    drawn = {name: x.values[0] for name, x in tree.posterior.items()}
    own, through_topics = drawn["theta_c0"], drawn["theta"] @ drawn["psi_c0"]
    assert abs(own.mean(0) - fit.transform(planted.X, "c0")).mean() < 0.04
    assert abs(own - through_topics).mean(0).max() > 0.3
    # Where no token fell, a small share of theta psi stays within the row's intervals.
    small = through_topics.mean(0) < 0.003
    assert np.median((np.median(own, 0) / np.median(through_topics, 0))[small]) > 0.5
    new = tree.posterior_predictive["x_m0"].values[0].mean(0) / 30
    gaps = [abs(new - (x @ drawn["phi_m0"]).mean(0)).sum(1).max() for x in (through_topics, own)]
    assert gaps[0] < gaps[1] / 2
