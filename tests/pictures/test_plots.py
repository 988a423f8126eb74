import copy
import io

import numpy as np
import pandas as pd
import pytest
from scipy.spatial.distance import pdist

from pyro_mmlda import plots

pytestmark = pytest.mark.filterwarnings("ignore:Glyph")


def texts(artists):
    return [artist.get_text() for artist in artists]


def with_history(fit, **columns):
    changed = copy.copy(fit)
    changed.history_ = pd.DataFrame(columns)
    return changed


def test_training_has_a_curve_for_each_modality(fit, ax):
    assert plots.plot_training(fit, ax=ax) is ax
    assert texts(ax.get_legend().texts) == ["<b>words", "force"]
    np.testing.assert_array_equal(ax.lines[1].get_ydata(), fit.history_["log_likelihood/x_force"])


def test_chains_are_not_joined_into_one_curve(fit, ax):
    curve = {"log_likelihood/x_force": [-4, -3, -2, -1]}
    plots.plot_training(
        with_history(fit, chain=[0, 0, 1, 1], step=[1, 2] * 2, **curve), "force", ax=ax
    )
    assert [list(line.get_ydata()) for line in ax.lines] == [[-4, -3], [-2, -1]]


def test_growth_follows_each_level(fit, ax):
    with pytest.raises(ValueError, match="RSBMMLDA"):
        plots.plot_growth(fit, ax=ax)
    grown = with_history(
        fit,
        stage=["growth", "training", "growth", "growth"],
        level=["touch", None, "topics", "topics"],
        decision=["refuse", None, "accept", "remove"],
        size=[5, None, 3, 2],
    )
    plots.plot_growth(grown, ax=ax)
    assert [list(line.get_ydata()) for line in ax.lines] == [[5], [3, 2]]


def test_the_ticks_of_the_links_follow_their_reordering(fit, ax):
    plots.plot_links(fit, "touch", ax=ax)
    shown, order = ax.images[0].get_array(), list(map(int, texts(ax.get_xticklabels())))
    np.testing.assert_array_equal(shown, fit.links_["touch"][:, order])
    assert list(shown.argmax(1)) == [0, 1, 2]


def test_confusion_puts_the_match_on_the_diagonal(ax):
    plots.plot_confusion(list("aaabb"), [7, 7, 1, 4, 4], ax=ax)
    assert ax.images[0].get_array().tolist() == [[2, 0, 1], [0, 2, 0]]
    assert texts(ax.get_xticklabels()) == ["7", "4", "1"]
    written = {text.get_position(): text.get_text() for text in ax.texts}
    assert written == {(0, 0): "2", (2, 0): "1", (1, 1): "2"}


def test_top_features_are_drawn_as_written(fit, scenes, ax):
    with pytest.raises(ValueError, match="shared"):
        plots.plot_top_features(fit, "<b>words", ax=ax)
    plots.plot_top_features(fit, "<b>words", "touch", n_top=1, ax=ax)
    categories = fit.predict(scenes[0], "touch")
    cells = [texts(ax.texts)[categories[row]].split() for row in (0, 2)]
    assert [name for name, _ in cells] == ["寝室", "_$x^$"]
    probability = fit.components_["touch", "<b>words"][categories[0], 0]
    assert float(cells[0][1]) == pytest.approx(probability, abs=0.005)
    ax.figure.savefig(io.BytesIO())  # "$x^$" would be a syntax error as mathematics.


def test_topic_space_samples_rows_and_labels_together(fit, scenes, ax):
    plots.plot_topic_space(fit, *scenes, max_rows=30, ax=ax)
    groups = [np.asarray(drawn.get_offsets()) for drawn in ax.collections]
    assert sum(map(len, groups)) == 30
    centres = np.array([points.mean(0) for points in groups])
    for number, points in enumerate(groups):
        assert (np.linalg.norm(points[:, None] - centres, axis=2).argmin(1) == number).all()
    assert "_$x^$" in texts(ax.get_legend().texts)


@pytest.mark.parametrize("rows", [np.zeros((4, 3)), 9 * np.eye(3).repeat(10, axis=0)])
def test_topic_space_shows_each_of_several_identical_rows(fit, ax, rows):
    plots.plot_topic_space(fit, {"<b>words": rows}, ax=ax)
    ax.figure.draw_without_rendering()
    points = np.concatenate([drawn.get_offsets() for drawn in ax.collections])
    gaps = pdist(ax.transData.transform(points)) * 72 / ax.figure.dpi
    assert len(points) == len(rows) and gaps.min() > 0.8 * ax.collections[0].get_sizes()[0] ** 0.5


def test_the_graph_has_an_arrow_from_each_level_to_what_it_explains(fit, ax):
    plots.plot_graph(fit, ax=ax)
    names = {text.get_bbox_patch(): text.get_text().split("\n")[0] for text in ax.texts}
    arrows = {(names[x.anncoords], names[x.xycoords]) for x in ax.texts if not x.get_text()}
    assert arrows == {
        *(("3 topics", concept) for concept in ("<i>place", "touch")),
        *((concept, "<b>words") for concept in ("<i>place", "touch")),
        ("touch", "force"),
    }
    assert len({text.get_position() for text in ax.texts if text.get_text()}) == 5


def test_histograms_have_the_categories_probabilities_on_one_scale(fit, ax):
    plots.plot_histograms(fit, "<b>words", "touch", ax=ax)
    heights = np.array([bars.get_data().baseline - bars.get_data().values for bars in ax.patches])
    expected = np.asarray(fit.components_["touch", "<b>words"])
    np.testing.assert_allclose(heights[:3] / heights.max(), expected / expected.max(), 1e-6)
    np.testing.assert_array_equal(heights[3:] > 0, expected > 0.5)


def test_positions_have_a_mean_and_an_ellipse_that_holds_most_rows(deep, ax):
    rng = np.random.default_rng(0)
    xy = rng.normal(size=(400, 2)) @ [[1, 1], [0, 0.2]] + [[20, 0], [0, 0]] * 200
    fit = deep(2, likelihoods="gaussian").fit({"xy": xy})
    plots.plot_positions(fit, {"xy": np.r_[xy, [[np.nan, 1]]]}, "xy", ax=ax)
    for category, (line, text) in enumerate(zip(ax.lines, ax.texts, strict=True)):
        own = xy[fit.predict({"xy": xy}) == category]
        np.testing.assert_allclose(text.get_position(), own.mean(0), atol=0.2)
        assert 0.92 < line.get_path().contains_points(own).mean() < 0.98
    written = fit.summary()["top_features"].str.strip("()").str.split(", ").tolist()
    np.testing.assert_allclose(np.array(written, float), fit.components_["xy"], atol=0.05)


def test_counts_are_not_positions(fit, scenes, ax):
    with pytest.raises(ValueError, match="not 2 or 3 real features"):
        plots.plot_positions(fit, scenes[0], "<b>words", "touch", ax=ax)


def test_variates_pair_one_component_of_two_views(ax):
    a, b, c = np.random.default_rng(0).normal(size=(3, 20, 2))
    plots.plot_variates({"a": a, "b": b, "c": c}, views=["c", "a"], component=1, ax=ax)
    np.testing.assert_array_equal(ax.collections[0].get_offsets(), np.c_[c[:, 1], a[:, 1]])
    with pytest.raises(ValueError, match="one value for each of the 20 rows"):
        plots.plot_variates({"a": a, "b": b}, labels=[0, 1], ax=ax)


def test_labels_of_rows_in_another_order_are_refused(fit, scenes, ax):
    X, labels = scenes[0], pd.Series(scenes[1])
    variates = {"a": X["<b>words"], "b": X["<b>words"]}
    for draw in (
        lambda: plots.plot_confusion(labels, labels[::-1], ax=ax),
        lambda: plots.plot_topic_space(fit, X, labels[::-1], ax=ax),
        lambda: plots.plot_variates(variates, labels[::-1], ax=ax),
        lambda: plots.plot_variates(variates | {"b": variates["b"][::-1]}, ax=ax),
    ):
        with pytest.raises(ValueError, match="Row 0 is labelled 59 in"):
            draw()


def test_variates_are_aligned_and_missing_rows_left_out(ax):
    a, b = (pd.DataFrame(x, columns=["u", "v"]) for x in np.arange(16.0).reshape(2, 4, 2))
    b.iloc[1] = np.nan
    plots.plot_variates({"a": a, "b": b[["v", "u"]]}, labels=list("xxyx"), ax=ax)
    drawn = [points.get_offsets().tolist() for points in ax.collections]
    assert drawn == [[[0, 8], [6, 14]], [[4, 12]]]


def test_an_unseeded_topic_space_leaves_the_global_generator_alone(fit, scenes, ax):
    before = np.random.get_state()  # noqa: NPY002
    plots.plot_topic_space(fit, scenes[0], max_rows=5, random_state=None, ax=ax)
    np.testing.assert_equal(np.random.get_state(), before)  # noqa: NPY002
