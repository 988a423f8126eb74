import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from sklearn.datasets import load_digits
from torch import nn

from pyro_mmlda import (
    Concept,
    DeepMMLDA,
    Likelihood,
    MultimodalData,
    Sampling,
    Training,
    as_batch,
    draw_from_guide,
    fit_svi,
    load,
    matched_accuracy,
    run_nuts,
    to_arviz,
)
from pyro_mmlda.models.deep import DeepModel


class Poisson(Likelihood):
    def setup(self, start):
        self.log_rates = nn.Parameter((start.means + 0.1).log())

    def forward(self, proportions, totals):
        return dist.Poisson(proportions @ self.log_rates.exp()).to_event(1)


def test_a_users_likelihood_trains_samples_exports_and_reloads(deep, planted, X, tmp_path):
    X["m0"][0], X["m0"][1] = 0, np.nan
    mine = Poisson()
    fit = deep(planted.concepts, 3, likelihoods={"m0": mine}).fit(X)
    assert not list(mine.parameters())
    assert matched_accuracy(planted.labels["c0"], fit.predict(X, "c0")) > 0.9
    zeros, missing = fit.score_samples({"m0": X["m0"][:2]})
    assert (zeros, missing) == (pytest.approx(-30, abs=3), pytest.approx(0, abs=0.1))
    draws = fit.nuts(MultimodalData(X)[2:3], Sampling(1, 5, 5)).posterior_predictive["x_m0"]
    assert draws.sum("feature_m0").std() > 0
    fit.save(tmp_path / "model")
    with pytest.raises(ValueError, match=r"your own likelihoods.*into="):
        load(tmp_path / "model")
    loaded = load(tmp_path / "model", into=DeepMMLDA(1, likelihoods={"m0": Poisson()}))
    np.testing.assert_array_equal(loaded.components_["m0"], fit.components_["m0"])


def test_a_gaussian_modality_works_beside_counts_in_any_units(deep, planted, X):
    rng = np.random.default_rng(0)
    readings = rng.normal(3 * np.eye(3)[planted.labels["c0"]], 0.6)
    readings[:9] = np.nan
    concepts = {"c0": Concept(3, ["readings"]), "c1": Concept(3, ["m1"])}
    data = [{"readings": unit * (readings - 5), "m1": X["m1"]} for unit in (1, 1024)]
    fits = [deep(concepts, likelihoods={"readings": "gaussian"}).fit(x) for x in data]
    thetas = [fit.transform(x, "c0") for fit, x in zip(fits, data, strict=True)]
    assert matched_accuracy(planted.labels["c0"], thetas[0].argmax(1)) > 0.93
    np.testing.assert_allclose(*thetas, atol=1e-3)
    np.testing.assert_allclose(
        np.sort(fits[0].components_["readings"]), [[-5, -5, -2]] * 3, atol=0.6
    )


def test_a_convolutional_encoder_sees_images(deep, tmp_path):
    digits = load_digits(n_class=3)
    X = {"image": digits.images[:240, None]}

    def encoders():
        return {"image": nn.Sequential(nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU())}

    fit = deep(3, encoders=encoders()).fit(X)
    found = fit.predict({"image": digits.images[240:, None]})
    assert matched_accuracy(digits.target[240:], found) > 0.75
    fit.save(tmp_path / "model")
    loaded = load(tmp_path / "model", into=DeepMMLDA(3, encoders=encoders()))
    np.testing.assert_array_equal(loaded.transform(X), fit.transform(X))


class Lopsided(DeepMMLDA):
    class model_class(DeepModel):
        def topic_prior(self):
            return dist.StudentT(5.0, torch.tensor([2.0, 0, 0]), 1.0).to_event(1)


def test_a_users_prior_is_used_and_reloaded(planted, tmp_path):
    training = Training(max_epochs=10, early_stopping=False)
    Lopsided(planted.concepts, 3, training=training).fit(planted.X).save(tmp_path / "model")
    nothing = load(tmp_path / "model", into=Lopsided(3)).transform({"m0": np.zeros((1, 12))})
    np.testing.assert_allclose(nothing[0], torch.tensor([2.0, 0, 0]).softmax(0), atol=1e-6)


def mean_model(batch):
    mean = pyro.sample("mean", dist.Normal(0.0, 1))
    with pyro.plate("rows", batch.n_total, subsample=batch.rows):
        pyro.sample("y", dist.Normal(mean, 2), obs=batch.values["x"][:, 0])


def mean_guide(batch):
    scale = pyro.param("scale", torch.tensor(0.5), dist.constraints.positive)
    pyro.sample("mean", dist.Normal(pyro.param("loc", torch.tensor(0.0)), scale))


def test_a_whole_model_keeps_the_loop_nuts_and_the_export():
    y = np.random.default_rng(0).normal(1, 2, (96, 1))
    exact_mean, exact_scale = y.sum() / 100, 0.2
    fit_svi(mean_model, mean_guide, y, Training(250, 32, 0.02, early_stopping=False))
    batch = as_batch(y)
    for draws in (
        draw_from_guide(mean_model, mean_guide, batch),
        run_nuts(mean_model, batch, Sampling(draws=300)),
    ):
        data = to_arviz(mean_model, batch, draws)
        assert data.posterior["mean"].mean() == pytest.approx(exact_mean, abs=0.08)
        assert data.posterior["mean"].std() == pytest.approx(exact_scale, abs=0.05)
        assert data.posterior_predictive["y"].dims == ("chain", "draw", "row")


def test_scoring_runs_a_users_encoder_once(deep, X, monkeypatch):
    calls, encoder = [], torch.nn.Linear(12, 3)
    encoder.register_forward_hook(lambda *_: calls.append(None))
    fit = deep(3, encoders={"x": encoder}).fit(X["m0"])
    calls.clear()
    scores = fit.score_samples(X["m0"])
    assert len(calls) == 1
    monkeypatch.setattr(type(fit.guide_), "settled_on", lambda guide, _: guide)
    np.testing.assert_allclose(fit.score_samples(X["m0"]), scores, rtol=1e-5)


@pytest.mark.parametrize("is_flat", [True, False])
@pytest.mark.parametrize(
    "prior",
    [
        dist.Dirichlet(torch.ones(3)),
        dist.LogNormal(torch.zeros(3), 1.0).to_event(1),
        dist.Normal(torch.zeros(3), 1.0),
    ],
)
def test_a_prior_that_is_not_over_logits_is_refused(prior, is_flat, planted):
    class Model(DeepModel):
        def topic_prior(self):
            return prior

    class Variant(DeepMMLDA):
        model_class = Model

    with pytest.raises(ValueError, match=f"over logits.*This {type(prior).__name__} has"):
        Variant(3 if is_flat else planted.concepts).fit(planted.X)


def test_a_likelihoods_own_modality_attribute_is_not_overwritten(deep, X):
    likelihood = Likelihood()
    likelihood.modality = "rna"
    with pytest.raises(ValueError, match="'m0' has its own attribute `modality`"):
        deep(3, likelihoods={"m0": likelihood}).fit(X)
