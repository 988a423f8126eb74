import itertools
from collections import Counter
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from pyro import poutine
from pyro.infer import MCMC, NUTS, SVI, Predictive, Trace_ELBO
from pyro.optim import Adam
from scipy import stats
from scipy.special import gammaln, logsumexp, multigammaln
from sklearn.base import clone
from torch.distributions import biject_to

from pyro_mmlda import Concept, GibbsKernel, GibbsMMLDA, Priors, Sampling, load, matched_accuracy
from pyro_mmlda.cli.main import main
from pyro_mmlda.data.batch import Batch
from pyro_mmlda.data.structure import Structure
from pyro_mmlda.distributions.inverse_wishart import InverseWishartFactor
from pyro_mmlda.kernels.normals import STRAY_SCALE, STRAY_SHARE, Normals
from pyro_mmlda.mcmc import nuts, sweeps
from pyro_mmlda.mcmc.matching import renumber
from pyro_mmlda.mcmc.sampling import Draws
from pyro_mmlda.models.categories import Categories
from pyro_mmlda.models.dirichlet import DirichletModel
from pyro_mmlda.models.likelihoods import Gaussian
from pyro_mmlda.models.priors import Concentrations
from pyro_mmlda.posterior.dirichlet_scores import log_evidence
from pyro_mmlda.posterior.fold_in import fold_in

BRIEF = Sampling(warmup=10, draws=10)
ALPHA = 0.7
SLANTED = np.array([[0.2, 0.15], [0.15, 0.2]])
NARROW = np.array([[1.0, -0.2], [0.5, 0.3], [-0.4, -0.2]])
NARROW_WITH_HOLE = np.array([[1.0, -0.2], [0.5, 0.3], [np.nan, -0.8]])
WIDE = np.r_[[[1.5, 0.2] + [np.nan] * 11], np.random.default_rng(0).normal(0, 0.55, (2, 13))]
CASES = {"full": (NARROW_WITH_HOLE, 1.0), "tempered": (NARROW, 1.5), "diagonal": (WIDE, 0.6)}


def small_problem(x, weight):
    """A model of two categories whose standard units are the data's own, and its batch."""
    n_rows, width = x.shape
    factor = np.linalg.cholesky(SLANTED) if width == 2 else np.full(width, 0.2**0.5)
    means = torch.tensor([[0.5], [-0.5]]).repeat(1, width)
    normals = Normals(means, torch.tensor(np.stack([factor] * 2)).float())
    start = Categories(0 * means, torch.ones(2), torch.ones(width), normals=normals)
    structure = Structure.resolve(2, None, {"x": width}, grows=False)
    priors = Concentrations(ALPHA, {}, {"x": 1.0}, 0.0)
    ones, holes = torch.ones(n_rows), frozenset(["x"] * bool(np.isnan(x).any()))
    parts = ({"x": part} for part in (torch.tensor(x).float(), ones.bool(), ones, weight))
    batch = Batch(*parts, torch.arange(n_rows), n_rows, holes=holes)
    return DirichletModel(structure, priors, {"x": start}), batch


def block_evidence(x, power, pooled, prior_rows, mean_rows):
    """Of tempered vectors under one normal-inverse-Wishart. At most one has NaN among values."""
    width, is_whole = len(pooled), ~np.isnan(x).any(1)
    whole, n = x[is_whole], power * is_whole.sum()
    freedom, scale = prior_rows + width + 1, prior_rows * pooled
    mean = power * whole.sum(0) / (n + mean_rows)
    later = scale + power * (whole - mean).T @ (whole - mean) + mean_rows * np.outer(mean, mean)
    total = multigammaln((freedom + n) / 2, width) - multigammaln(freedom / 2, width)
    total += (freedom * np.log(np.linalg.det(scale))) / 2
    total -= ((freedom + n) * np.log(np.linalg.det(later))) / 2
    total += width / 2 * (np.log(mean_rows / (n + mean_rows)) - n * np.log(np.pi))
    for row in x[~is_whole & ~np.isnan(x).all(1)]:
        known, df = ~np.isnan(row), freedom + n - width + 1
        shape = later[np.ix_(known, known)] * (1 + 1 / (n + mean_rows)) / df
        total += stats.multivariate_t(mean[known], shape, df).logpdf(row[known])
    return total


def exact_posterior(x, weight, mean_rows, stray_share):
    """The probability of each label-free (rows, categories) table of tokens that are not strays."""
    (n_rows, width), n_tokens = x.shape, int(np.ceil(weight))
    power = weight / n_tokens
    blocks = [([0, 1], SLANTED)] if width == 2 else [([j], 0.2 * np.eye(1)) for j in range(width)]
    stray = np.log(stray_share) + power * np.nansum(stats.norm(0, STRAY_SCALE).logpdf(x), 1)
    evidence = {
        counts: sum(
            block_evidence(x.repeat(counts, 0)[:, columns], power, pooled, width + 2, mean_rows)
            for columns, pooled in blocks
        )
        for counts in itertools.product(range(n_tokens + 1), repeat=n_rows)
    }
    posterior = Counter()
    for choices in itertools.product(np.eye(4, dtype=int), repeat=n_rows * n_tokens):
        usual, strays = np.reshape(choices, (n_rows, n_tokens, 2, 2)).sum(1).transpose(1, 0, 2)
        log_joint = gammaln(usual + strays + ALPHA).sum() + strays.sum(1) @ stray
        log_joint += usual.sum() * np.log1p(-stray_share) + sum(evidence[tuple(n)] for n in usual.T)
        posterior[label_free(usual)] += np.exp(log_joint)
    return {state: odds / posterior.total() for state, odds in posterior.items()}


def label_free(members):
    return tuple(sorted(map(tuple, members.T.tolist())))


def visit_shares(model, batch, n_sweeps):
    sampler = sweeps.Sampler(model, batch, rng := np.random.default_rng(0))
    visits, state = Counter(), sampler.settled(model.estimates.as_dict(), rng)
    for _ in range(n_sweeps):
        state, counts = sampler.step(state, rng)
        visits[label_free(counts.members["x"])] += 1 / n_sweeps
    return visits


@pytest.mark.parametrize("case", CASES)
def test_the_chain_matches_the_enumerated_posterior(case, monkeypatch):
    stray_share = 0.4  # A short chain would never see the usual share.
    monkeypatch.setattr("pyro_mmlda.distributions.tempered_mixture.STRAY_SHARE", stray_share)
    model, batch = small_problem(*CASES[case])
    visits = visit_shares(model, batch, 1500)
    exact = exact_posterior(*CASES[case], float(model.gaussians["x"].mean_rows), stray_share)
    for state, probability in exact.items():
        assert visits[state] == pytest.approx(probability, abs=0.05)


def test_unknown_values_follow_the_known_ones():
    rng = np.random.default_rng(0)
    x = rng.multivariate_normal([1, -1], SLANTED, 1500)
    x[x[:, 0] > 1.1, 1] = np.nan  # The known values of this feature are far from its mean.
    sampler = sweeps.Sampler(*(problem := small_problem(x, 2.0)), rng)
    normals = problem[0].normals(problem[0].estimates.as_dict())["x"]
    for _ in range(30):
        normals = sampler.vectors["x"].draw_normals(np.tile([2, 0], (1500, 1)), normals, rng)
    np.testing.assert_allclose(normals.means[0], [1, -1], atol=0.04)
    np.testing.assert_allclose(normals.factors[0] @ normals.factors[0].T, SLANTED, atol=0.025)


def scipy_densities(x, means, scales):
    """(rows, categories + 1): the log-densities of the known values, and last that of a stray."""
    covariances = [f @ f.T if f.ndim == 2 else np.diag(f**2) for f in scales]
    normals = [*zip(means, covariances, strict=True), (0 * x[1], STRAY_SCALE**2 * np.eye(len(x.T)))]
    return np.array(
        [
            [stats.multivariate_normal(m[k], c[np.ix_(k, k)]).logpdf(row[k]) for m, c in normals]
            for row, k in zip(x, ~np.isnan(x), strict=True)
        ]
    )


@pytest.mark.parametrize("case", CASES)
def test_the_program_has_scipys_densities(case):
    (x, weight), (model, batch) = CASES[case], small_problem(*CASES[case])
    (trace := poutine.trace(model).get_trace(batch)).compute_log_prob()
    means, scales, theta = (
        trace.nodes[n]["value"].numpy() for n in ("mu_x", "scale_x", "theta_concept")
    )
    rows, mean_rows = x.shape[1] + 2, float(model.gaussians["x"].mean_rows)
    if case == "diagonal":
        spread = stats.invgamma(rows / 2 + 1, scale=rows * 0.1).logpdf(scales**2)
        spread += np.log(2 * scales)
        centre = stats.norm(0, scales / mean_rows**0.5).logpdf(means)
    else:
        spread = [stats.invwishart(rows + 3, rows * SLANTED).logpdf(f @ f.T) for f in scales]
        spread += np.log(4 * scales[:, 0, 0] ** 2 * scales[:, 1, 1])
        centre = [
            stats.multivariate_normal(cov=f @ f.T / mean_rows).logpdf(mean)
            for mean, f in zip(means, scales, strict=True)
        ]
    n_tokens, shares = np.ceil(weight), np.c_[theta * (1 - STRAY_SHARE), [STRAY_SHARE] * 3]
    tokens = n_tokens * logsumexp(scipy_densities(x, means, scales) * weight / n_tokens, 1, shares)
    for name, terms in {"scale_x": spread, "mu_x": centre, "x_x": tokens}.items():
        assert trace.nodes[name]["log_prob_sum"] == pytest.approx(np.sum(terms), abs=1e-3)


@pytest.mark.parametrize("case", CASES)
def test_one_vectors_score_and_proportions_are_exact(case):
    (x, weight), (model, batch) = CASES[case], small_problem(*CASES[case])
    values = model.estimates.as_dict()
    densities = scipy_densities(x, values["mu_x"].numpy(), values["scale_x"].numpy())
    exact = logsumexp(densities, 1, [(1 - STRAY_SHARE) / 2] * 2 + [STRAY_SHARE])
    np.testing.assert_allclose(log_evidence(model, [values], batch)[0], exact, atol=0.1)
    tempered = np.exp(densities * weight / np.ceil(weight))
    odds = (1 - STRAY_SHARE) * tempered[:, :2] + STRAY_SHARE * tempered[:, 2:]
    np.testing.assert_allclose(fold_in(model, batch)[None], odds / odds.sum(1)[:, None], atol=1e-4)


def test_the_factors_draws_and_bijection():
    scale = torch.tensor([[1.0, 0, 0], [0.5, 2, 0], [-1, 0.3, 0.7]])
    factors = (prior := InverseWishartFactor(torch.tensor(9.0), scale)).sample((4000,))
    theirs = stats.invwishart(9, (scale @ scale.T).numpy()).rvs(4000, random_state=0)
    for i, j in zip(*np.tril_indices(3), strict=True):
        assert stats.ks_2samp((factors @ factors.mT)[:, i, j], theirs[:, i, j]).pvalue > 1e-3
    fill, lower = biject_to(prior.support), tuple(torch.tril_indices(3, 3))
    torch.testing.assert_close(fill(free := fill.inv(scale).clone()), scale)
    jacobian = torch.autograd.functional.jacobian(lambda x: fill(x)[lower], free)
    torch.testing.assert_close(fill.log_abs_det_jacobian(free, scale), jacobian.logdet())


def grid(rng):
    labels = np.arange(9).repeat(40)
    return rng.normal(4.0 * np.c_[labels // 3, labels % 3], 0.5), labels


def corridor_among_rooms(rng):
    corridor = rng.normal(0, [4, 0.25], (120, 2)) @ np.array([[1, 1], [-1, 1]]) / 2**0.5
    rooms = rng.normal(np.repeat([[-3, 2], [2, -3], [0, 5], [5, 0]], 60, 0), 0.6)
    return np.r_[corridor, rooms], np.r_[[0] * 60, np.arange(5).repeat(60)]


@pytest.mark.parametrize("places", [grid, corridor_among_rooms])
def test_places_are_found_with_default_settings(places):
    x, labels = places(np.random.default_rng(0))
    x = 100 * x + 5000
    fit = GibbsMMLDA(labels.max() + 1, likelihoods="gaussian", random_state=0).fit(x)
    found = fit.predict(x)
    assert matched_accuracy(labels, found) >= 0.98
    assert fit.transform(x).max(1).mean() > 0.98
    centres = [x[found == category].mean(0) for category in range(labels.max() + 1)]
    np.testing.assert_allclose(fit.components_["x"], centres, atol=12)


CONCEPTS = {
    "place": Concept(3, ["position", "both"]),
    "look": Concept(3, ["image", "both"]),
    "scene": Concept(3, ["word"], children=["place", "look"]),
    "sound": Concept(3, ["pitch"]),
}
REALS = dict.fromkeys(["position", "image", "both", "pitch"], "gaussian")
LABELS = np.arange(90) % 3


@pytest.fixture(scope="module")
def scenes():
    rng = np.random.default_rng(0)
    widths = {"position": 2, "image": 14, "both": 3, "pitch": 1}
    X = {m: rng.normal(10.0 * LABELS[:, None] - 7, 1, (90, n)) for m, n in widths.items()}
    X["position"][:9] = np.nan
    return X | {"word": rng.poisson(0.1 + 5 * np.eye(3)[LABELS])}


@pytest.fixture(scope="module")
def fit(scenes):
    return GibbsMMLDA(CONCEPTS, likelihoods=REALS, sampling=BRIEF, random_state=0).fit(scenes)


def test_every_level_answers_from_whatever_is_observed(fit, scenes):
    for concept in None, *CONCEPTS:
        assert matched_accuracy(LABELS, fit.predict(scenes, concept)) > 0.95
        assert matched_accuracy(LABELS, fit.predict({"image": scenes["image"]}, concept)) > 0.95
    predicted = fit.predict_modality({"image": scenes["image"]}, "position")
    assert abs(predicted - (10 * LABELS[:, None] - 7)).mean() < 2
    assert np.isfinite(fit.score_samples(scenes)).all()
    assert np.isfinite(fit.perplexity(scenes))
    assert len(fit.summary()) == 3 * 8
    drawn = fit.sample(300, random_state=0)["image"]
    np.testing.assert_allclose(drawn.std(0), scenes["image"].std(0), rtol=0.2)


def test_a_missing_vector_scores_nothing(fit, scenes):
    rows = {name: x[:9] for name, x in scenes.items()}
    without = {name: x for name, x in rows.items() if name != "position"}
    np.testing.assert_allclose(fit.score_samples(rows), fit.score_samples(without), atol=1e-4)
    np.testing.assert_allclose(fit.transform(rows, "place"), fit.transform(without, "place"))


def test_renumbering_undoes_a_permutation(fit):
    draws = replace(fit.draws_, latents={n: x.clone() for n, x in fit.draws_.latents.items()})
    second = {name: values[1] for name, values in draws.latents.items()}
    for site in "mu", "scale":
        for name in "position", "pitch":
            second[f"{site}_{name}"][:] = second[f"{site}_{name}"].roll(1, 1)
        second[f"{site}_both"][:, :3] = second[f"{site}_both"][:, :3].roll(1, 1)
    for concept in "place", "sound":
        second[f"psi_{concept}"][:] = second[f"psi_{concept}"].roll(1, 2)
    reference = fit.model_.estimates.as_dict()
    renumber(draws, fit.model_, reference)
    torch.testing.assert_close(draws.latents, fit.draws_.latents)


def test_categories_with_one_centre_are_matched_by_their_spread():
    model, _ = small_problem(NARROW, 1.0)
    reference = {
        "mu_x": torch.zeros(2, 2),
        "scale_x": torch.stack([torch.eye(2), 3 * torch.eye(2)]),
    }
    draws = Draws("Gibbs", {name: x.flip(0)[None, None] for name, x in reference.items()})
    renumber(draws, model, reference)
    torch.testing.assert_close(draws.each()[0], reference)


def test_it_is_saved_and_cloned(fit, scenes, tmp_path):
    fit.save(tmp_path / "model")
    loaded = load(tmp_path / "model")
    np.testing.assert_array_equal(loaded.score_samples(scenes), fit.score_samples(scenes))
    torch.testing.assert_close(loaded.draws_.latents, fit.draws_.latents)
    torch.testing.assert_close(loaded.model_.state_dict(), fit.model_.state_dict())
    assert clone(loaded).get_params()["likelihoods"] == REALS


def test_the_export_has_centres_in_the_datas_units(fit, scenes):
    exported = fit.to_arviz(scenes, n_draws=2)
    posterior = exported["posterior"]
    assert posterior["scale_position"].dims[2:4] == ("category_place", "feature_position")
    assert posterior["scale_image"].dims[2:] == ("category_look", "feature_image")
    centres = posterior["phi_image"].mean(("chain", "draw"))
    np.testing.assert_allclose(centres, fit.components_["image"], atol=1)
    assert np.isfinite(exported["log_likelihood"]["x"]).all()


def test_nuts_starts_from_the_fit(scenes, monkeypatch):
    monkeypatch.setattr(nuts, "NUTS", partial(NUTS, max_tree_depth=3))
    X = {name: scenes[name][9:39] for name in ("position", "image")}
    fit = GibbsMMLDA(3, likelihoods="gaussian", sampling=BRIEF, random_state=0).fit(X)
    found = fit.nuts(X, Sampling(1, 3, 3), groups=["posterior"])["posterior"]["phi_position"]
    np.testing.assert_allclose(found.mean(("chain", "draw")), fit.components_["position"], atol=2)


def test_stock_pyro_runs_the_program(fit, scenes):
    model, guide, batch = fit.build(scenes)
    assert np.isfinite(SVI(model, guide, Adam({}), Trace_ELBO()).step(batch))
    assert Predictive(model, guide=guide, num_samples=2)(batch)["x_position"].shape == (2, 90, 2)
    with pytest.raises(ValueError, match="one draw of its normals"):
        Predictive(model, num_samples=2, parallel=True)(batch)
    mcmc = MCMC(GibbsKernel(model, dispersion=0.5), 3, 1, transforms={}, disable_progbar=True)
    mcmc.run(batch)
    assert mcmc.get_samples()["scale_both"].shape == (3, 6, 3, 3)


def test_the_number_of_threads_does_not_change_the_chain(fit, scenes, monkeypatch):
    monkeypatch.setattr(sweeps, "_BLOCK_ENTRIES", 600)
    one, two = (
        clone(fit).set_params(sampling=Sampling(1, 2, 2, threads=n)).fit(scenes) for n in (1, 2)
    )
    torch.testing.assert_close(one.draws_.latents, two.draws_.latents, rtol=0, atol=0)


def test_a_wide_modality_is_weighted_down_and_keeps_every_row(scenes):
    image = np.random.default_rng(0).normal(LABELS[:, None], 1, (90, 800))
    fit = GibbsMMLDA(3, likelihoods={"image": "gaussian"}, sampling=BRIEF, random_state=0)
    fit.fit({"image": image, "word": scenes["word"]})
    assert fit.weights_["image"] == 0.25
    assert matched_accuracy(LABELS, fit.predict({"image": image})) == 1


def test_the_command_line_takes_real_values(scenes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savetxt("both.txt", scenes["both"])
    main(["fit", "--method", "gibbs", "--concept", "a", "3", "both.txt", "--gaussian", "both"])
    found = load("results/model.safetensors").predict({"both": scenes["both"]})
    assert matched_accuracy(LABELS, found) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"likelihoods": "blend"}, "takes only the likelihoods.*'blend'"),
        ({"likelihoods": {"x": "product"}}, "takes only the likelihoods.*'product'"),
        ({"likelihoods": Gaussian()}, "by name"),
        ({"likelihoods": {"y": "gaussian"}}, "Unknown modality in likelihoods"),
        ({"likelihoods": "gaussian", "priors": Priors(beta=1)}, "priors.beta"),
    ],
)
def test_what_it_cannot_obey_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        GibbsMMLDA(2, **options).fit(NARROW)


def test_a_fractional_weight_is_refused_where_unknown_values_must_be_drawn():
    with pytest.raises(ValueError, match="whole number as its weight"):
        visit_shares(*small_problem(NARROW_WITH_HOLE, 0.5), 1)
