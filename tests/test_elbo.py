from dataclasses import replace

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import SVI, Predictive, Trace_ELBO, TraceMeanField_ELBO
from pyro.infer.autoguide import AutoNormal
from torch.distributions import Multinomial, Normal, kl_divergence

from pyro_mmlda import RSBMMLDA, Concept, DeepMMLDA, Priors, Training, as_batch
from pyro_mmlda.data.batch import Batcher
from pyro_mmlda.data.epochs import Epochs
from pyro_mmlda.datasets import make_planted
from pyro_mmlda.posterior.proportions import SharedNoise, proportions_from
from pyro_mmlda.runtime.isolation import seeded
from pyro_mmlda.svi.elbo import elbo_terms


def batcher_of(fit, X):
    return Batcher(fit.schema_.check(X), fit.schema_, fit.weighting_, dtype=torch.float64)


@pytest.mark.parametrize("likelihood", ["mixture", "product"])
def test_the_elbo_and_its_gradients_equal_equation_5(likelihood, deep):
    planted = make_planted(20, 3, 4, n_features=120)
    X = {name: frame.to_numpy(float, copy=True) for name, frame in planted.X.items()}
    X["m1"][:5] = np.nan
    weights = {"m0": 0.5, "m1": 1.0, "m2": 2.0}
    priors = Priors(alpha=0.3, beta=0.2, anchor=0)
    fit = deep(planted.concepts, 3, likelihoods=likelihood, weights=weights, priors=priors).fit(X)
    fit.modules_.double()
    model, guide, batch = fit.model_, fit.guide_, batcher_of(fit, X).whole()
    with seeded(1, torch.device("cpu")):
        ours = -elbo_terms(model, guide, batch)["loss"]
    with seeded(1, torch.device("cpu")):
        q = poutine.trace(guide).get_trace(batch).nodes

    def kl(site, loc, scale):
        return kl_divergence(
            Normal(q[site]["fn"].loc, q[site]["fn"].scale), Normal(loc, scale)
        ).sum()

    elbo = -kl("z", torch.zeros(3).double(), np.sqrt((1 - 1 / 3) / 0.3))
    for n, name in enumerate(X):
        link, scale = model.topics.links[n], model.topics.log_scales[n].exp()
        elbo = elbo - kl(f"z_c{n}", q["z"]["value"].softmax(1) @ link, scale)
        theta, logits = q[f"z_c{n}"]["value"].softmax(1), model.likelihoods[name].logits
        probs = (
            theta @ logits.softmax(1) if likelihood == "mixture" else (theta @ logits).softmax(1)
        )
        seen = ~np.isnan(X[name][:, 0])
        scores = Multinomial(probs=probs[seen], validate_args=False).log_prob(
            torch.tensor(X[name][seen])
        )
        elbo = elbo + weights[name] * scores.sum() + np.float32(0.2) * logits.log_softmax(1).sum()

    parameters = list(fit.modules_.parameters())
    torch.testing.assert_close(ours, elbo, rtol=1e-12, atol=0)
    torch.testing.assert_close(*(torch.autograd.grad(x, parameters) for x in (ours, elbo)))


def test_minibatch_losses_average_to_the_full_loss(deep, fit_of, X):
    fit = fit_of(deep)
    batcher = replace(batcher_of(fit, X), dtype=torch.float32)

    def loss_per_row(batch):
        with SharedNoise():
            return TraceMeanField_ELBO().loss(fit.model_, fit.guide_, batch) / 90

    def our_share(batch):
        with SharedNoise():
            return elbo_terms(fit.model_, fit.guide_, batch)["loss"].item() / 90

    whole, parts = loss_per_row(batcher.whole()), list(Epochs(batcher, 25))
    assert sorted(map(len, parts)) == [22, 22, 23, 23]
    average = np.average([loss_per_row(part) for part in parts], weights=list(map(len, parts)))
    assert average == pytest.approx(whole, rel=1e-5)
    assert sum(map(our_share, parts)) == pytest.approx(whole, rel=1e-5)


def test_a_guide_in_another_order_still_gets_the_right_elbo():
    def model(batch):
        with pyro.plate("rows", len(batch)):
            pyro.sample("b", dist.Normal(pyro.sample("a", dist.Normal(0.0, 1)), 1))

    def exact_guide(batch):
        with pyro.plate("rows", len(batch)):
            b = pyro.sample("b", dist.Normal(0.0, 2**0.5))
            pyro.sample("a", dist.Normal(b / 2, 0.5**0.5))

    loss = elbo_terms(model, exact_guide, as_batch(np.ones((50, 1))))["loss"]
    assert loss == pytest.approx(0, abs=1e-4)


def test_the_score_equals_quadrature(deep):
    rng = np.random.default_rng(0)
    shares = rng.beta(0.5, 0.5, (40, 1))
    counts = rng.multinomial(60, shares * [0.7, 0.2, 0.1] + (1 - shares) * [0.1, 0.2, 0.7])
    fit = deep(2, priors=Priors(alpha=0.25)).fit(counts)
    # Only the difference of the two logits matters, and its variance is 2 * (1 - 1/2) / alpha.
    gap = torch.linspace(-15, 15, 3001).double()
    probs = torch.stack([gap.sigmoid(), (-gap).sigmoid()], 1) @ torch.tensor(fit.components_["x"])
    joint = Multinomial(60, probs).log_prob(torch.tensor(counts)[:, None]) + Normal(0, 2).log_prob(
        gap
    )
    exact = (joint.logsumexp(1) + np.log(0.01)).numpy()
    np.testing.assert_allclose(fit.score_samples(counts), exact, atol=0.25)
    assert fit.score(counts) == pytest.approx(exact.mean(), abs=0.1)


@pytest.mark.parametrize("elbo", [Trace_ELBO, TraceMeanField_ELBO])
@pytest.mark.parametrize("automatic", [False, True])
@pytest.mark.filterwarnings("ignore:Failed to verify mean field")
def test_stock_svi_trains_what_build_gives(elbo, automatic, make, planted):
    model, guide, batch = make(planted.concepts, 3).build(planted.X)
    svi = SVI(
        model, AutoNormal(model) if automatic else guide, pyro.optim.Adam({"lr": 0.03}), elbo()
    )

    def loss():
        # With the same noise each time, or chance alone would lower it in half of all runs.
        with seeded(0, torch.device("cpu")):
            return svi.evaluate_loss(batch)

    loss()  # An automatic guide draws its start in the first call.
    before = loss()
    for _ in range(25):
        svi.step(batch)
    assert loss() < before


def test_two_built_models_share_nothing_with_each_other_or_the_fit(fitted, X):
    before = fitted.transform(X)
    trained = []
    for _ in range(2):
        model, guide, batch = fitted.build(X)
        SVI(model, guide, pyro.optim.Adam({"lr": 0.1}), Trace_ELBO()).step(batch)
        trained.append(set(pyro.get_param_store().keys()))
    assert len(trained[1]) == 2 * len(trained[0]) > 0
    np.testing.assert_array_equal(fitted.transform(X), before)


@pytest.mark.parametrize("parallel", [False, True])
def test_predictive_draws_keep_each_rows_total(parallel, fitted, X):
    X["m0"][0], X["m0"][1] = 0, np.eye(12)[3]
    model, guide, batch = fitted.build(X)
    guide(batch)
    predictive = Predictive(
        poutine.uncondition(model), guide=guide, num_samples=4, parallel=parallel
    )
    draws = predictive(batch)["x_m0"].reshape(4, 90, 12)
    assert (draws.sum(-1).numpy() == X["m0"].sum(1)).all()
    assert (draws[0] != draws[1]).any()


def test_conditioning_and_rendering_work(deep, planted):
    model, _, batch = deep(planted.concepts, 3).build(planted.X)
    theta = poutine.condition(model, {"z": torch.zeros(90, 3)})(batch)[None]
    torch.testing.assert_close(theta, torch.full((90, 3), 1 / 3))
    source = pyro.render_model(model, model_args=(batch,)).source
    assert "z -> theta" in source
    assert "z_c0 -> x_m0" in source
    assert "z_c0 -> x_m1" not in source


def test_every_topic_model_renders(fitted, X):
    model, _, batch = fitted.build(X)
    assert "-> x_m2" in pyro.render_model(model, model_args=(batch,)).source


def test_awkward_names_do_not_collide(X):
    def first_loss_and_size(names):
        concepts = {"type": Concept(3, names[:2]), "train": Concept(3, names[2:])}
        data = dict(zip(names, [*X.values(), X["m0"]], strict=True))
        model, guide, batch = DeepMMLDA(concepts, random_state=0).build(data)
        with pyro.get_param_store().scope(), seeded(0, torch.device("cpu")):
            return Trace_ELBO().loss(model, guide, batch), len(pyro.get_param_store().keys())

    awkward = first_loss_and_size(["arm.left", "arm_left", "type", "a/b"])
    assert awkward == pytest.approx(first_loss_and_size(["a", "b", "c", "d"]))


@pytest.mark.parametrize("estimator", [DeepMMLDA, RSBMMLDA])
def test_the_guides_direct_means_are_those_of_the_traced_programs(estimator, planted, X):
    fit = estimator(planted.concepts, training=Training(3, early_stopping=False)).fit(X)
    X["m0"][:5] = np.nan
    batch = fit._batcher(fit.schema_.check({"m0": X["m0"], "m1": X["m1"]})).whole()
    traced = proportions_from(fit.model_, fit.guide_, batch)
    torch.testing.assert_close(fit.guide_.proportions_at_means(batch), traced)
