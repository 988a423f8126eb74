"""Single missing cells: integrated out of real modalities, and refused everywhere else."""

import functools
import itertools

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import sparse, stats
from scipy.special import logsumexp

from pyro_mmlda import (
    DGCCA,
    GCCA,
    RSBMMLDA,
    Concept,
    Covariates,
    DeepMMLDA,
    DeepModel,
    GibbsMMLDA,
    Likelihood,
    MultimodalData,
    Sampling,
    Training,
    as_batch,
    fit_svi,
    ground_words,
    load,
    matched_accuracy,
    open_mapped,
    save_mapped,
    topic_coherence,
    write_report,
)
from pyro_mmlda.cli.main import main
from pyro_mmlda.kernels.normals import STRAY_SCALE, STRAY_SHARE
from pyro_mmlda.models.calls import calling

BRIEF = Training(max_epochs=3, batch_size=64, early_stopping=False, pretraining_steps=2)
GRID = np.array(list(itertools.product(range(3), repeat=2)))


def punched(x):
    return np.where(np.random.default_rng(1).random(x.shape) < 0.2, np.nan, x)


def draw(means, n_rows):
    rng = np.random.default_rng(0)
    classes = rng.integers(len(means), size=n_rows)
    return punched(rng.normal(means[classes])), classes


def means_of(width):
    return np.random.default_rng(2).normal(50, 3 if width < 10 else 1.2, (4, width))


def brief(likelihood="gaussian", **options):
    return DeepMMLDA(4, likelihoods=likelihood, training=BRIEF, random_state=0, **options)


@functools.cache
def fit_of(likelihood, width):
    x, _ = draw(means_of(width), 200)
    x[3], x[4] = np.nan, means_of(width)[0]
    return brief(likelihood).fit(x), x


each_form = pytest.mark.parametrize(
    ("likelihood", "width"), [("gaussian", 5), ("gaussian", 30), ("blend", 30)]
)


def nearest(means, found):
    """The number of the true mean that each found one lies at."""
    return np.linalg.norm(found[:, None] - means, axis=2).argmin(1)


@pytest.mark.parametrize("spacing", [12, 6])
def test_a_grid_is_found_and_a_row_with_one_value_lies_on_its_line(spacing):
    x, classes = draw(grid := 100.0 + spacing * GRID, 900)
    fit = DeepMMLDA(9, likelihoods="gaussian", random_state=0).fit(x)
    cells = nearest(grid, fit.components_["x"])
    assert sorted(cells) == list(range(9))
    np.testing.assert_allclose(fit.components_["x"], grid[cells], atol=0.5)
    is_right = grid[cells[fit.predict(x)]] == grid[classes]
    assert is_right[~np.isnan(x)].mean() > 0.98


@pytest.mark.parametrize(("likelihood", "error"), [("gaussian", 0.2), ("blend", 0.4)])
def test_a_wide_view_is_found_though_no_row_is_whole(likelihood, error):
    x, classes = draw(means := means_of(30), 600)
    x[np.arange(600), np.arange(600) % 30] = np.nan
    fit = DeepMMLDA(4, likelihoods=likelihood, random_state=0).fit(x)
    assert matched_accuracy(classes, fit.predict(x)) > 0.99
    found = fit.components_["x"]
    assert np.abs(found - means[nearest(means, found)]).mean() < error


def test_the_number_of_categories_is_found():
    x, _ = draw(means_of(30), 400)
    fit = RSBMMLDA("auto", likelihoods="gaussian", training=BRIEF, random_state=0).fit(x)
    assert fit.n_topics_ == 4


@each_form
@torch.no_grad()
def test_a_rows_density_is_the_marginal_of_its_known_values(likelihood, width):
    fit, x = fit_of(likelihood, width)
    _, _, batch = fit.build(rows := x[4:24])
    shares = torch.tensor([0.1, 0.2, 0.3, 0.4])
    with calling(batch):
        found = fit.model_.likelihoods["x"](shares.expand(20, 4), batch.totals["x"])

    def marginal(row, mean, factor):
        known, factor = ~np.isnan(row), factor.double().numpy()
        covariance = factor @ factor.T if factor.ndim == 2 else np.diag(factor**2)
        return stats.multivariate_normal(mean[known], covariance[known][:, known]).logpdf(
            row[known]
        )

    def density(row):
        if likelihood == "blend":
            return marginal(row, found.mean[0], found.scale)
        unit = found.unit[:, None] if found.normals.is_full else found.unit
        parts = [
            marginal(row, found.centre + mean * found.unit, unit * factor)
            for mean, factor in zip(*found.normals, strict=True)
        ]
        stray = marginal(row, found.centre, STRAY_SCALE * found.unit)
        return logsumexp([*parts, stray], b=[*shares.numpy() * (1 - STRAY_SHARE), STRAY_SHARE])

    np.testing.assert_allclose(found.log_prob(batch.dense("x")), list(map(density, rows)), 1e-4)


@each_form
def test_a_rows_result_does_not_depend_on_the_holes_of_others(likelihood, width):
    fit, x = fit_of(likelihood, width)
    # A score is a Monte Carlo estimate.
    for method, tolerance in (fit.transform, 1e-4), (fit.score_samples, 0.4):
        alone = np.concatenate([method(x[[row]]) for row in range(6)])
        np.testing.assert_allclose(alone, method(x[:6]), atol=tolerance)
    assert fit.score_samples(x[:6])[3] == 0


@each_form
def test_no_result_holds_nan(likelihood, width, tmp_path):
    fit, x = fit_of(likelihood, width)
    few = x[:5]
    results = [fit.predict_modality(few, "x"), fit.sample(3)["x"], fit.pareto_k(few[:2])]
    results += [fit.row_lengths_["x"], pyro.infer.Trace_ELBO().loss(*fit.build(few))]
    for tree in fit.to_arviz(few, n_draws=3), fit.nuts(few, Sampling(1, 2, 2)):
        results += [*tree.posterior.values(), tree.posterior_predictive["x_x"][:, :, :3]]
        np.testing.assert_array_equal(np.isnan(tree.observed_data["x_x"]), np.isnan(few))
    assert all(np.isfinite(result).all() for result in results)
    assert "nan" not in fit.summary().to_string().lower()
    fit.save(tmp_path / "fit")
    loaded = load(tmp_path / "fit")
    np.testing.assert_array_equal(loaded.transform(x), fit.transform(x))
    without_a_column = np.where(np.arange(width) == 0, np.nan, x[:30])
    assert np.isfinite(loaded.partial_fit(without_a_column).components_["x"]).all()


def test_holes_beside_other_concepts_in_validation_rows_and_in_the_report(tmp_path):
    x, classes = draw(means_of(6), 200)
    data = MultimodalData({"x": x.reshape(200, 2, 3), "word": 5 * np.eye(4)[classes]})
    concepts = {"seen": Concept(4, ["x"]), "said": Concept(4, ["word"])}
    fit = DeepMMLDA(concepts, likelihoods={"x": "gaussian"}, training=BRIEF, random_state=0)
    fit.fit(data[:150], validation=data[150:])
    assert (fit.predict_modality(data, "word").argmax(1) == classes).mean() > 0.9
    assert np.isfinite(fit.perplexity(data[:9]))
    assert ground_words(fit, data, "word").notna().all(axis=None)
    write_report(fit, data[:9], tmp_path / "report.html")
    with pytest.raises(ValueError, match="'x' has nan at row"):
        ground_words(fit, data, "x")


def test_every_form_of_input_gives_one_fit(tmp_path):
    fit, x = fit_of("gaussian", 5)
    save_mapped(tmp_path / "x", x)
    masked = np.ma.array(np.nan_to_num(x), mask=np.isnan(x))
    for form in open_mapped(tmp_path / "x"), pd.DataFrame(x).astype("Float64"), masked:
        np.testing.assert_allclose(brief().fit_transform(form), fit.transform(x), atol=1e-4)
    other_nan = sparse.csr_array(np.where(np.isnan(x), -np.nan, x))
    assert MultimodalData(other_nan).digest() == MultimodalData(x).digest()
    assert MultimodalData(np.nan_to_num(x)).digest() != MultimodalData(x).digest()


@each_form
def test_covariates_of_content_are_found(likelihood, width):
    x, classes = draw(means_of(width), 400)
    site, shift = np.arange(400) % 2, np.linspace(-8, 8, width)
    X = {"x": x + site[:, None] * shift, "site": site}
    fit = brief(likelihood, covariates=Covariates(content={"x": ["site"]})).fit(X)
    assert matched_accuracy(classes, fit.predict(X)) > 0.9
    np.testing.assert_allclose(fit.effects_["site", "x"][0], shift, atol=1)


def test_a_users_encoder_and_an_added_latent_get_no_nan():
    class Spread(DeepModel):
        def topic_prior(self):
            scale = pyro.sample("scale", dist.LogNormal(self.origin, 0.3))
            return dist.Normal(self.origin.expand(4), scale[..., None]).to_event(1)

    class SpreadMMLDA(DeepMMLDA):
        model_class = Spread

    x, classes = draw(means_of(5) - 50, 200)
    for encoders in None, {"x": torch.nn.Linear(5, 8)}:
        options = {"encoders": encoders, "training": BRIEF, "random_state": 0}
        fit = SpreadMMLDA(4, likelihoods="gaussian", **options).fit(x)
        assert matched_accuracy(classes, fit.predict(x)) > 0.8
        assert np.isfinite(fit.score(x[:5]))


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("n_known", [200, 16])
def test_a_wild_value_among_holes_is_tamed(form, n_known):
    x, _ = draw(means_of(5), 200)
    x[7, 2], x[n_known:, 2] = 1e6, np.nan
    with pytest.warns(UserWarning, match=r"1e\+06 at row 7, column 2 is far from the rest"):
        assert brief().fit(form(x)).components_["x"].max() < 70


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize(
    ("place", "value", "message"),
    [
        ((7, 2), np.inf, "'x' has inf at row 7, column 2"),
        ((slice(7, 17), 2), 1e13, "at row 7, column 2. Values beyond"),
        ((slice(1, None), 2), np.nan, "Column 2 of modality 'x' is NaN in every row"),
        ((slice(9, None), 2), 1e9 + np.arange(191), "too little for single precision"),
    ],
)
def test_holes_hide_no_other_fault(form, place, value, message):
    x, _ = draw(means_of(5), 200)
    x[0], x[:9, 2] = np.nan, np.nan
    x[place] = value
    with pytest.raises(ValueError, match=message):
        brief().fit(form(x))


class Laplace(Likelihood):
    kind = "real"


@pytest.mark.parametrize(
    "use",
    [
        lambda x: DeepMMLDA(2).fit(x),
        lambda x: GibbsMMLDA(2).fit(x),
        lambda x: DeepMMLDA(2, likelihoods=Laplace()).fit(x),
        lambda x: GCCA(1).fit({"x": x, "y": np.nan_to_num(x)}),
        lambda x: GCCA(1).fit(dict.fromkeys("xy", np.nan_to_num(x))).transform({"x": x}),
        lambda x: DGCCA(1).fit({"x": x, "y": np.nan_to_num(x)}),
        lambda x: fit_svi(print, print, x),
        lambda x: fit_svi(print, print, np.nan_to_num(x), validation=x),
        lambda x: topic_coherence(np.eye(3), x),
        as_batch,
    ],
)
def test_a_hole_is_refused_where_it_cannot_be_used(use):
    x = np.random.default_rng(0).random((40, 3))
    x[7, 2] = np.nan
    with pytest.raises(ValueError, match=r"'x' has nan at row 7, column 2\. Replace it, or mark"):
        use(x)


def test_rows_without_holes_may_be_taken_from_data_that_has_some():
    data = MultimodalData([[1, 2], [3, np.nan]])
    assert as_batch(data[:1]).dense("x").tolist() == [[1, 2]]


def test_the_command_line_reads_empty_cells_for_a_gaussian_modality(tmp_path, capsys):
    x, classes = draw(means_of(5), 200)
    names = pd.Index([f"s{n}" for n in range(200)])
    pd.DataFrame(x, names, list("abcde")).to_csv(path := tmp_path / "size.csv")
    command = ["fit", "--concept", "kind", "4", str(path), "--out", str(tmp_path / "out")]
    assert main(command)
    assert "'size' has nan at row" in capsys.readouterr().err
    assert not main([*command, "--gaussian", "size"])
    found = pd.read_csv(tmp_path / "out" / "assignments.csv")["kind"]
    assert matched_accuracy(classes, found) > 0.9
    assert not main(["predict", str(tmp_path / "out"), str(path)])
