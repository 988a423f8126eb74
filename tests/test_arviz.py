"""These run under ArviZ 0.23 and 1.x alike."""

from importlib.metadata import version
from types import SimpleNamespace

import arviz as az
import matplotlib
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
import xarray
from packaging.version import Version

from pyro_mmlda import (
    Concept,
    DeepMMLDA,
    GibbsMMLDA,
    MultimodalData,
    Priors,
    Sampling,
    as_batch,
    compare,
    ground_words,
    to_arviz,
)
from pyro_mmlda.datasets import make_planted
from pyro_mmlda.mcmc.sampling import Draws

matplotlib.use("Agg")
IS_ARVIZ_1 = not az.__version__.startswith("0.")


def groups_of(data):
    return set(data.children if hasattr(data, "children") else data.groups())


def elpd_loo(data):
    result = az.loo(data)
    return result.elpd if hasattr(result, "elpd") else result.elpd_loo


@pytest.fixture(scope="module")
def labelled(planted):
    names = pd.Index([f"scene {n}" for n in range(90)])
    return {name: x.set_axis(names).add_prefix("語") for name, x in planted.X.items()}


@pytest.fixture(scope="module")
def gibbs(planted, labelled):
    sampling = Sampling(warmup=30, draws=30, thinning=3)
    return GibbsMMLDA(planted.concepts, 3, sampling=sampling, random_state=0).fit(labelled)


@pytest.fixture(scope="module")
def chains(gibbs, labelled):
    return gibbs.to_arviz(labelled)


def test_gibbs_exports_every_group_with_the_users_labels(chains, labelled):
    assert groups_of(chains) == {
        "posterior",
        "prior",
        "posterior_predictive",
        "log_likelihood",
        "observed_data",
        "sample_stats",
    }
    assert chains.posterior["psi_c0"].dims == ("chain", "draw", "topic", "category_c0")
    observed = chains.observed_data["x_m1"].sel(row="scene 7", feature_m1="語3")
    assert observed == labelled["m1"].loc["scene 7", "語3"]
    assert (chains.posterior_predictive["x_m1"].sum("feature_m1") == 30).all()
    spread = [group["phi_m0"].std("draw").mean() for group in (chains.prior, chains.posterior)]
    assert spread[0] > 5 * spread[1]


def test_diagnostics_show_matched_chains(chains):
    assert az.rhat(chains, var_names=["psiphi_m0"])["psiphi_m0"].median() < 1.1
    assert az.ess(chains, var_names=["phi_m0"])["phi_m0"].median() > 15
    assert len(az.summary(chains, var_names=["psi_c0"])) == 9


def test_plots_and_a_netcdf_round_trip_work(chains, tmp_path):
    plt.close("all")
    az.plot_trace(chains, var_names=["psi_c0"])
    (getattr(az, "plot_ppc_dist", None) or az.plot_ppc)(chains, var_names=["x_m0"])
    assert all(any(ax.has_data() for ax in plt.figure(n).axes) for n in plt.get_fignums())
    assert len(plt.get_fignums()) == 2
    plt.close("all")
    chains.to_netcdf(tmp_path / "chains.nc")
    assert (
        az.from_netcdf(tmp_path / "chains.nc").posterior["theta"].equals(chains.posterior["theta"])
    )


def test_guide_draws_are_labelled_and_have_no_log_likelihood(deep, fit_of, planted):
    fit = fit_of(deep)
    data = fit.to_arviz(planted.X, rows=[4, 9], n_draws=300)
    assert "not a Markov chain" in data.posterior.attrs["inference_method"]
    assert "log_likelihood" not in groups_of(data)
    assert data.sample_stats["conditional_log_likelihood"].shape == (1, 300, 2)
    # As in transform, the proportions at the mean of the logits.
    centre = np.exp(np.log(data.posterior["theta_c0"].sel(row=9)).mean(["chain", "draw"]))
    np.testing.assert_allclose(centre / centre.sum(), fit.transform(planted.X, "c0")[9], atol=0.1)
    with pytest.raises(ValueError, match="point estimates"):
        fit.to_arviz(planted.X, groups=["log_likelihood"])


def test_groups_can_be_chosen_and_a_large_request_is_refused_with_its_size(fitted, X):
    assert groups_of(fitted.to_arviz(X, groups=["posterior"], n_draws=2)) == {"posterior"}
    many = {name: np.tile(x, (300, 1)) for name, x in X.items()}
    with pytest.raises(MemoryError, match=r"takes [\d,]+ MB .*posterior_predictive"):
        fitted.to_arviz(many, max_bytes=10**7)


def n_bytes(data):
    large = groups_of(data) - {"sample_stats", "log_likelihood"}
    return sum(x.nbytes for group in large for x in data[group].data_vars.values())


def test_a_default_export_leaves_out_what_has_no_room_and_says_so(deep, tmp_path):
    counts = np.random.default_rng(0).poisson(0.2, (300, 400))
    fit, limit = deep(2).fit(counts), 4 * 10**6
    data = fit.to_arviz(counts, n_draws=20, max_bytes=limit)
    assert groups_of(data) == {"posterior", "prior", "observed_data", "sample_stats"}
    assert data.posterior.sizes["draw"] == 20
    assert n_bytes(data) <= limit
    data.to_netcdf(tmp_path / "cut.nc")
    loaded = az.from_netcdf(tmp_path / "cut.nc")
    for attributes in loaded.attrs, loaded.posterior.attrs:
        assert "10 MB" in attributes["left_out_posterior_predictive"]  # 300 x 400 x 20 x 4 bytes
        assert "mislead az.loo" in attributes["left_out_log_likelihood"]
        assert "fewer_draws" not in attributes
    with pytest.raises(MemoryError, match="posterior_predictive 10 MB"):
        fit.to_arviz(counts, groups="posterior_predictive", n_draws=20, max_bytes=limit)


def test_only_draws_that_were_left_open_become_fewer(gibbs, labelled, chains):
    assert not [name for name in chains.attrs if not name.startswith("inference")]
    limit = sum(x.nbytes for x in chains.posterior.data_vars.values()) - 1
    data = gibbs.to_arviz(labelled, groups="posterior", max_bytes=limit)
    n_draws = data.posterior.sizes["chain"] * data.posterior.sizes["draw"]
    assert n_bytes(data) <= limit
    assert f"{n_draws} draws in place of 60" in data.attrs["fewer_draws"]
    with pytest.raises(MemoryError, match="with 60 draws"):
        gibbs.to_arviz(labelled, n_draws=30, max_bytes=limit)


def test_no_log_likelihood_is_given_where_loo_would_mislead(gibbs, labelled, X):
    brief = Sampling(warmup=2, draws=2)
    cases = {
        "not the data": (gibbs, MultimodalData(labelled)[:50]),
        "temper": (GibbsMMLDA(3, weights={"x": 0.5}, sampling=brief).fit(X["m0"]), X["m0"]),
        "fractional": (GibbsMMLDA(3, sampling=brief).fit(X["m0"] / 2), X["m0"] / 2),
    }
    for reason, (fit, data) in cases.items():
        assert "log_likelihood" not in groups_of(fit.to_arviz(data, n_draws=2))
        with pytest.raises(ValueError, match=reason):
            fit.to_arviz(data, groups=["log_likelihood"])


def test_each_option_of_an_export_is_obeyed_or_refused():
    def model(batch):
        mean = pyro.sample("mean", dist.Normal(0.0, 1))
        with pyro.plate("rows", len(batch)):
            pyro.sample("y", dist.Normal(mean, 1), obs=batch.values["x"][:, 0])

    batch, means, scores = as_batch(np.ones((3, 1))), torch.randn(2, 5), torch.randn(2, 5, 3)
    draws = Draws("made up", {"mean": means})
    exported = to_arviz(model, batch, draws, "log_likelihood", row_log_likelihood=scores)
    np.testing.assert_array_equal(exported.log_likelihood["x"], scores)
    assert groups_of(to_arviz(model, batch, draws)).isdisjoint({"log_likelihood", "sample_stats"})
    for options, complaint in [
        ({"groups": ["posterior", "log_likelihood"]}, r"nothing to export as \['log_likelihood'\]"),
        ({"groups": ["sample_stats"]}, r"nothing to export as \['sample_stats'\]"),
        ({"groups": []}, "groups is empty"),
        ({"groups": ["posterior"], "row_log_likelihood": scores}, "groups lacks"),
        ({"row_log_likelihood": scores[..., :2]}, r"\(2, 5, 3\) here"),
        ({"draws": Draws("made up", {"mu": means})}, "site in draws: 'mu'"),
    ]:
        with pytest.raises(ValueError, match=complaint):
            to_arviz(model, batch, **{"draws": draws} | options)


@pytest.fixture(scope="module")
def four_categories():
    data = MultimodalData(make_planted(160, 4, 4, 1, n_tokens=20, n_features=15).X)
    return data[:80], data[80:]


@pytest.mark.parametrize("estimator", [DeepMMLDA, GibbsMMLDA])
def test_compare_prefers_the_planted_size(estimator, four_categories):
    train, held_out = four_categories
    options = {"sampling": Sampling(draws=100)} if estimator is GibbsMMLDA else {}
    fits = {n: estimator(n, random_state=0, **options).fit(train) for n in (2, 4, 8)}
    table = compare(fits, held_out)
    best_first = sorted(fits, key=lambda n: -fits[n].score(held_out))
    assert table.loc[best_first, "rank"].tolist() == [0, 1, 2]
    assert table.loc[2, "rank"] == 2
    assert table.loc[2, "elpd_diff"] > 4 * table.loc[2, "dse"]
    assert table.loc[4, "elpd_diff"] <= table.loc[4, "dse"]
    assert table.loc[2, "weight"] < 0.1


def scoring(scores):
    """A stand-in for a fit, with these scores of the rows."""
    schema = SimpleNamespace(kinds={"x": "tokens"}, encodings={})
    return SimpleNamespace(schema_=schema, score_samples=lambda _: scores)


def arviz_table(scores):
    """`az.compare` of draws that differ too little for leave-one-out to move a row's score."""
    noise = np.random.default_rng(0).normal(0, 1e-7, (2, 200, 1))
    results = {}
    for name, rows in scores.items():
        groups = {
            "posterior": xarray.Dataset({"mean": (["chain", "draw"], noise[..., 0])}),
            "log_likelihood": xarray.Dataset({"x": (["chain", "draw", "row"], rows + noise)}),
        }
        results[name] = (
            xarray.DataTree.from_dict(groups) if IS_ARVIZ_1 else az.InferenceData(**groups)
        )
    if IS_ARVIZ_1:
        return az.compare(results, round_to="none")
    return az.compare(results).rename(columns={"elpd_loo": "elpd"})


@pytest.mark.parametrize("spread", [0.05, 1.0], ids=["close fits", "distinct fits"])
def test_compare_gives_the_table_of_arviz(spread):
    rng = np.random.default_rng(1)
    shared = rng.normal(-5, 1, 40)
    handicaps = {"middle": 0.1, "worst": 0.8, "best": 0.0}
    scores = {name: shared + spread * rng.normal(-x, 1, 40) for name, x in handicaps.items()}
    ours = compare({name: scoring(rows) for name, rows in scores.items()}, np.ones((40, 2)))
    theirs = arviz_table(scores)
    assert list(ours) == ["rank", "elpd", "elpd_diff", "weight", "se", "dse"]
    assert (ours["elpd_diff"].iloc[1:] > 0).all()
    if IS_ARVIZ_1:
        theirs["elpd_diff"] *= -1
        theirs["se"] *= np.sqrt(39 / 40)
        if Version(version("arviz-stats")) >= Version("1.4"):  # It divides by n - 1 here too.
            theirs["dse"] *= np.sqrt(39 / 40)
    pd.testing.assert_frame_equal(ours.drop(columns="weight"), theirs[ours.columns.drop("weight")])
    np.testing.assert_allclose(ours["weight"], theirs["weight"], atol=0.01)


def test_stacking_weighs_fits_by_the_rows_that_only_they_explain():
    is_first = np.arange(200) < 199
    fits = {"a": scoring(-1e4 * ~is_first), "b": scoring(-1e4 * is_first)}
    weights = compare(fits, np.ones((200, 2)))["weight"]
    np.testing.assert_allclose(weights, [0.995, 0.005], atol=1e-5)


def test_compare_aligns_the_columns_for_each_fit(deep, labelled):
    counts, turned = labelled["m0"], labelled["m0"].iloc[:, ::-1]
    fits = {"as given": deep(3).fit(counts), "turned": deep(2).fit(turned)}
    pd.testing.assert_frame_equal(compare(fits, turned), compare(fits, counts))


@pytest.mark.filterwarnings("ignore:Estimated shape parameter")
def test_loo_prefers_the_planted_size_and_agrees_with_held_out_rows(four_categories):
    train, held_out = four_categories
    fits = {
        n: GibbsMMLDA(n, sampling=Sampling(draws=30, thinning=3), random_state=0) for n in (2, 4, 8)
    }
    data = {
        str(n): fit.fit(train).to_arviz(train, groups=["posterior", "log_likelihood"])
        for n, fit in fits.items()
    }
    assert az.compare(data).index[0] == "4"
    assert elpd_loo(data["4"]) / 80 == pytest.approx(fits[4].score(held_out), abs=1.0)


def test_compare_refuses_likelihoods_that_condition_on_different_things(deep, X):
    fits = {name: deep(2, likelihoods=name).fit(X["m0"]) for name in ("mixture", "gaussian")}
    with pytest.raises(ValueError, match="treat modality 'x' differently"):
        compare(fits, X["m0"])


def test_gibbs_and_nuts_agree_on_label_free_quantities():
    X = {"a": np.array([[6, 1, 0], [1, 5, 1], [0, 2, 4]]), "b": np.array([[3, 0], [1, 2], [0, 3]])}
    concepts = {"a": Concept(2, ["a"]), "b": Concept(2, ["b"])}
    priors, sampling = Priors(1.0, 1.0, 1.0), Sampling(1, 50, 400, 3)
    fit = GibbsMMLDA(concepts, 2, priors=priors, sampling=sampling, random_state=0).fit(X)
    runs = (
        fit.to_arviz(X, groups=["posterior"]),
        fit.nuts(X, Sampling(1, 60, 260), groups=["posterior"]),
    )
    probs = [run.posterior["theta"].values[0] @ run.posterior["psiphi_a"].values[0] for run in runs]
    gap = probs[0].mean(0) - probs[1].mean(0)
    # Allowing for draws that are half as informative as independent ones.
    error = np.sqrt(sum(2 * p.var(0) / len(p) for p in probs))
    assert (np.abs(gap) < 3.5 * error).all()
    assert np.ptp(probs[1].mean(0)) > 10 * error.max()


def test_nuts_samples_a_deep_models_rows(deep, fit_of, X):
    fit, rows = fit_of(deep), MultimodalData(X)[:2]
    data = fit.nuts(rows, Sampling(1, 60, 15))
    assert data.sample_stats["diverging"].shape == (1, 15)
    # The chain starts at the guide's answer, so it must be seen to move.
    assert (np.ptp(data.posterior["theta_c0"].values, axis=1) > 0).all()
    assert (
        data.posterior["theta_c0"].values.mean((0, 1)).argmax(1) == fit.predict(rows, "c0")
    ).all()


def test_pareto_k_tells_a_poor_guide_from_a_good_one(deep):
    counts = np.random.default_rng(0).multinomial(3, [0.5, 0.5], 30)
    fit = deep(2).fit(counts)
    good = np.median(fit.pareto_k(counts))
    fit.guide_.concepts["concept"].trust.data[-1, 1] += 6
    assert good < 0.7 < np.median(fit.pareto_k(counts))


def test_words_are_grounded_in_their_own_concept(deep):
    planted = make_planted(300, 2, 2, 2, noise=1.0)
    first, second = planted.labels["c0"], planted.labels["c1"]
    words = pd.DataFrame({"cup": first == 0, "pour": second == 1, "the": True}).astype(int)
    X = planted.X | {"words": words}
    fit = deep({"c0": Concept(2, ["m0", "words"]), "c1": Concept(2, ["m1", "words"])}).fit(X)
    expected = [[np.log(2), 0], [0, np.log(2)], [0, 0]]
    np.testing.assert_allclose(ground_words(fit, X, "words").loc[list(words)], expected, atol=0.02)
    turned = X | {"words": words.iloc[:, ::-1]}
    pd.testing.assert_frame_equal(ground_words(fit, turned, "words"), ground_words(fit, X, "words"))
    with pytest.raises(ValueError, match="both 'words' and another modality"):
        ground_words(fit, {"words": words}, "words")
