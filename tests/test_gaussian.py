"""Real modalities: a normal for each category, and blends."""

import numpy as np
import pytest
import torch
from scipy import stats
from scipy.special import logsumexp
from sklearn.mixture import GaussianMixture

from pyro_mmlda import DeepMMLDA, load, matched_accuracy
from pyro_mmlda.datasets import make_places
from pyro_mmlda.distributions.normal_mixture import ClassBound, NormalMixture
from pyro_mmlda.kernels.normals import Normals


def fit_to(X, size, **options):
    return DeepMMLDA(size, **{"likelihoods": "gaussian", "random_state": 0} | options).fit(X)


def some_mixture(width, full, form=NormalMixture):
    rng = np.random.default_rng(0)
    means, roots = rng.normal(size=(3, width)), rng.uniform(0.3, 1, (3, width))
    factors = roots[:, :, None] * np.eye(width)
    factors += full * np.tril(rng.normal(0, 0.5, factors.shape), -1)
    theta, centre, unit = rng.dirichlet(np.ones(3), 6), rng.normal(size=width), roots[0] * 5
    normals = Normals(torch.tensor(means), torch.tensor(factors if full else roots))
    covariances = factors @ factors.transpose(0, 2, 1) * np.outer(unit, unit)
    mixture = form(torch.tensor(theta), normals, torch.tensor(centre), torch.tensor(unit))
    return mixture, centre + means * unit, covariances


@pytest.mark.parametrize(("width", "full"), [(3, True), (14, False)])
def test_the_density_is_scipys_with_missing_values_integrated_out(width, full):
    mixture, means, covariances = some_mixture(width, full)
    x = np.random.default_rng(1).normal(means[0], 2, (6, width))
    x[1, 0] = x[2, 1:] = np.nan
    x[3] += 30
    centre, unit, by_category = mixture.centre.numpy(), mixture.unit.numpy(), []
    for row, known in zip(x, ~np.isnan(x), strict=True):
        stray = stats.norm.logpdf(row, centre, 3 * unit)[known].sum() + np.log(1e-4)
        own = [
            stats.multivariate_normal.logpdf(row[known], mean[known], covariance[known][:, known])
            for mean, covariance in zip(means, covariances, strict=True)
        ]
        by_category.append(np.logaddexp(np.add(own, np.log1p(-1e-4)), stray))
    theta = mixture.proportions.numpy()
    np.testing.assert_allclose(mixture.log_prob(torch.tensor(x)), logsumexp(by_category, 1, theta))
    bound = some_mixture(width, full, ClassBound)[0].log_prob(torch.tensor(x))
    np.testing.assert_allclose(bound, (theta * by_category).sum(1))


@pytest.mark.parametrize(("width", "full"), [(3, True), (14, False)])
def test_draws_have_the_stated_mean_and_variance(width, full):
    mixture = some_mixture(width, full)[0]
    torch.manual_seed(0)
    draws = mixture.sample((20_000,))
    np.testing.assert_allclose(draws.mean(0), mixture.mean, atol=0.2)
    np.testing.assert_allclose(draws.var(0), mixture.variance, rtol=0.08)


def test_the_prior_peaks_at_the_normals_that_it_imagines():
    like = some_mixture(3, True)[0].normals
    moves, stretches = (torch.zeros_like(x, requires_grad=True) for x in like)
    rows = torch.full((3,), 5.0).double()
    peak = like.moved(moves, stretches).imaginary_log_likelihood(like, rows, rows)
    for slope in torch.autograd.grad(peak, [moves, stretches]):
        np.testing.assert_allclose(slope, 0, atol=1e-9)
    assert like.moved(moves + 0.1, stretches).imaginary_log_likelihood(like, rows, rows) < peak
    assert like.moved(moves, stretches - 0.1).imaginary_log_likelihood(like, rows, rows) < peak


@pytest.mark.parametrize("layout", ["grid", "ring", "corridor"])
def test_places_are_found_with_their_centres(layout):
    made = make_places(layout, 450)
    truth, x = made.labels["place"], made.X["position"]
    fit = fit_to(made.X, truth.nunique())
    found = fit.predict(made.X)
    assert matched_accuracy(truth, found) > 0.98
    np.testing.assert_allclose(fit.components_["position"], x.groupby(found).mean(), atol=0.15)
    peer = GaussianMixture(truth.nunique(), n_init=5, random_state=0).fit(x)
    assert fit.score(made.X) > peer.score(x) - 0.1


def test_scattered_outliers_neither_take_a_category_nor_move_one():
    made = make_places()
    x = made.X["position"].to_numpy(copy=True)
    x[:27] = np.random.default_rng(0).uniform(-60, 60, (27, 2))
    fit = fit_to(x, 9)
    assert matched_accuracy(made.labels["place"][27:], fit.predict(x[27:])) > 0.99
    centres = np.asarray(fit.components_["x"])
    np.testing.assert_allclose(centres, 4 * (centres / 4).round(), atol=0.2)


def test_a_prediction_gives_the_spread_of_its_category(tmp_path):
    made = make_places("corridor")
    truth, names = made.labels["place"], {"name": 5 * np.eye(5)}
    X = made.X | {"name": names["name"][truth]}
    fit_to(X, 5, likelihoods={"position": "gaussian"}).save(tmp_path / "model")
    fit, places = load(tmp_path / "model"), X["position"].groupby(truth)
    mean, std = fit.predict_modality(names, "position", return_std=True)
    np.testing.assert_array_equal(mean, fit.predict_modality(names, "position"))
    np.testing.assert_allclose(mean, places.mean(), atol=0.3)
    np.testing.assert_allclose(std, places.std(), atol=0.5)
    with pytest.raises(ValueError, match="no std"):
        fit.predict_modality(made.X, "name", return_std=True)


def test_a_blend_finds_the_ends_that_its_rows_lie_between():
    rng = np.random.default_rng(0)
    ends, theta = rng.normal(0, 3, (3, 20)), rng.dirichlet(np.full(3, 0.3), 500)
    fit = fit_to(x := rng.normal(theta @ ends, 0.1), 3, likelihoods="blend")
    assert np.corrcoef(fit.inverse_transform(fit.transform(x), "x").ravel(), x.ravel())[0, 1] > 0.98
    assert fit.start_.loc[("concept", "kind"), "value"] == "parts"
