"""GCCA, DCCA and DGCCA as their users meet them."""

import copy
import pickle
import subprocess
import sys
import tracemalloc
import warnings
from dataclasses import replace

import numpy as np
import pandas as pd
import pyro
import pytest
import scipy.linalg
import torch
from pyro.infer import SVI, Trace_ELBO
from scipy import sparse
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.model_selection import GridSearchCV
from torch import nn

from pyro_mmlda import DCCA, DGCCA, GCCA, MultimodalData, Training, component_correlations, load
from pyro_mmlda.cca import gcca_objective
from pyro_mmlda.cca.encoders import Standardiser

BRIEF = Training(max_epochs=6, early_stopping=False)
AMPLIFIED_ROUNDING = 0.02
"""What training may make of a last-digit change in its input, in variates of variance 1."""
every_kind = pytest.mark.parametrize("kind", [GCCA, DCCA, DGCCA])


def quick(kind, n_components=2, **options):
    defaults = {} if kind is GCCA else {"training": BRIEF, "device": "cpu"}
    return kind(n_components, **(defaults | {"random_state": 0} | options))


def linear_views(n_rows=200, widths=(5, 6), noise=0.5):
    rng = np.random.default_rng(0)
    shared = rng.normal(size=(n_rows, 2))
    return {
        name: shared @ rng.normal(size=(2, width)) + rng.normal(0, noise, (n_rows, width))
        for name, width in zip("abc", widths, strict=False)
    }


def take(X, rows):
    return {name: x[rows] for name, x in X.items()}


def assert_same(found, expected, atol=1e-4):
    assert list(found) == list(expected)
    for name in found:
        np.testing.assert_allclose(found[name], expected[name], rtol=0, atol=atol)


@pytest.fixture(scope="module", params=[GCCA, DCCA, DGCCA])
def fitted(request):
    return quick(request.param).fit(linear_views())


# What is learnt


def test_two_views_without_a_ridge_are_classical_cca():
    X = linear_views(noise=2)
    bases = [scipy.linalg.orth(x - x.mean(0)) for x in X.values()]
    left, correlations, _ = np.linalg.svd(bases[0].T @ bases[1])
    Z = GCCA(3, ridge=0).fit_transform(X)
    np.testing.assert_allclose(component_correlations(Z), correlations[:3])
    expected = bases[0] @ left[:, :3] * np.sqrt(199)
    np.testing.assert_allclose(abs(Z["a"]), abs(expected), atol=1e-7)


def test_two_views_with_a_ridge_are_regularised_cca():
    X = linear_views(noise=2)
    a, b = ((x - x.mean(0)) / x.std(0, ddof=1) for x in X.values())
    roots = [
        scipy.linalg.inv(scipy.linalg.sqrtm(np.cov(x.T) + 3 * np.eye(x.shape[1]))) for x in (a, b)
    ]
    expected = a @ roots[0] @ np.linalg.svd(roots[0] @ a.T @ b @ roots[1])[0][:, :2]
    found = GCCA(2, ridge=3).fit_transform(X)["a"]
    np.testing.assert_allclose(abs(found), abs(expected / expected.std(0, ddof=1)), atol=1e-7)


@pytest.mark.parametrize(
    "deep",
    [DCCA(1, random_state=0), DGCCA(1, random_state=0), DGCCA(2, goal="partner", random_state=0)],
)
def test_deep_models_find_what_no_linear_map_can(deep):
    rng = np.random.default_rng(0)
    radius = rng.uniform(0.2, 2, (700, 1))
    angles = {name: rng.uniform(0, 2 * np.pi, (700, 1)) for name in "ab"}
    X = {name: radius * np.hstack([np.cos(t), np.sin(t)]) for name, t in angles.items()}
    train, test = take(X, slice(400)), take(X, slice(400, None))
    assert GCCA(1).fit(train).score(test) < 0.3
    assert component_correlations(deep.fit(train).transform(test))[0] > 0.9
    assert deep.correlations_[0] > 0.9


@pytest.mark.parametrize("kind", [GCCA, DGCCA])
def test_views_are_learnt_though_no_row_is_complete(kind):
    X = linear_views(500, (5, 6, 7), noise=0.3)
    train = copy.deepcopy(take(X, slice(300)))
    for position, x in enumerate(train.values()):
        x[position::3] = np.nan
    fit = quick(kind).fit(train)
    assert fit.score(take(X, slice(300, None))) > 1.8
    assert not fit.transform(train)["a"][::3].any()


@pytest.mark.parametrize("kind", [GCCA, DGCCA])
def test_a_weight_of_zero_drops_the_view(kind):
    X = linear_views(widths=(5, 6, 7))
    without = quick(kind).fit_transform({name: X[name] for name in "ac"})
    fit = quick(kind, weights={"b": 0}).fit(X)
    assert_same(fit.transform(X), without, atol=0)
    with pytest.raises(ValueError, match="only views of weight 0"):
        fit.embed({"b": X["b"]})


def test_weights_decide_which_views_are_served():
    rng = np.random.default_rng(0)
    hub = rng.normal(size=(300, 2))
    X = {"hub": hub} | {n: hub[:, [i]] + rng.normal(0, 0.3, (300, 1)) for i, n in enumerate("ab")}
    for position, name in enumerate("ab"):
        found = GCCA(1, weights={name: 5}).fit_transform(X)["hub"]
        assert abs(np.corrcoef(found[:, 0], hub[:, position])[0, 1]) > 0.95


def test_units_do_not_matter(fitted):
    X = linear_views()
    other = {"a": X["a"] * [1e-200, 1e-8, 1, 1e8, 1e200], "b": X["b"] + 1e8}
    atol = 1e-6 if isinstance(fitted, GCCA) else AMPLIFIED_ROUNDING
    assert_same(clone(fitted).fit_transform(other), fitted.transform(X), atol)


@pytest.mark.parametrize("kind", [GCCA, DGCCA])
def test_constant_and_collinear_columns_and_a_dead_view(kind):
    X = linear_views()
    X["a"] = np.hstack([X["a"], np.full((200, 1), 0.1), 2 * X["a"]])
    Z = quick(kind, ridge=0).fit_transform(X | {"dead": np.full((200, 3), 0.7)})
    np.testing.assert_allclose(Z.pop("dead"), 0, atol=1e-6)
    assert component_correlations(Z).min() > 0.8


@every_kind
def test_chance_correlation_of_wide_views_is_not_reported(kind):
    rng = np.random.default_rng(0)
    X = {name: rng.normal(size=(400, 600)) for name in "ab"}
    with warnings.catch_warnings(record=True, action="always") as caught:
        fit = kind(2, random_state=0).fit(X)
    assert abs(fit.correlations_.mean()) < 0.3
    on_training_rows = fit.score(X) / 2
    assert on_training_rows < 0.95
    # A deep fit may instead keep an epoch from before it had overfitted.
    warned = any("most of it is chance" in str(warning.message) for warning in caught)
    assert warned or (kind is not GCCA and on_training_rows < 0.6)


def word_counts(n_rows, width):
    rng = np.random.default_rng(0)
    rows, topics = np.repeat(np.arange(n_rows), 30), rng.integers(3, size=n_rows)
    views = {}
    for name in "ab":
        topical = 20 * topics[rows] + rng.integers(20, size=len(rows))
        words = np.where(rng.random(len(rows)) < 0.6, topical, rng.integers(width, size=len(rows)))
        views[name] = sparse.csr_array(
            (np.ones(len(rows), np.uint8), (rows, words)), (n_rows, width)
        )
    return views


@pytest.mark.parametrize("kind", [GCCA, DGCCA])
def test_sparse_and_dense_wide_views_agree_in_any_units(kind):
    X = word_counts(120, 200)
    as_dense = {name: 1e3 * x.toarray() + 1e6 for name, x in X.items()}
    atol = 1e-6 if kind is GCCA else AMPLIFIED_ROUNDING
    assert_same(quick(kind).fit_transform(X), quick(kind).fit_transform(as_dense), atol)


def test_wide_sparse_views_are_never_made_dense():
    X = word_counts(1200, 50_000)
    tracemalloc.start()
    try:
        score = GCCA(2, max_width=10).fit(take(X, slice(1000))).score(take(X, slice(1000, None)))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert score > 1.8
    assert peak < 1000 * 50_000  # One byte an entry.


def test_standardiser_merges_blocks():
    x = torch.from_numpy(linear_views()["a"]).sort(0).values
    standardiser = Standardiser(5, pooled=False)
    standardiser.fit(x.split([0, 1, 120, 79]))
    torch.testing.assert_close(standardiser(x), (x - x.mean(0)) / x.std(0))


# Pyro, and the loop


@pytest.mark.parametrize("kind", [DCCA, DGCCA])
def test_two_programs_train_apart_under_stock_svi(kind):
    with pyro.get_param_store().scope(), torch.random.fork_rng():
        torch.manual_seed(0)
        for _ in range(2):
            model, guide, batch = quick(kind, noise=0).build(linear_views(noise=2))
            svi = SVI(model, guide, pyro.optim.Adam({"lr": 3e-3}), Trace_ELBO())
            losses = [svi.step(batch) / len(batch) for _ in range(15)]
            assert losses[-1] < losses[0] - 0.2


def test_the_loss_of_a_row_is_minus_s():
    model, guide, batch = quick(DGCCA).fit(linear_views()).build(linear_views())
    outputs = [model.module.encoders[name](batch.dense(name)) for name in "ab"]
    S = gcca_objective(outputs, model.module.n_components, ridge=model.module.ridge).item()
    with pyro.get_param_store().scope():
        assert Trace_ELBO().loss(model, guide, batch) / 200 == pytest.approx(-S)


@pytest.mark.filterwarnings("ignore:The mean correlation")
def test_the_best_epoch_on_validation_rows_is_kept():
    X = linear_views(200, (20, 20), noise=4)
    train, validation = take(X, slice(100)), take(X, slice(100, None))
    fit = DGCCA(2, random_state=0).fit(train, validation=validation)
    losses = fit.history_["validation_loss"]
    assert losses.argmin() < len(losses) - 1 < 400
    assert fit.score(validation) == pytest.approx(-losses.min(), abs=1e-4)
    assert fit.correlations_.sum() == pytest.approx(fit.score(validation))


def test_a_short_last_batch_is_merged():
    X = linear_views(121)
    training = Training(max_epochs=2, batch_size=40, early_stopping=False)
    fit = DGCCA(2, training=training, random_state=0).fit(X, validation=X)
    assert fit.history_["step"].tolist() == [4, 8]  # A batch of 1 row would raise.


def test_encoders_are_in_training_mode_for_every_step_and_no_other_time():
    modes = []
    encoder = nn.Linear(5, 3)
    encoder.register_forward_hook(lambda m, *_: modes.append((m.training, torch.is_grad_enabled())))
    quick(DGCCA, encoders={"a": encoder}).fit_transform(linear_views())
    assert set(modes) == {(True, True), (False, False)}


def test_stopping_early_warns_and_ctrl_c_leaves_a_usable_model():
    def interrupt(record):
        if record["epoch"] == 4:
            raise KeyboardInterrupt

    X = linear_views()
    with pytest.warns(ConvergenceWarning, match="after 2 epochs"):
        quick(DGCCA, training=Training(max_epochs=2)).fit(X)
    with pytest.warns(ConvergenceWarning, match="Interrupted"):
        assert quick(DGCCA, training=Training(callbacks=[interrupt])).fit(X).score(X) > 1.5


def test_a_fit_resumes_from_its_checkpoint(tmp_path):
    X, path, epochs = linear_views(), tmp_path / "checkpoint", []
    stopping = replace(BRIEF, callbacks=[lambda record: True])
    watching = replace(BRIEF, callbacks=[lambda record: epochs.append(record["epoch"])])
    quick(DGCCA, training=stopping).fit(X, checkpoint=path)
    resumed = quick(DGCCA, training=watching).fit(X, checkpoint=path)
    assert epochs == [2, 3, 4, 5, 6]
    assert_same(resumed.transform(X), quick(DGCCA).fit_transform(X), atol=0)


@pytest.mark.parametrize("kind", [DCCA, DGCCA])
def test_divergence_names_the_step(kind):
    with pytest.raises(FloatingPointError, match=r"step \d"):
        quick(kind, training=Training(learning_rate=1e30)).fit(linear_views())


def test_users_encoders_take_images(tmp_path):
    X = linear_views(widths=(16, 6))
    X["a"] = X["a"].reshape(200, 1, 4, 4)
    X["a"][::5] = np.nan
    with torch.random.fork_rng():
        torch.manual_seed(0)
        convolution = nn.Sequential(nn.Conv2d(1, 2, 3), nn.Flatten(), nn.BatchNorm1d(8))
    before = copy.deepcopy(convolution.state_dict())
    fit = quick(DGCCA, encoders={"a": convolution}).fit(X)
    assert fit.score(X) > 1.5
    torch.testing.assert_close(convolution.state_dict(), before)
    assert_same(fit.transform(take(X, [1])), take(fit.transform(X), [1]))
    fit.save(tmp_path / "fit")
    with pytest.raises(ValueError, match="into"):
        load(tmp_path / "fit")
    loaded = load(tmp_path / "fit", into=quick(DGCCA, encoders={"a": convolution}))
    assert_same(loaded.transform(X), fit.transform(X), atol=0)


# The shared interface


def test_one_seed_gives_one_result_and_touches_nothing(fitted):
    def state():
        generators = torch.get_rng_state().tolist(), np.random.get_state()[1].tolist()  # noqa: NPY002
        return (
            generators,
            list(pyro.get_param_store()),
            pyro.settings.get(),
            torch.get_num_threads(),
        )

    X, before = linear_views(), state()
    assert_same(clone(fitted).fit_transform(X), fitted.transform(X), atol=0)
    assert state() == before
    assert_same(X, linear_views(), atol=0)


def test_any_rows_and_any_views_transform_alike(fitted):
    X = linear_views()
    Z = fitted.transform(X)
    for rows in ([7], slice(3, 50)):
        assert_same(fitted.transform({"b": X["b"][rows]}), {"b": Z["b"][rows]})


def test_embed_averages_the_views_that_a_row_has():
    X = linear_views()
    fit = GCCA(2, weights={"a": 3}).fit(X)
    Z = fit.transform(X)
    X["a"][:2] = X["b"][0] = np.nan
    expected = [[0, 0], Z["b"][1], (3 * Z["a"][2] + Z["b"][2]) / 4]
    np.testing.assert_allclose(fit.embed(X)[:3], expected)


def test_frames_are_aligned_and_tensors_accepted():
    X = linear_views()
    frame = pd.DataFrame(X["a"], columns=list("vwxyz"))
    fit = GCCA(2).fit({"a": frame, "b": torch.from_numpy(X["b"])})
    assert_same(fit.transform({"b": X["b"], "a": frame.iloc[:, ::-1]}), GCCA(2).fit_transform(X))


def test_saved_fits_give_the_same_results_in_a_new_process(tmp_path):
    X = {name: x.toarray() for name, x in word_counts(120, 200).items()}
    fits = {kind.__name__: quick(kind).fit(X) for kind in (GCCA, DCCA, DGCCA)}
    np.savez(tmp_path / "X.npz", **X)
    for name, fit in fits.items():
        fit.save(tmp_path / name)
    script = f"""
import numpy as np, pyro_mmlda
X = dict(np.load("X.npz"))
np.savez("found.npz", **{{name: pyro_mmlda.load(name).embed(X) for name in {list(fits)}}})
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    with np.load(tmp_path / "found.npz") as found:
        assert_same(found, {name: fit.embed(X) for name, fit in fits.items()}, atol=1e-5)


def test_pickling(fitted):
    X = linear_views()
    assert_same(pickle.loads(pickle.dumps(fitted)).transform(X), fitted.transform(X), atol=0)


def test_grid_search():
    search = GridSearchCV(GCCA(1), {"n_components": [1, 2]}, cv=2, error_score="raise")
    assert search.fit(MultimodalData(linear_views())).best_params_ == {"n_components": 2}


@pytest.mark.parametrize(
    ("estimator", "X", "message"),
    [
        (GCCA(6), linear_views(), "n_components=6 exceeds the 5 columns that view 'a'"),
        (DGCCA(4, encoders={"b": nn.Linear(6, 3)}), linear_views(), "=4 exceeds the 3 .* 'b'"),
        (DGCCA(4), linear_views(5), "at least 7 rows .* has 5 for 'a'"),
        (GCCA(4), linear_views(9), "at least 14 rows, .* has 9"),
        (GCCA(2), linear_views()["a"], "at least 2 views, but X has 1"),
        (DCCA(2), linear_views(widths=(5, 6, 7)), "exactly 2 views, not 3"),
        (GCCA(2, weights={"d": 1}), linear_views(), "'d'"),
        (GCCA(2, weights={"a": 0}), linear_views(), "positive weight, not 1"),
        (GCCA(2, ridge="best"), linear_views(), "ridge"),
        (DGCCA(2, goal="class"), linear_views(), "goal"),
        (DGCCA(2, training=Training(capture=True)), linear_views(), "capture"),
        (DGCCA(2, noise=-1), linear_views(), "noise"),
        (DGCCA(2, training=Training(batch_size=8)), linear_views(), "batch_size=8 is too small"),
        (GCCA(2), linear_views() | {"b": np.full((200, 3), np.inf)}, "'b' has inf at row 0"),
        (GCCA(2), linear_views() | {"b": np.ones((9, 3))}, "unequal row counts"),
    ],
)
def test_a_bad_fit_raises_with_the_numbers(estimator, X, message):
    with pytest.raises(ValueError, match=message):
        estimator.fit(X)


def test_a_bad_transform_raises(fitted):
    with pytest.raises(ValueError, match="'a' has 4 features"):
        fitted.transform({"a": np.ones((2, 4))})
    with pytest.raises(ValueError, match="'d'"):
        fitted.transform({"d": np.ones((2, 5))})
    with pytest.raises(NotFittedError):
        clone(fitted).transform(linear_views())


def test_an_overflow_raises_rather_than_giving_nan():
    with pytest.raises(ValueError, match=r"'a' .* overflows"):
        quick(DGCCA).fit(linear_views()).transform({"a": np.full((2, 5), 1e100)})


def test_a_wide_sparse_view_may_have_a_column_far_from_zero():
    rng = np.random.default_rng(0)
    shared = rng.normal(size=(200, 1))
    wide = np.hstack([shared + rng.normal(0, 0.1, (200, 5)), rng.random((200, 600)) < 0.01])
    scores = []
    for offset in 0, 1e9:
        X = {"wide": sparse.csr_array(wide + offset * (np.arange(605) < 5)), "narrow": shared}
        scores.append(GCCA(1).fit(X).score(X))
    assert scores[0] > 0.9
    assert scores[1] == pytest.approx(scores[0], abs=1e-4)


def test_a_rare_view_is_blamed_and_not_its_partner():
    rng = np.random.default_rng(0)
    X = {"common": rng.normal(size=(60, 3)), "rare": rng.normal(size=(60, 3))}
    X["rare"][2:] = np.nan
    for estimator in GCCA(2), DGCCA(2):
        with pytest.raises(ValueError, match="has 2 for 'rare'"):
            estimator.fit(X)
