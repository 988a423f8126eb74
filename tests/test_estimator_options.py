"""An option or an override is obeyed or refused, and the fit reports what is in use."""

import copy

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch

from pyro_mmlda import (
    DGCCA,
    GCCA,
    RSBMMLDA,
    Concept,
    DeepMMLDA,
    GibbsMMLDA,
    Growth,
    Priors,
    Sampling,
    Training,
    load,
)
from pyro_mmlda.datasets import make_planted
from pyro_mmlda.guides.deep import DeepGuide
from pyro_mmlda.models.deep import DeepModel
from pyro_mmlda.models.likelihoods import Mixture

TWO = {"a": Concept(3, ["m0"]), "b": Concept(3, ["m1", "m2"])}


def variant(estimator, **classes):
    return type("Variant", (estimator,), classes)


class OwnTopicPrior(DeepModel):
    def topic_prior(self):
        return dist.Normal(torch.tensor([2.0, 0, 0]), 1).to_event(1)


class InTheStore(DeepModel):
    def topic_prior(self):
        return dist.Normal(pyro.param("shift", torch.zeros(3)), 1).to_event(1)


class Misspelt(Mixture):
    kind = "reals"


@pytest.mark.parametrize(
    ("estimator", "message"),
    [
        (variant(DeepMMLDA, model_class=InTheStore)(TWO), "'shift'.*nn.Parameter"),
        (variant(GibbsMMLDA, model_class=OwnTopicPrior)(TWO), "cannot use a model_class"),
        (variant(DGCCA, guide_class=DeepGuide)(2), "cannot use a guide_class"),
        (variant(GCCA, model_class=DeepModel)(2), "cannot use a model_class"),
        (DeepMMLDA(3, likelihoods=Misspelt()), "kind of the likelihood of 'm0': 'reals'"),
        (DeepMMLDA(3, priors=Priors(alpha_c=1)), "priors.alpha_c would have no effect"),
        (GibbsMMLDA(3, priors=Priors(alpha_c=1)), "priors.alpha_c"),
        (GibbsMMLDA(3, priors=Priors(anchor=0.2)), "priors.anchor"),
        (DeepMMLDA(3, likelihoods="gaussian", priors=Priors(beta=1)), "priors.beta"),
        (DeepMMLDA(3, likelihoods={"m0": "gaussian"}, priors=Priors(beta={"m0": 1})), "beta"),
        (DeepMMLDA(3, training=Training(early_stopping=False, patience=3)), "training.patience"),
        (DeepMMLDA(3, training=Training(early_stopping="no")), "must be a bool"),
        (DGCCA(2, training=Training(hiding=0.3)), "training.hiding"),
        (DGCCA(2, training=Training(pretraining_steps=3)), "training.pretraining_steps"),
        (RSBMMLDA(TWO, growth=Growth(gamma=0.01)), "growth.gamma"),
        (RSBMMLDA(TWO, growth=Growth(max_categories=2)), "growth.max_categories"),
        (RSBMMLDA("auto", growth=Growth(max_topics=2)), "growth.max_topics"),
        (RSBMMLDA("auto", growth=Growth(rule="elbo")), "growth.rule"),
        (RSBMMLDA(3, growth=Growth(patience=9)), "growth.patience"),
        (DeepMMLDA(3, device="mps"), "MPS"),
        (DGCCA(2, device="meta"), "device='meta' is not available"),
    ],
    ids=lambda value: value if isinstance(value, str) else type(value).__name__,
)
def test_what_a_fit_cannot_obey_is_refused(estimator, message, X):
    with pytest.raises(ValueError, match=message):
        estimator.fit(X)


def test_what_other_calls_cannot_obey_is_refused(deep, fit_of, X, tmp_path, monkeypatch):
    with pytest.raises(ValueError, match=r"training\.hiding"):
        DeepMMLDA(3, training=Training(hiding=0.3)).fit(X["m0"])
    with pytest.raises(ValueError, match=r"sampling\.threads"):
        fit_of(deep).nuts(X, Sampling(threads=2))
    with pytest.raises(ValueError, match=r"growth\.rule"):
        RSBMMLDA(TWO, growth=Growth(rule="elbo")).build(X)
    with pytest.raises(ValueError, match="cannot follow a change of weights"):
        copy.deepcopy(fit_of(deep)).set_params(weights=None).partial_fit(X)
    GCCA(2).fit(X).save(tmp_path / "model")
    with pytest.raises(ValueError, match="CPU alone"):
        load(tmp_path / "model", device="cuda")


def test_a_flat_model_obeys_a_topic_prior(X):
    fit = variant(DeepMMLDA, model_class=OwnTopicPrior)(3, random_state=0).fit(X["m0"])
    expected = torch.tensor([[2.0, 0, 0]]).softmax(1)
    np.testing.assert_allclose(fit.transform(np.zeros((1, 12))), expected, atol=1e-6)


def test_a_flat_model_pretrains_only_if_asked(X):
    for steps, expected in (None, 0), (4, 4):
        training = Training(2, early_stopping=False, pretraining_steps=steps)
        stages = DeepMMLDA(3, training=training).fit(X).history_["stage"]
        assert (stages == "pretraining").sum() == expected


def test_alpha_sharpens_the_topics_of_rsb(X):
    def sharpness(alpha):
        training = Training(2, early_stopping=False)
        estimator = RSBMMLDA(TWO, priors=Priors(alpha), training=training, random_state=0)
        prior = estimator.fit(X).to_arviz({"m0": X["m0"][:30]}, groups="prior", n_draws=20).prior
        return prior["theta"].max("topic").mean()

    assert sharpness(0.05) > sharpness(5) + 0.2


def test_priors_report_the_anchor_in_use(deep):
    rng = np.random.default_rng(0)
    topics, y = rng.dirichlet(np.full(40, 0.1), 4), np.arange(400) % 4
    X = {
        "parts": rng.multinomial(150, rng.dirichlet(np.full(4, 0.5), 400) @ topics),
        "exact": rng.multinomial(150, topics[y]),
        "classes": rng.multinomial(150, rng.dirichlet(np.full(40, 0.1), 8)[np.arange(400) % 8]),
    }
    fit = deep({name: Concept(4, [name]) for name in X}).fit(X)
    assert fit.priors_.anchor == {"parts": 1, "exact": 0, "classes": 0}
    for name, anchor in fit.priors_.anchor.items():
        added = (fit.model_.likelihoods[name].concentration - 0.1).sum()
        assert added / X[name].sum() == pytest.approx(anchor, abs=1e-3)
    assert deep(4).fit(X["parts"]).priors_.anchor == 1


def test_inverse_transform_refuses_proportions_that_could_mean_two_things(deep):
    X = make_planted(60, 3, 4, 2).X
    concepts = {"object": Concept(4, ["m0"]), "motion": Concept(3, ["m1"])}
    fit = deep(concepts, 3).fit(X)
    with pytest.raises(ValueError, match=r"topics \(concept=None\) or .*concept='motion'"):
        fit.inverse_transform(fit.transform(X, "motion"), "m0")
    with pytest.raises(ValueError, match=r"categories of 'motion'.*belongs to \['object'\]"):
        fit.inverse_transform(fit.transform(X, "motion"), "m0", "motion")
    objects = fit.transform(X, "object")
    expected = fit.inverse_transform(objects, "m0", "object")
    for theta in objects, pd.DataFrame(objects).iloc[:, ::-1]:
        np.testing.assert_array_equal(fit.inverse_transform(theta, "m0"), expected)
