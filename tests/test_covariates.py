import functools

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import sparse, stats
from scipy.special import softmax
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import cross_val_score, train_test_split

from pyro_mmlda import (
    DGCCA,
    GCCA,
    RSBMMLDA,
    Covariates,
    DeepMMLDA,
    DeepModel,
    GibbsMMLDA,
    MultimodalData,
    Training,
    as_batch,
    compare,
    load,
    matched_accuracy,
    open_mapped,
    save_mapped,
    write_report,
)
from pyro_mmlda.data import epochs
from pyro_mmlda.data.sample import SampleSize
from pyro_mmlda.data.sparse_rows import SparseRows
from pyro_mmlda.distributions.multinomial import ShiftedMixture, ShiftedProduct
from pyro_mmlda.start import memberships

BRIEF = Training(max_epochs=2, batch_size=40, early_stopping=False)
EFFECT = np.array([1.0, -1.0, 0.0, 0.0])
BY_SITE = Covariates(content={"x": ["site"]})
DATES = pd.date_range("2020", periods=450)


@functools.cache
def prevalence():
    """Rows of 60 tokens, a fit to them, and the fit's number of each true topic."""
    rng = np.random.default_rng(0)
    topics, dose = rng.dirichlet(np.full(100, 0.1), 4), rng.normal(5, 2, 1000)
    theta = softmax(rng.normal((dose[:, None] - 5) / 2 * EFFECT), 1)
    X = MultimodalData({"x": rng.multinomial(60, theta @ topics), "dose": dose})
    fit = DeepMMLDA(4, covariates=Covariates(prevalence=["dose"]), random_state=0).fit(X[:900])
    return X, fit, (topics @ fit.components_["x"].T).argmax(1)


@functools.cache
def sites(kind="counts"):
    """Four classes, under an effect of three sites that is twice as large as their own."""
    rng = np.random.default_rng(0)
    classes, site = rng.integers(4, size=450), rng.integers(3, size=450)
    shifts = rng.normal(0, 1.4, (3, 120))
    logits = rng.normal(0, 0.7, (4, 120))[classes] + shifts[site]
    x = rng.multinomial(150, softmax(logits, 1)) if kind == "counts" else rng.normal(logits)
    return {"x": x, "site": pd.Series(np.array(list("abc"))[site])}, classes, shifts


def test_an_effect_on_prevalence_is_recovered_in_the_covariates_own_units():
    _, fit, order = prevalence()
    np.testing.assert_allclose(2 * fit.effects_["dose"][:, order], [EFFECT], atol=0.25)


def test_prevalence_informs_rows_with_nothing_observed_samples_and_scores():
    X, fit, order = prevalence()
    blank = fit.transform({"x": np.zeros((2, 100)), "dose": [3, 7]})[:, order]
    np.testing.assert_allclose(blank, softmax([-EFFECT, EFFECT], 1), atol=0.1)
    drawn = fit.sample(300, covariates={"dose": np.full(300, 9)})
    assert fit.transform(drawn | {"dose": np.full(300, 5)})[:, order[0]].mean() > 0.5
    without = DeepMMLDA(4, random_state=0).fit(X[:900].matrices)
    assert compare({"without": without, "with": fit}, X[900:]).index[0] == "with"


@pytest.mark.parametrize("estimator", [DeepMMLDA, RSBMMLDA])
def test_levels_shift_the_topics_above_concepts(estimator, planted):
    group = pd.DataFrame({"group": np.where(planted.labels["topic"] == 0, "in", "out")})
    covariates = Covariates(prevalence=["who"])
    fit = estimator(planted.concepts, covariates=covariates, random_state=0)
    fit.fit(X := planted.X | {"who": group})
    assert fit.covariate_columns_ == {"who": ["group=in", "group=out"]}
    assert fit.effects_["who"].shape == (2, 3)
    favoured = np.bincount(fit.predict(X)[planted.labels["topic"] == 0]).argmax()
    blank = fit.transform({"m0": np.zeros((2, 12)), "who": ["in", "out"]})
    assert blank[0, favoured] > blank[1, favoured] + 0.3


@pytest.mark.parametrize("likelihood", ["mixture", "product", "gaussian"])
def test_a_batch_effect_larger_than_the_classes_is_taken_out(likelihood):
    X, classes, shifts = sites("real" if likelihood == "gaussian" else "counts")
    options = {"likelihoods": likelihood, "random_state": 0}
    assert matched_accuracy(classes, DeepMMLDA(4, **options).fit_predict(X["x"])) < 0.5
    fit = DeepMMLDA(4, covariates=BY_SITE, **options).fit(X)
    assert matched_accuracy(classes, fit.predict(X)) > 0.97
    found = fit.effects_["site", "x"]
    assert np.corrcoef(found[0] - found[1], shifts[0] - shifts[1])[0, 1] > 0.9


@pytest.mark.parametrize(("likelihood", "kind"), [("mixture", "counts"), ("gaussian", "real")])
def test_the_number_of_categories_does_not_count_batches(likelihood, kind):
    fit = RSBMMLDA("auto", covariates=BY_SITE, likelihoods=likelihood, random_state=0)
    assert fit.fit(sites(kind)[0]).n_topics_ == 4


@pytest.mark.parametrize("likelihood", ["mixture", "gaussian"])
def test_a_covariate_that_only_follows_the_classes_does_not_erase_them(likelihood):
    rng, classes = np.random.default_rng(0), np.arange(400) % 4
    site = np.where(rng.random(400) < 0.9, classes, rng.integers(4, size=400))
    logits = rng.normal(0, 0.7, (4, 120))[classes]
    x = rng.multinomial(100, softmax(logits, 1)) if likelihood == "mixture" else rng.normal(logits)
    fit = DeepMMLDA(4, covariates=BY_SITE, likelihoods=likelihood, random_state=0)
    assert matched_accuracy(classes, fit.fit_predict({"x": x, "site": pd.Categorical(site)})) > 0.98


def test_a_prediction_of_a_modality_has_its_rows_batch_effect():
    X, classes, _ = sites()
    X = X | {"label": 5 * np.eye(4)[classes]}
    fit = DeepMMLDA(4, covariates=BY_SITE, random_state=0).fit(X)
    assert matched_accuracy(classes, fit.predict({"label": X["label"]})) == 1
    with pytest.raises(ValueError, match="lacks the covariate 'site'"):
        fit.predict_modality({"label": X["label"]}, "x")
    cells = pd.DataFrame(X["x"] / 150).groupby([classes, X["site"]]).transform("mean").to_numpy()
    assert np.corrcoef(fit.predict_modality(X, "x").ravel(), cells.ravel())[0, 1] > 0.98


@pytest.mark.parametrize("form", [torch.tensor, lambda x: SparseRows.of(x, torch.float64)])
@pytest.mark.parametrize("kind", [ShiftedMixture, ShiftedProduct])
def test_shifted_multinomials_follow_their_definitions(kind, form):
    rng = np.random.default_rng(0)
    theta, phi = rng.dirichlet(np.ones(3), 5), rng.dirichlet(np.ones(130), 3)
    shift, counts = rng.normal(size=(5, 130)), rng.poisson(0.3, (5, 130)).astype(float)
    probs = np.einsum("rl,rlv->rv", theta, softmax(np.log(phi) + shift[:, None], -1))
    probs = probs if kind is ShiftedMixture else softmax(theta @ phi + shift, 1)
    found = kind(torch.tensor(theta), torch.tensor(phi), 1, torch.tensor(shift))
    np.testing.assert_allclose(found.mean, probs)
    expected = stats.multinomial.logpmf(counts, counts.sum(1), probs)
    np.testing.assert_allclose(found.log_prob(form(counts)), expected)


class Checking(DeepMMLDA):
    class model_class(DeepModel):
        def topic_prior(self):
            batch = self.batch
            if "x" in batch.values and (seen := batch.observed["x"]).any():
                assert (batch.covariates["total"][seen, 0] == batch.totals["x"][seen]).all()
                Checking.n_checked += 1
            return super().topic_prior()

    n_checked = 0


def test_covariates_travel_with_their_rows(tmp_path, monkeypatch):
    counts = np.random.default_rng(0).multinomial(np.arange(1, 121), np.full(100, 0.01))
    save_mapped(tmp_path / "x", sparse.csr_array(counts))
    X = MultimodalData({"x": open_mapped(tmp_path / "x"), "total": counts.sum(1)})
    monkeypatch.setitem(epochs._MAX_KEPT_ENTRIES, "cpu", 0)
    monkeypatch.setattr(memberships, "SAMPLE_SIZE", SampleSize(50, 50, 0))
    fit = Checking(2, covariates=Covariates(extra=["total"]), training=BRIEF, random_state=0)
    train, test = train_test_split(X, random_state=0)
    for call in (
        lambda: fit.fit(X),
        lambda: fit.fit(train, validation=test).partial_fit(test),
        lambda: fit.transform(test.select(["x"])),
        lambda: fit.to_arviz(X, rows=slice(70, 75), n_draws=2),
        lambda: cross_val_score(fit, X[:12], cv=2, error_score="raise"),
    ):
        before = Checking.n_checked
        call()
        assert Checking.n_checked > before


def test_a_saved_model_keeps_its_levels_and_effects(tmp_path):
    X = sites()[0] | {"about": pd.DataFrame({"age": np.arange(450.0), "sex": ["f", "m"] * 225})}
    covariates = Covariates(["about"], {"x": ["site", "about"]})
    fit = DeepMMLDA(4, covariates=covariates, training=BRIEF, random_state=0).fit(X)
    fit.save(tmp_path / "model")
    loaded, turned = load(tmp_path / "model"), X | {"about": X["about"][["sex", "age"]]}
    np.testing.assert_array_equal(loaded.transform(turned), fit.transform(X))
    np.testing.assert_equal(loaded.effects_, fit.effects_)
    assert loaded.covariate_columns_["about"] == ["age", "sex=f", "sex=m"]
    only_men = MultimodalData(X)[1::2]
    np.testing.assert_allclose(loaded.transform(only_men), fit.transform(X)[1::2], atol=1e-5)
    write_report(loaded, MultimodalData(X)[:9], tmp_path / "report.html")
    assert "sex=m" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("site", "message"),
    [
        (["a", "b", "z"], r"'site' has 'z' at row 2.*not seen that level, only \['a', 'b', 'c'\]"),
        (["a", None, "b"], "at row 1.*cannot be missing"),
        (np.full((3, 1), np.nan), "at row 0.*cannot be missing"),
        (["a", "b"], r"shape \(2,\), but the modalities have 3 rows"),
        (np.ones((3, 2)), "has 2 columns, but had 1"),
        (None, "lacks the covariate 'site'"),
    ],
)
def test_a_covariate_that_does_not_suit_the_fit_is_refused(site, message):
    X = sites()[0]
    fit = DeepMMLDA(4, covariates=BY_SITE, training=BRIEF).fit(X)
    with pytest.raises(ValueError, match=message):
        fit.transform({"x": X["x"][:3]} | ({} if site is None else {"site": site}))


@pytest.mark.parametrize(
    ("covariates", "site", "message"),
    [
        (Covariates(["sight"]), None, "Unknown covariate.*'sight'"),
        (Covariates("site"), None, "lists of distinct names"),
        (Covariates(None, {"x": ["site"]}), None, "lists of distinct names, not None"),
        (Covariates(content={"y": ["site"]}), None, "modality in covariates.content: 'y'"),
        (Covariates(["site", "x"]), None, "only covariates"),
        (None, None, "If it is a covariate, name it"),
        (BY_SITE, pd.Series(pd.date_range("2020", periods=450)), "must be a real number"),
        (BY_SITE, DATES.date, "Covariate 'site' .*must be a real number"),
        (BY_SITE, pd.DataFrame({"day": DATES}), "Covariate 'site' .*must be a real number"),
        (BY_SITE, pd.DataFrame({"a": [np.nan, *range(449)], "b": 1}), "cannot be missing"),
        (BY_SITE, 1.7e9 + np.arange(450), "Subtract its mean"),
        (BY_SITE, pd.Series(range(450), range(450, 0, -1)), "Row 0 is labelled 450"),
    ],
)
def test_impossible_covariates_are_refused(covariates, site, message):
    X = {"x": pd.DataFrame(sites()[0]["x"]), "site": sites()[0]["site"] if site is None else site}
    with pytest.raises(ValueError, match=message):
        DeepMMLDA(4, covariates=covariates).fit(X)


@pytest.mark.parametrize("estimator", [GibbsMMLDA, GCCA, DGCCA])
def test_estimators_that_cannot_use_covariates_refuse_them(estimator):
    with pytest.raises(TypeError, match="covariates"):
        estimator(2, covariates=BY_SITE)
    with pytest.raises(ValueError, match=r"'site'.*If it is a covariate"):
        estimator(2).fit(sites()[0] | {"y": sites()[0]["x"]})


def test_any_model_finds_single_columns_among_the_batchs_covariates():
    batch = as_batch({"x": np.eye(3), "day": [4, 5, 6], "site": ["b", "a", "b"]})
    assert batch.covariates["day"].tolist() == [[4], [5], [6]]
    assert batch.covariates["site"].tolist() == [[0, 1], [1, 0], [0, 1]]


@pytest.mark.parametrize("wild", [999, -9999])
def test_one_wild_value_does_not_hide_an_effect(wild, tmp_path):
    X = prevalence()[0][:400]
    about = pd.DataFrame({"site": ["a", "b"] * 200, "age": 25 + 5 * X.tables["dose"]})
    X = {"x": X.matrices["x"], "about": about}
    fit = DeepMMLDA(4, covariates=Covariates(["about"]), random_state=0)
    expected = np.ptp(fit.fit(X).effects_["about"][-1])
    about.loc[7, "age"] = wild
    finding = f"In covariate 'about', {wild} at row 7, column 1 is far from the rest"
    with pytest.warns(UserWarning, match=finding):
        assert np.ptp(fit.fit(X).effects_["about"][-1]) == pytest.approx(expected, rel=0.15)
    assert about.loc[7, "age"] == wild
    fit.save(tmp_path / "fit")
    with pytest.warns(UserWarning, match=finding):
        load(tmp_path / "fit").partial_fit(MultimodalData(X)[:20])


@pytest.mark.filterwarnings("error")
def test_long_tails_and_rare_flags_are_not_wild():
    income = np.random.default_rng(0).lognormal(size=450)
    about = np.column_stack([income, np.arange(450) < 2])
    DeepMMLDA(4, covariates=Covariates(["about"]), training=BRIEF).fit(
        {"x": sites()[0]["x"], "about": about}
    )


def test_a_single_column_must_keep_its_label():
    x, age = sites()[0]["x"], pd.DataFrame({"age": np.arange(450.0)})
    fit = DeepMMLDA(4, covariates=Covariates(["m"]), training=BRIEF).fit({"x": x, "m": age})
    expected = fit.transform({"x": x, "m": age})
    for bare in age.to_numpy(), age["age"]:
        np.testing.assert_array_equal(fit.transform({"x": x, "m": bare}), expected)
    with pytest.raises(ValueError, match="labelled 'income', but was 'age'"):
        fit.transform({"x": x, "m": age.rename(columns={"age": "income"})})


def test_sample_takes_a_frame_or_scalars():
    fit = prevalence()[1]
    expected = fit.sample(3, covariates={"dose": [9, 9, 9]})["x"]
    for given in {"dose": 9}, pd.DataFrame({"dose": [9, 9, 9]}):
        np.testing.assert_array_equal(fit.sample(3, covariates=given)["x"], expected)
    with pytest.raises(ValueError, match=r"Covariate 'dose' has shape \(2,\), but n_rows is 1"):
        fit.sample(covariates={"dose": [1, 2]})


def test_covariates_alone_are_refused_with_a_cure_that_works():
    fit = prevalence()[1]
    with pytest.raises(ValueError, match=r"only covariates, \['dose'\].*all NaN"):
        fit.transform({"dose": [3.0]})
    assert fit.transform({"dose": [3.0], "x": np.full((1, 100), np.nan)}).shape == (1, 4)


@pytest.mark.parametrize("dtype", [str, object])
def test_a_matrix_of_text_is_a_covariate(dtype):
    batch = as_batch({"x": np.eye(3), "site": np.array([["b"], ["a"], ["b"]], dtype)})
    assert batch.covariates["site"].tolist() == [[0, 1], [1, 0], [0, 1]]


def test_a_declared_level_may_first_come_in_partial_fit():
    X = sites()[0]
    site = pd.Categorical(X["site"])
    data = MultimodalData({"x": X["x"], "site": site})
    covariates = Covariates(["site"], {"x": ["site"]})
    fit = DeepMMLDA(4, covariates=covariates, training=BRIEF).fit(data[site != "c"])
    assert fit.covariate_columns_["site"] == ["site=a", "site=b", "site=c"]
    np.testing.assert_allclose(fit.effects_["site", "x"][2], 0, atol=1e-3)
    assert fit.partial_fit(data[site == "c"]).effects_["site", "x"][2].std() > 0.05


def test_an_undeclared_covariate_is_named_with_the_cure():
    class Seasonal(DeepModel):
        def topic_prior(self):
            return self.batch.covariates["day"]

    class SeasonalMMLDA(DeepMMLDA):
        model_class = Seasonal

    with pytest.raises(ValueError, match=r"no covariate 'day'.*extra=\['day'\]"):
        SeasonalMMLDA(4).fit(sites()[0]["x"])


def test_the_columns_need_a_fit():
    with pytest.raises(NotFittedError):
        _ = DeepMMLDA(4).covariate_columns_
