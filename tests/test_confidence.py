"""The bare guide's confidence follows the evidence."""

import numpy as np
import pytest
import torch
from scipy import stats
from scipy.special import expit, softmax

from pyro_mmlda import Concept, DeepMMLDA, Priors, Training, draw_from_guide, load
from pyro_mmlda.datasets import make_planted


def proportions_drawn(fit, X, concept="c"):
    """(draws, rows, categories), from the guide alone."""
    draws = draw_from_guide(*fit.build(X), n_draws=99)
    return draws.latents[f"z_{concept}"][0].double().softmax(-1).numpy()


def mixtures(components, n_tokens, n_rows, rng):
    """Rows from the flat model with its default prior, and their proportions."""
    size = len(components)
    theta = softmax(rng.normal(0, np.sqrt((1 - 1 / size) / 0.5), (n_rows, size)), 1)
    return rng.multinomial(n_tokens, theta @ components), theta


def parts(size, modalities=("x",)):
    return {"c": Concept(size, list(modalities), kind="parts")}


@pytest.fixture(scope="module")
def admixture(deep):
    rng = np.random.default_rng(0)
    return deep(parts(5)).fit(mixtures(rng.dirichlet(np.full(120, 0.1), 5), 100, 300, rng)[0])


@pytest.mark.parametrize("kind", ["parts", "classes"])
@pytest.mark.parametrize("n_concepts", [1, 2], ids=["flat", "hierarchical"])
def test_more_tokens_make_a_rows_posterior_narrower(deep, kind, n_concepts):
    X = make_planted(90, 3, 3, n_concepts, n_tokens=30, n_features=12).X
    concepts = {f"c{n}": Concept(3, [f"m{n}"], kind=kind) for n in range(n_concepts)}
    fit = deep(concepts).fit(X)
    factors = np.array([0.1, 1, 10, 1000])[:, None]
    rows = {name: x.to_numpy()[:2].mean(0) * factors for name, x in X.items()}
    logits = np.log(proportions_drawn(fit, rows, "c0"))
    spreads = (logits - logits.mean(2, keepdims=True)).std(0).mean(1)
    assert (np.diff(spreads) < 0).all()
    assert proportions_drawn(fit, rows, "c0")[:, -1].std(0).max() < 0.01
    if n_concepts > 1:
        _, guide, batch = fit.build(rows)
        assert (guide.module.evidence(batch)[""].precision.diff(dim=0) > 0).all()


@pytest.mark.parametrize("kind", ["parts", "classes"])
def test_a_weight_counts_as_tokens_do_and_a_missing_modality_has_none(deep, X, kind):
    X = {name: X[name] for name in ("m0", "m1")}
    fit = deep({"c": Concept(3, list(X), kind=kind)}, weights={"m0": 0.5}).fit(X)

    def precision(rows, **weights):
        _, guide, batch = fit.build(rows)
        batch.weights.update(weights)
        return guide.module.evidence(batch)["c"].precision.detach()

    torch.testing.assert_close(precision(X, m0=2.0), precision(X | {"m0": 4 * X["m0"]}))
    assert precision({"m0": X["m0"]}).sum() < 0.7 * precision(X).sum()


@pytest.mark.parametrize("n_tokens", [15, 100, 3000, 100_000])
def test_intervals_of_parts_cover_at_lengths_that_training_never_met(admixture, n_tokens):
    X, theta = mixtures(admixture.components_["x"], n_tokens, 300, np.random.default_rng(1))
    draws = np.sort(proportions_drawn(admixture, X), 0)
    assert 0.85 < ((draws[4] < theta) & (theta < draws[-5])).mean() < 0.95
    assert abs(admixture.transform(X) - theta).sum(1).mean() / 2 < 1.1 / np.sqrt(n_tokens)


def test_two_parts_have_the_posterior_that_quadrature_gives(deep):
    rng = np.random.default_rng(0)
    theta = rng.dirichlet([1, 1], 200)
    X = {m: rng.multinomial(50, theta @ rng.dirichlet(np.ones(20), 2)) for m in "ab"}
    fit = deep(parts(2, X), weights={"b": 0.25}).fit(X)
    rows = {m: 2000 * np.array([[0.35, 0.65]]) @ fit.components_[m] for m in X}
    gaps = np.linspace(-3, 3, 4001)
    grid = expit(np.stack([gaps, -gaps], 1))
    log_density = stats.norm.logpdf(gaps, 0, np.sqrt(2))
    for m, weight in fit.weights_.items():
        log_density += weight * np.log(grid @ fit.components_[m]) @ rows[m][0]
    mean = softmax(log_density) @ grid[:, 0]
    deviation = np.sqrt(softmax(log_density) @ (grid[:, 0] - mean) ** 2)
    draws = proportions_drawn(fit, {m: x.repeat(20, 0) for m, x in rows.items()})[..., 0]
    assert draws.mean() == pytest.approx(mean, abs=0.3 * deviation)
    assert draws.std() == pytest.approx(deviation, rel=0.2)


def test_parts_that_tokens_cannot_tell_apart_stay_uncertain(admixture):
    model, guide, batch = admixture.build(np.ones((1, 120)))
    logits = model.module.likelihoods["x"].logits.data
    logits[1] = logits[0]
    guide.module.invert_decoders()
    rows = np.array([[1e-9], [1e3], [1e11]]) * logits.softmax(1).mean(0).numpy()
    batch = admixture.build(rows)[2]
    evidence = guide.module.evidence(batch)["c"]
    assert evidence.mean.isfinite().all()
    assert evidence.precision[:, :2].max() < 2 < 50 < evidence.precision[1:, 2:].min()


def test_the_encoder_of_parts_follows_its_decoder(tmp_path):
    rng = np.random.default_rng(0)
    first, second = (mixtures(rng.dirichlet(np.ones(30), 3), 200, 60, rng)[0] for _ in "ab")
    options = {"priors": Priors(anchor=0), "training": Training(7, early_stopping=False)}
    fit = DeepMMLDA(parts(3), random_state=0, **options).fit(first)
    theta, before = np.array([[0.2, 0.3, 0.5]]), fit.components_["x"]
    np.testing.assert_allclose(fit.transform(1e7 * theta @ before), theta, atol=1e-3)
    fit.partial_fit(second).save(tmp_path / "model")
    after = fit.components_["x"]
    assert abs(after - before).sum(1).min() > 0.1
    np.testing.assert_allclose(
        load(tmp_path / "model").transform(1e7 * theta @ after), theta, atol=1e-3
    )
