import io
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

from pyro_mmlda import GCCA, RSBMMLDA, Concept, Growth, Training, load, matched_accuracy, plots
from pyro_mmlda.cli.main import main
from pyro_mmlda.data.sample import SampleSize
from pyro_mmlda.start import memberships

N_ROWS = 120
SHAPES, COLOURS = np.arange(N_ROWS) % 4, np.arange(N_ROWS) // 4 % 2
NAMES = np.array(["<b>red", "=blue"], dtype=object)[COLOURS]
BRIEF = Training(max_epochs=5, early_stopping=False)


@pytest.fixture(scope="module")
def senses():
    """Shapes are the loud clusters of both senses. Colours show in two features of one."""
    rng, shapes = np.random.default_rng(0), 1 + 30 * np.eye(4)[SHAPES]
    sight = np.column_stack([shapes, 2 + 10 * np.eye(2)[COLOURS]])
    return {"sight": rng.poisson(sight), "touch": rng.poisson(shapes)}


def first(values, n_rows):
    return [*values[:n_rows], *[None] * (len(values) - n_rows)]


def test_labels_find_quiet_classes_and_are_saved(make, senses, tmp_path):
    fit = make(2).fit(senses, labels=first(NAMES, 16))
    found = fit.predict_label(senses)
    assert (found == NAMES).mean() > 0.95 and (found == NAMES)[:16].all()
    assert fit.start_.loc[("concept", "says"), "value"]["sight"] > 0.6
    assert (fit.predict_label({"sight": senses["sight"]}) == NAMES).mean() > 0.95
    fit.save(tmp_path / "model")
    np.testing.assert_array_equal(load(tmp_path / "model").transform(senses), fit.transform(senses))
    np.testing.assert_array_equal(load(tmp_path / "model").predict_label(senses), found)


def test_no_labels_leave_a_fit_as_it_is(deep, senses):
    plain, blank = deep(2).fit(senses, COLOURS), deep(2).fit(senses, labels=[-1] * N_ROWS)
    np.testing.assert_array_equal(plain.transform(senses), blank.transform(senses))
    assert matched_accuracy(COLOURS, plain.predict(senses)) < 0.7
    with pytest.raises(ValueError, match="given no labels"):
        plain.predict_label(senses)


@pytest.mark.parametrize("n_taught", [12, N_ROWS])
def test_a_label_owns_several_categories_and_a_class_without_keeps_one(deep, senses, n_taught):
    labels = np.where(np.arange(N_ROWS) < n_taught, np.array([7, 7, 9, -1])[SHAPES], -1)
    fit = deep(4).fit(senses, labels=labels)
    assert matched_accuracy(SHAPES, fit.predict(senses)) == 1
    assert list(fit.summary().xs("touch", level="modality")["label"]) == [7, 7, 9, None]
    found = fit.predict_label(senses)
    assert found.dtype.kind == "i" and list(found[-4:-1]) == [7, 7, 9] and found[-1] in (7, 9)


def test_an_automatic_size_has_a_category_for_each_label(senses):
    touch, both = {"touch": senses["touch"]}, 2 * SHAPES + COLOURS
    fit = RSBMMLDA("auto", training=BRIEF, random_state=0).fit(touch, labels=both)
    assert fit.n_categories_ == {"concept": 8}
    with pytest.raises(ValueError, match="max_categories is 5"):
        RSBMMLDA("auto", growth=Growth(max_categories=5)).fit(touch, labels=both)


def test_labels_hold_at_every_depth(make, senses):
    concepts = {
        "colour": Concept(2, ["sight"]),
        "feel": Concept(4, ["touch"]),
        "toy": Concept(2, children=["colour", "feel"]),
    }
    labels = {"colour": first(NAMES, 16), "toy": first(SHAPES // 2, 16)}
    fit = make(concepts).fit(senses, labels=labels)
    assert (fit.predict_label(senses, "colour") == NAMES).mean() > 0.95
    assert (fit.predict_label(senses, "toy") == SHAPES // 2).mean() > 0.95
    assert (fit.predict_label({"touch": senses["touch"]}, "toy") == SHAPES // 2).mean() > 0.95
    axes = plots.plot_links(fit, "colour", ax=Figure().add_subplot())
    assert {tick.get_text() for tick in axes.get_xticklabels()} == {"0: <b>red", "1: =blue"}
    for concept, message in (None, "Several concepts"), ("feel", "Unknown labelled concept"):
        with pytest.raises(ValueError, match=message):
            fit.predict_label(senses, concept)


def test_labelled_rows_are_in_a_sampled_start(deep, senses, monkeypatch):
    monkeypatch.setattr(memberships, "SAMPLE_SIZE", SampleSize(least=20, most=20, entries=1))
    found = deep(4).fit_predict(senses, labels=first(SHAPES, 4))
    np.testing.assert_array_equal(found, SHAPES)


def test_what_labels_cannot_mean_is_refused(deep, senses):
    unseen = {"touch": np.where(SHAPES[:, None] == 2, np.nan, senses["touch"])}
    for estimator, X, message in (
        (deep(3), senses, "4 labels but only 3 categories"),
        (deep({"a": Concept(4, list(senses), kind="parts")}), senses, "kind='parts'"),
        (deep(4), unseen, "No row with the label 2"),
        (GCCA(1), senses, "no categories to label"),
    ):
        with pytest.raises(ValueError, match=message):
            estimator.fit_transform(X, labels=SHAPES)


def test_the_commands_carry_labels_as_text(senses, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    np.save("sight.npy", senses["sight"][:32])
    pd.DataFrame({"colour": NAMES[:16]}).to_csv("labels.csv")
    assert main(["fit", "--concept", "colour", "2", "sight.npy", "--labels", "labels.csv"]) == 0
    page = Path("results/report.html").read_text()
    assert "<td>&lt;b&gt;red</td>" in page and "<b>" not in page
    capsys.readouterr()
    assert main(["predict", "results", "sight.npy"]) == 0
    table = pd.read_csv(io.StringIO(capsys.readouterr().out))
    assert list(table["colour_label"][-5:]) == ["<b>red", *["'=blue"] * 4]
