"""A script: every neural estimator gives the CPU's results on the pretend device."""

import numpy as np
import pytest
import torch
from pretend_device import DEVICE, Placing
from scipy import sparse

import pyro_mmlda as pm
from pyro_mmlda.data import epochs
from pyro_mmlda.datasets import make_planted
from pyro_mmlda.engines import amortized
from pyro_mmlda.estimators.aligned import AlignedMMLDA
from pyro_mmlda.posterior import guide_draws, information, laplace, row_chains

planted = make_planted(60, 3, 3, n_features=120)
X = {name: x.to_numpy(float, copy=True) for name, x in planted.X.items()}
X["m0"], X["m1"], X["m2"][:9] = sparse.csr_array(X["m0"]), X["m1"][:, :40], np.nan
data, concepts = pm.MultimodalData(X), planted.concepts
few = data[7:11]
training = pm.Training(2, batch_size=30, early_stopping=False, pretraining_steps=2)
options = {"training": training, "random_state": 0}
of_cca = options | {"training": pm.Training(2, batch_size=30, early_stopping=False)}
encoders = {"m1": torch.nn.Linear(40, 4)}
likelihoods = {"m1": "product", "m2": "gaussian"}
row_chains._WARMUP, information._LEAST_ROWS, guide_draws._PARETO_DRAWS = 1, 50, 16
laplace._MOST_STEPS, information._N_DRAWS, amortized._N_DRAWS = 2, 2, 4
epochs._MAX_KEPT_ENTRIES["pretend"] = epochs._MAX_KEPT_ENTRIES["cpu"]


def of_topics(fit):
    theta = fit.transform(data)
    yield from (theta, fit.predict_modality(data, "m0"), fit.inverse_transform(theta, "m0", None))
    yield from (fit.components_["m0"], *fit.links_.values(), fit.sample(3)["m0"])
    yield fit.partial_fit(few).transform(data)


def of_posteriors(fit):
    yield from (fit.score(few), fit.perplexity(few), fit.pareto_k(few))
    lacking = few.select(["m1"])
    yield from (fit.novelty(few), fit.information_gain(lacking), fit.sample(given=lacking)["m0"])
    yield fit.to_arviz(few, n_draws=2).posterior["theta"]
    sampled = fit.nuts(few[:1], pm.Sampling(chains=1, warmup=2, draws=2))
    yield sampled.posterior["theta"].sum("topic")


def of_views(fit):
    yield from (fit.embed(data), fit.score(data), fit.index(data).search(few, 2).scores)


assert torch.ones(2, device=DEVICE).device == DEVICE
with pytest.raises(RuntimeError, match="two devices"):
    torch.ones(2, device=DEVICE) + torch.ones(2)

for number, (estimator, use) in enumerate(
    [
        (pm.DeepMMLDA(concepts, likelihoods=likelihoods, **options), of_topics),
        (pm.DeepMMLDA(concepts, weights=pm.TokensPerRow({"m0": 9}), **options), of_posteriors),
        (pm.RSBMMLDA(concepts, encoders=encoders, **options), of_topics),
        (AlignedMMLDA(concepts, **options), of_topics),
        (pm.DGCCA(2, encoders=encoders, **of_cca), of_views),
        (pm.DCCA(2, weights={"m1": 0}, **of_cca), of_views),
    ]
):
    estimator.set_params(device="cpu").fit(data, validation=data)
    expected = list(use(estimator))
    with Placing():
        for _ in "fit", "resume":
            estimator.set_params(device=DEVICE).fit(data, validation=data, checkpoint=f"{number}")
        estimator.save("model")
        *_, batch = pm.load("model", into=estimator).build(data)
        assert batch.rows.device == DEVICE
        for found, wanted in zip(use(estimator), expected, strict=True):
            np.testing.assert_allclose(found, wanted, rtol=0.01, atol=0.01, err_msg=repr(estimator))

X["site"] = ["a", "b", "c"] * 20
data = pm.MultimodalData(X)
few, covariates = data[7:11], pm.Covariates(["site"], {"m0": ["site"], "m2": ["site"]})
tree = concepts | {"pair": pm.Concept(3, children=["c0", "c1"])}
estimator = pm.DeepMMLDA(tree, covariates=covariates, likelihoods=likelihoods, **options)
expected = list(of_topics(estimator.set_params(device="cpu").fit(data)))
with Placing():
    found = list(of_topics(estimator.set_params(device=DEVICE).fit(data)))
for pair in zip(found, expected, strict=True):
    np.testing.assert_allclose(*pair, rtol=0.01, atol=0.01)

# The start's other paths: labels, parts, many parts among unused columns, places and "auto".
rng = np.random.default_rng(0)
mixed = rng.multinomial(200, rng.dirichlet([1] * 3, 150) @ rng.dirichlet([0.2] * 20, 3))
words = sparse.random_array((330, 5000), density=0.002, format="csr", rng=rng).ceil()
words = sparse.hstack([words, sparse.csr_array((330, 9000))], "csr")
places = rng.normal(3 * np.eye(3)[planted.labels["c0"]] * [1, 2, 9])
places[0, 0] = np.nan
names = planted.labels["c0"].where(np.arange(60) < 20)
growing = {"a": pm.Concept("auto", ["m0"]), "b": pm.Concept(3, ["m1"])}
growing["both"] = pm.Concept("auto", children=["a", "b"])
for estimator, rows, labels in [
    (pm.DeepMMLDA(5, **options), {"m0": X["m0"], "m1": X["m1"]}, names),
    (pm.DeepMMLDA(3, random_state=0), mixed, None),
    (pm.DeepMMLDA({"c": pm.Concept(30, ["x"], kind="parts")}, **options), words, None),
    (pm.DeepMMLDA(3, likelihoods="gaussian", **options), places, None),
    (pm.RSBMMLDA(growing, **options), {"m0": X["m0"], "m1": X["m1"]}, None),
]:
    expected = estimator.set_params(device="cpu").fit(rows, labels=labels).start_["value"]
    with Placing():
        found = estimator.set_params(device=DEVICE).fit(rows, labels=labels).start_["value"]
        assert np.isfinite(estimator.transform(rows)).all()
    assert found.xs("kind", level=1).equals(expected.xs("kind", level=1))
