"""A row's refined posterior and its evidence, against autograd, quadrature and each other."""

from dataclasses import replace

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import sparse
from scipy.special import gammaln, logsumexp, softmax
from scipy.stats import norm

from pyro_mmlda import RSBMMLDA, Covariates, DeepMMLDA, DeepModel, Likelihood, MultimodalData
from pyro_mmlda.data.sparse_rows import SparseRows
from pyro_mmlda.kernels.pieces import grams, mixture_log_kernels
from pyro_mmlda.models.calls import calling


class SameModel(DeepModel):
    """As a subclass, it takes the route of a variant."""


@pytest.mark.parametrize("form", [torch.tensor, lambda x: SparseRows.of(x, torch.float64)])
def test_grams_equal_their_definition(form):
    rng = np.random.default_rng(0)
    x = rng.random((5, 150)) * (rng.random((5, 150)) < [[0.0], [0.01], [0.3], [1.0], [0.0]])
    vectors = rng.normal(size=(150, 3))
    expected = np.einsum("rv,va,vb->rab", x, vectors, vectors)
    np.testing.assert_allclose(grams(form(x), torch.tensor(vectors)), expected, atol=1e-10)


def test_many_draws_of_a_sparse_mixture_have_the_dense_values_and_gradients():
    x = sparse.random_array((6, 200), density=0.1, rng=0).toarray() * [[1], [0], [1], [1], [5], [0]]
    theta, phi = (torch.rand(*shape).double().requires_grad_() for shape in [(4, 6, 3), (200, 3)])
    found = mixture_log_kernels(SparseRows.of(x, torch.float64), theta, phi)
    expected = ((theta @ phi.T).log() * torch.tensor(x)).sum(2)
    torch.testing.assert_close(found, expected)
    slopes = [torch.autograd.grad(y.square().sum(), [theta, phi]) for y in (found, expected)]
    torch.testing.assert_close(*slopes)


def test_sparse_rows_can_be_chosen():
    x = sparse.random_array((6, 200), density=0.02, rng=0).tocsr()
    chosen = SparseRows.of(x, torch.float64)[torch.tensor([4, 0, 4, 5])]
    np.testing.assert_array_equal(chosen.to_dense(), x.toarray()[[4, 0, 4, 5]])


@pytest.mark.parametrize("likelihood", ["mixture", "product", "gaussian", "blend"])
def test_each_likelihoods_curvature_is_its_hessian(deep, X, likelihood):
    fit = deep(3, likelihoods=likelihood).fit(X["m0"])
    *_, batch = fit.build(X["m0"][:1])
    own, batch = fit.modules_.precise().model.likelihoods["x"], batch.double()
    theta, x = torch.tensor([[0.2, 0.3, 0.5]]).double(), batch.values["x"]
    with calling(batch):
        expected = torch.autograd.functional.hessian(
            lambda shares: -own(shares, batch.totals["x"]).log_prob(x).sum(), theta
        )
        found = own.curvature(own(theta, batch.totals["x"]), x)
    # Only directions along the simplex matter.
    along = torch.eye(3).double() - 1 / 3
    torch.testing.assert_close(along @ found[0] @ along, along @ expected[0, :, 0] @ along)


@pytest.mark.parametrize("estimator", [DeepMMLDA, RSBMMLDA])
def test_a_links_curvature_follows_its_jacobian(estimator, deep, planted):
    fit = estimator(planted.concepts, training=deep(1).training, random_state=0).fit(planted.X)
    link = fit.modules_.precise().model.topics
    z, root = torch.randn(1, link.n_latents).double(), torch.randn(3, 3).double()
    jacobian = torch.autograd.functional.jacobian(link.proportions, z)[0, :, 0]
    found = link.curvature(z, (root @ root.T)[None], torch.zeros_like(z))
    torch.testing.assert_close(found[0], jacobian.T @ root @ root.T @ jacobian)


@pytest.fixture(scope="module")
def two_topics(deep):
    rng = np.random.default_rng(0)
    topics = rng.dirichlet(np.full(120, 0.3), 2)
    return deep(2).fit(rng.multinomial(50, rng.dirichlet([1, 1], 60) @ topics)), topics


def exact_posterior(fit, x):
    """The first topic's shares on a grid, their posterior probabilities, and the log-evidence."""
    prior, gaps = fit.model_.topic_prior(), np.linspace(-14, 14, 40_001)
    normal = norm(float(prior.mean[0] - prior.mean[1]), 2**0.5 * float(prior.stddev[0]))
    theta = softmax(np.column_stack([gaps, 0 * gaps]), 1)
    terms = np.log(theta @ fit.components_["x"]) @ x + normal.logpdf(gaps)
    coefficient = gammaln(x.sum() + 1) - gammaln(x + 1).sum()
    return theta[:, 0], softmax(terms), logsumexp(terms) + np.log(gaps[1] - gaps[0]) + coefficient


@pytest.mark.parametrize("model_class", [DeepModel, SameModel])
def test_scores_equal_quadrature_at_any_length(two_topics, model_class):
    fit, topics = two_topics
    rng = np.random.default_rng(1)
    X = rng.multinomial([1, 15, 100, 3000, 3000, 60_000], rng.dirichlet([1, 1], 6) @ topics)
    exact = [exact_posterior(fit, x)[2] for x in X]
    engine = fit.modules_.precise()
    engine.model.__class__ = model_class
    batch = replace(fit._batcher(fit._check(X)), dtype=torch.float64).whole()
    np.testing.assert_allclose(engine.log_evidence(batch), exact, atol=0.05)
    np.testing.assert_allclose(fit.score_samples(X), exact, atol=0.05)


def test_draws_follow_the_exact_posterior_and_narrow_with_tokens(two_topics, monkeypatch):
    fit, topics = two_topics
    row = np.random.default_rng(1).multinomial(15, [0.8, 0.2] @ topics)
    X = np.repeat([row, 1000 * row], 20, 0)
    # With so much experience, the topics are as good as known.
    monkeypatch.setattr(fit, "n_rows_", 10**9)
    monkeypatch.setattr(fit, "n_observed_", {"x": 10**9})
    theta = fit.to_arviz(X, groups="posterior", n_draws=40).posterior["theta_concept"][0, ..., 0]
    for x, draws in zip(X[::20], np.split(theta.values, 2, 1), strict=True):
        shares, probabilities, _ = exact_posterior(fit, x)
        mean = shares @ probabilities
        deviation = ((shares - mean) ** 2 @ probabilities) ** 0.5
        assert draws.mean() == pytest.approx(mean, abs=0.15 * deviation)
        assert draws.std() == pytest.approx(deviation, rel=0.12)
    assert theta[:, 20:].std() < theta[:, :20].std() / 15


def test_the_graphs_short_cuts_agree_with_the_general_route(deep, planted):
    X = planted.X | {"site": ["a", "b"] * 45}
    covariates = Covariates(["site"], {"m0": ["site"]})
    likelihoods = {"m1": "product", "m2": "blend"}
    fit = deep(planted.concepts, 3, covariates=covariates, likelihoods=likelihoods).fit(X)
    scores = fit.score_samples(few := MultimodalData(X)[:20])
    fit.model_.__class__ = SameModel
    gaps = fit.score_samples(few) - scores
    assert abs(gaps.mean()) < 0.15
    assert 0 < abs(gaps).mean() < 0.25


class Scaled(Likelihood):
    """A Poisson with a gamma rate for each row, whose marginal is a negative binomial."""

    def setup(self, start):
        pass

    def forward(self, proportions, totals):
        rate = pyro.sample("rate", dist.Gamma(totals.new_tensor(3.0), 0.5))
        return dist.Poisson(rate[:, None]).to_event(1)


def test_a_variants_constrained_latent_is_integrated_out(deep):
    X = np.random.default_rng(0).negative_binomial(3, 1 / 3, (30, 1))
    fit = deep(1, likelihoods=Scaled()).fit(X)
    exact = dist.GammaPoisson(3.0, 0.5).log_prob(torch.tensor(X[:, 0]))
    np.testing.assert_allclose(fit.score_samples(X), exact, atol=0.05)
    rates = fit.to_arviz(X, groups="posterior", n_draws=30).posterior["rate"].values[0]
    standard = (rates - (3 + X[:, 0]) / 1.5) * 1.5 / (3 + X[:, 0]) ** 0.5
    assert abs(standard.mean()) < 0.12
    assert standard.std() == pytest.approx(1, abs=0.12)


def test_a_score_depends_on_the_row_alone(fitted, X):
    long = {name: np.vstack([x, np.tile(100 * x[:1], (50, 1))]) for name, x in X.items()}
    scores = fitted.score_samples(long)
    assert np.ptp(scores[90:]) < 0.01
    for row in 7, 139:
        alone = fitted.score_samples(MultimodalData(long)[[row]])
        assert alone[0] == pytest.approx(scores[row], abs=0.01)
