"""Variants that read the batch or add latents, each against planted truth."""

import functools

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy.optimize import linear_sum_assignment
from scipy.special import softmax
from torch import nn

from pyro_mmlda import (
    RSBMMLDA,
    Covariates,
    DeepGuide,
    DeepMMLDA,
    DeepModel,
    Likelihood,
    MixtureMultinomial,
    MultimodalData,
    Sampling,
    Training,
    load,
    matched_accuracy,
)

rng_of = np.random.default_rng
BRIEF = Training(max_epochs=3, early_stopping=False)


def documents(logits, n_tokens=100):
    """Rows with these logits, over topics that each have ten words of their own."""
    topics = np.kron(np.eye(logits.shape[1]), np.full(10, 0.1))
    return rng_of(1).multinomial(n_tokens, softmax(logits, 1) @ topics), topics


def order_of(fit, topics, modality="x"):
    return linear_sum_assignment(topics @ fit.components_[modality].T, maximize=True)[1]


class Regression(Likelihood):
    kind = "real"

    def setup(self, start):
        self.weights = nn.Parameter(start.means.clone())
        self.log_noise = nn.Parameter(start.variances.log() / 2)

    def forward(self, proportions, totals):
        return dist.Normal(proportions @ self.weights, self.log_noise.exp()).to_event(1)


def test_a_supervised_head_predicts_its_response():
    logits = rng_of(0).normal(0, 2, (600, 3))
    truth = softmax(logits, 1) @ [[-1.0], [0.0], [2.0]]
    X = {"x": documents(logits)[0], "y": rng_of(2).normal(truth, 0.1)}
    fit = DeepMMLDA(3, likelihoods={"y": Regression()}, random_state=0)
    predicted = fit.fit(MultimodalData(X)[:400]).predict_modality({"x": X["x"][400:]}, "y")
    assert np.mean((predicted - truth[400:]) ** 2) < 0.08 * truth.var()


class Correlated(DeepModel):
    def topic_prior(self):
        size = self.topics.n_latents
        root = self.sample_shared("root", dist.LKJCholesky(size), start=torch.eye(size))
        scale = self.sample_shared("scale", dist.LogNormal(self.origin, 1.0))
        return dist.MultivariateNormal(self.origin.expand(size), scale_tril=scale * root)


def test_correlated_topics_find_the_pairs_that_go_together():
    covariance = 2 * (0.1 * np.eye(4) + 0.9 * np.kron(np.eye(2), np.ones((2, 2))))
    X, topics = documents(rng_of(0).multivariate_normal(np.zeros(4), covariance, 500), 200)
    fit = type("CTM", (DeepMMLDA,), {"model_class": Correlated})(4, random_state=0).fit(X)
    root = fit.to_arviz(X[:1], groups="posterior", n_draws=20).posterior["root"][0].to_numpy()
    order = order_of(fit, topics)
    found = (root @ root.swapaxes(1, 2)).mean(0)[np.ix_(order, order)]
    assert min(found[0, 1], found[2, 3]) > found[:2, 2:].max() + 0.4


class Seasonal(DeepModel):
    def topic_prior(self):
        angle = 2 * torch.pi * self.batch.covariates["day"] / 365
        prior = dist.Normal(self.origin.expand(2, self.topics.n_latents), 2.0).to_event(2)
        waves = self.sample_shared("waves", prior)
        return dist.Normal(torch.cat([angle.sin(), angle.cos()], 1) @ waves, 1.0).to_event(1)


class SeasonalMMLDA(DeepMMLDA):
    model_class = Seasonal


@functools.cache
def seasons():
    day = rng_of(0).uniform(0, 730, 600)
    logits = np.sin(2 * np.pi * day / 365)[:, None] * [1.5, 0, -1.5]
    counts, topics = documents(rng_of(3).normal(logits))
    X = {"x": counts, "day": day}
    fit = SeasonalMMLDA(3, covariates=Covariates(extra=["day"]), random_state=0).fit(X)
    return fit, MultimodalData(X), order_of(fit, topics)


def waves_in(export):
    waves = export.posterior["waves"].to_numpy()[..., seasons()[2]].reshape(-1, 2, 3)
    return waves - waves.mean(-1, keepdims=True)


def test_prevalence_that_varies_with_time_is_recovered():
    fit, X, _ = seasons()
    waves = waves_in(fit.to_arviz(X, rows=[0], groups="posterior", n_draws=50))
    np.testing.assert_allclose(waves.mean(0), [[1.5, 0, -1.5], [0, 0, 0]], atol=0.3)
    assert 0.01 < waves.std(0).mean() < 0.15


def test_a_fitted_global_reaches_transform_sample_and_score(tmp_path):
    fit, X, order = seasons()
    fit.save(tmp_path / "model")
    spring, autumn = np.full(400, 91.0), np.full(400, 274.0)
    for model in fit, load(tmp_path / "model", into=SeasonalMMLDA(1)):
        blank = model.transform({"x": np.zeros((2, 30)), "day": [91, 274]})[:, order]
        np.testing.assert_allclose(blank, softmax([[1.5, 0, -1.5], [-1.5, 0, 1.5]], 1), atol=0.08)
        for seed in range(3):
            rows = model.sample(400, seed, covariates={"day": spring})["x"]
            assert rows[:, :10].sum() / rows.sum() == pytest.approx(0.68, abs=0.08)
    in_season, out = (fit.score({"x": rows[:40], "day": day[:40]}) for day in (spring, autumn))
    assert in_season > out + 3
    np.testing.assert_allclose(fit.transform(X[[7]]), fit.transform(X)[[7]], atol=1e-5)


def test_nuts_on_a_few_new_rows_keeps_what_training_has_learnt():
    fit, X, _ = seasons()
    waves = waves_in(fit.nuts(X[:1], Sampling(1, 30, 20), groups="posterior"))
    np.testing.assert_allclose(waves.mean(0), [[1.5, 0, -1.5], [0, 0, 0]], atol=0.35)


class SizedNegativeBinomial(Likelihood):
    def setup(self, start):
        self.log_means = nn.Parameter((start.means + 0.1).log())
        self.log_shape = nn.Parameter(torch.ones(start.means.shape[1]))

    def forward(self, proportions, totals):
        size = pyro.sample("size", dist.LogNormal(totals.new_zeros(()), 1.0))
        means = size[..., None] * (proportions @ self.log_means.exp())
        logits = means.log() + self.content_shift() - self.log_shape
        return dist.NegativeBinomial(self.log_shape.exp(), logits=logits).to_event(1)


def test_a_negative_binomial_finds_each_rows_size_factor():
    rng = rng_of(0)
    types, sizes = rng.integers(3, size=400), rng.lognormal(0, 0.7, 400)
    X = rng.poisson(rng.gamma(5, sizes[:, None] * rng.gamma(1, 5, (3, 40))[types] / 5))
    fit = DeepMMLDA(3, likelihoods=SizedNegativeBinomial(), random_state=0).fit(X)
    assert matched_accuracy(types, fit.predict(X)) > 0.98
    found = fit.to_arviz(X, groups="posterior", n_draws=20).posterior["size"]
    assert found.dims == ("chain", "draw", "row")
    assert np.corrcoef(np.log(found).mean(("chain", "draw")), np.log(sizes))[0, 1] > 0.95
    assert np.log(fit.sample(400)["x"].sum(1)).std() > 0.5
    without = DeepMMLDA(3, likelihoods=Unsized(), random_state=0).fit(X)
    assert fit.score(X[:50]) > without.score(X[:50]) + 3


class Unsized(SizedNegativeBinomial):
    def forward(self, proportions, totals):
        with pyro.poutine.block(), pyro.poutine.condition(data={"size": torch.ones_like(totals)}):
            return super().forward(proportions, totals)


class BayesianMixture(Likelihood):
    kind = "tokens"

    def setup(self, start):
        self.register_buffer("first", start.frequencies())

    def forward(self, proportions, totals):
        prior = dist.Dirichlet(torch.ones_like(self.first)).to_event(1)
        phi = self.sample_shared(f"phi_{self.modality}", prior, start=self.first)
        return MixtureMultinomial(proportions, phi, totals)


@pytest.mark.parametrize("n_rows", [20, 320])
def test_bayesian_decoders_have_the_conjugate_posterior(n_rows):
    X = rng_of(0).multinomial(10, [0.1, 0.2, 0.3, 0.4], n_rows)
    fit = DeepMMLDA(1, likelihoods=BayesianMixture(), random_state=0).fit(X)
    exact = dist.Dirichlet(torch.tensor(X.sum(0) + 1.0))
    phi = fit.to_arviz(X[:1], groups="posterior").posterior["phi_x"][0, :, 0].to_numpy()
    np.testing.assert_allclose(phi.std(0), exact.stddev, rtol=0.35)
    for found in phi.mean(0), fit.components_["x"][0]:
        np.testing.assert_allclose(found, exact.mean, atol=0.8 * exact.stddev.max())


class WithAnOffset(DeepModel):
    """It draws its global in `forward`, keeps it in an attribute, and observes a covariate."""

    def forward(self, batch):
        self.offset = pyro.sample("offset", dist.Normal(self.origin, 10.0))
        proportions = super().forward(batch)
        with self.rows_plate():
            pyro.sample("y", dist.Normal(self.offset, 1.0), obs=batch.covariates["y"][:, 0])
        return proportions

    def concept_priors(self, theta):
        priors = super().concept_priors(theta).items()
        return {c: dist.Normal(p.mean + 0 * self.offset, p.stddev).to_event(1) for c, p in priors}


class PointGuide(DeepGuide):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.point = nn.Parameter(torch.tensor(2.9))

    def forward(self, batch):
        super().forward(batch)
        pyro.sample("offset", dist.Delta(self.point))


@pytest.mark.parametrize("base", [DeepMMLDA, RSBMMLDA])
@pytest.mark.parametrize("guide", [DeepGuide, PointGuide])
def test_a_global_in_forward_has_the_users_guide_or_an_automatic_one(
    base, guide, planted, tmp_path
):
    variant = type("Variant", (base,), {"model_class": WithAnOffset, "guide_class": guide})
    X = MultimodalData(planted.X | {"y": rng_of(0).normal(3, 1, 90)})
    training = Training(max_epochs=90, early_stopping=False)
    fit = variant(
        planted.concepts, covariates=Covariates(extra=["y"]), training=training, random_state=0
    )
    fit.fit(X, validation=X[:9]).partial_fit(X[:30]).save(tmp_path / "model")
    loaded = load(tmp_path / "model", into=variant(1))
    np.testing.assert_allclose(loaded.links_["c0"], fit.links_["c0"])
    np.testing.assert_allclose(loaded.predict_modality(X, "m0"), fit.predict_modality(X, "m0"))
    assert matched_accuracy(planted.labels["c0"], loaded.predict(X, "c0")) > 0.9
    offset = loaded.to_arviz(X[:2], groups="posterior", n_draws=9).posterior["offset"]
    assert float(offset.mean()) == pytest.approx(3, abs=0.35)
    assert (offset.std() < 1e-5) == (guide is PointGuide)
    sampled = loaded.nuts(X[:1], Sampling(1, 2, 2), groups="posterior").posterior["offset"]
    assert float(sampled.mean()) == pytest.approx(3, abs=0.6)


@pytest.mark.parametrize(
    ("prior", "message"),
    [
        (lambda: dist.Bernoulli(0.5), "'extra' is discrete"),
        (lambda: dist.Normal(torch.zeros(4, 1), 1), "'extra' has the batch shape .* to_event"),
    ],
)
def test_a_latent_that_no_automatic_guide_suits_is_refused(prior, message, X):
    class Model(DeepModel):
        def topic_prior(self):
            pyro.sample("extra", prior())
            return super().topic_prior()

    with pytest.raises(ValueError, match=message):
        type("Variant", (DeepMMLDA,), {"model_class": Model})(3, training=BRIEF).fit(X)


def test_a_likelihood_must_read_the_content_covariates_that_it_is_given(X):
    data, covariates = {"x": X["m0"], "site": ["a", "b"] * 45}, Covariates(content={"x": ["site"]})
    options = {"covariates": covariates, "training": BRIEF}
    with pytest.raises(ValueError, match=r"never calls self\.content_shift"):
        DeepMMLDA(3, likelihoods=BayesianMixture(), **options).fit(data)
    fit = DeepMMLDA(3, likelihoods=SizedNegativeBinomial(), **options).fit(data)
    assert fit.effects_["site", "x"].shape == (2, 12)
