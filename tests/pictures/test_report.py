import base64
import os
import re
import warnings
from concurrent.futures import ThreadPoolExecutor
from html.parser import HTMLParser
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pandas as pd
import pytest

from pyro_mmlda import Concept, __version__, distinctive_features, write_report


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.sources, self.text = set(), [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.sources += [value for name, value in attrs if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_summary_names_each_category_by_its_own_features(fit, scenes):
    X, words = scenes
    summary = fit.summary(n_top=1).sort_index()
    for row, category in enumerate(fit.predict(X, "touch")[:3]):
        assert summary.loc["touch", category, "<b>words"].tolist() == [20, words[row]]
        assert summary.loc["touch", category, "force"].tolist() == [20, str(row)]


@pytest.mark.filterwarnings("error:Glyph")
def test_the_report_is_self_contained_and_names_stay_text(fit, scenes, tmp_path):
    X, words = scenes
    write_report(fit, X, tmp_path / "report.html", labels={"<i>place": words, "topic": words})
    page = Page(tmp_path / "report.html")
    assert page.tags.isdisjoint({"script", "b", "i", "link"})
    for text in [*words, "<b>words", "<i>place: accuracy 1.00"]:
        assert text in page.text
    for text in ("seed 0", __version__, *fit.start_["reason"]):
        assert text in page.text
    kinds, pictures = zip(*(source.split(",") for source in page.sources), strict=True)
    assert set(kinds) == {"data:image/svg+xml;base64"}
    drawn = {text for svg in pictures for text in ElementTree.XML(base64.b64decode(svg)).itertext()}
    assert {"寝室", "_$x^$", "<b>words"} <= drawn


def test_common_words_give_way_and_typical_rows_are_whole_and_ordinary(deep, tmp_path):
    rates = np.array([[30, 20, 6, 0, 0], [30, 20, 0, 6, 0]] * 20)
    counts = np.random.default_rng(0).poisson(rates)
    counts[0], counts[2] = [0, 0, 60, 0, 0], 0  # The purest of its kind, and an empty row.
    rows = [f"<u>{kind}{n}" for n, kind in enumerate("ab" * 20)]
    X = {"words": pd.DataFrame(counts, rows, ["the", "a", "cup", "ball", "never"])}
    fit = deep(2).fit(X)
    top, cups = distinctive_features(fit, "words"), fit.predict(X)[4]
    assert top["feature"].to_dict() == {(cups, 1): "cup", (1 - cups, 1): "ball"}
    assert top.loc[(cups, 1), ["value", "others"]].tolist() == pytest.approx(
        fit.components_["words"][[cups, 1 - cups], 2].tolist()
    )
    classes = [None, np.nan, None, *("ba" * 20)[:37]]
    write_report(fit, X, tmp_path / "report.html", labels={"concept": classes})
    page = Page(tmp_path / "report.html")
    assert "u" not in page.tags and "Of 37 rows" in page.text
    typical = re.findall(r"<u>([ab])(\d+)", page.text)
    assert "".join(kind for kind, _ in typical) == ("aaabbb" if cups == 0 else "bbbaaa")
    assert {"0", "2"}.isdisjoint(number for _, number in typical)


def test_labels_under_an_unknown_name_are_refused(fit, scenes, tmp_path):
    with pytest.raises(ValueError, match="'place'"):
        write_report(fit, scenes[0], tmp_path / "report.html", labels={"place": scenes[1]})
    assert not list(tmp_path.iterdir())


def test_labels_that_do_not_suit_the_rows_are_refused(fit, scenes, tmp_path):
    X, words = scenes[0], pd.Series(scenes[1])
    for data, labels, complaint in (
        (X, {"touch": words[::-1]}, r"59 in labels\['touch'\] but 0 in X"),
        (X, pd.DataFrame({"topic": words})[::-1], r"59 in labels\['topic'\] but 0 in X"),
        ({"force": X["force"]}, {"touch": words, "topic": words[::-1]}, "labelled 59"),
        (X, {"touch": words[1:]}, "each of the 60 rows"),
        (X, words, "a dict or a DataFrame"),
    ):
        with pytest.raises(ValueError, match=complaint):
            write_report(fit, data, tmp_path / "report.html", labels=labels)


def test_labels_that_could_mean_two_levels_are_refused(deep, planted, tmp_path):
    concepts = {"topic": Concept(3, ["m0"]), "other": Concept(3, ["m1", "m2"])}
    fit = deep(concepts, 3).fit(planted.X)
    with pytest.raises(ValueError, match="the topics or the concept"):
        write_report(fit, planted.X, tmp_path / "report.html", labels=planted.labels[["topic"]])


@pytest.fixture(scope="module")
def small(deep, planted):
    """A fit and rows whose report has few pictures."""
    return deep(2).fit(planted.X["m0"]), planted.X["m0"][:8]


def test_a_full_disk_leaves_the_earlier_report_whole(small, tmp_path, monkeypatch):
    def disk_full(_):
        raise OSError("No space left on device")

    (tmp_path / "report.html").write_bytes(b"earlier")
    monkeypatch.setattr(os, "fsync", disk_full)
    with pytest.raises(OSError, match="No space"):
        write_report(*small, tmp_path / "report.html")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"earlier"]


def test_threads_write_the_serial_report_and_leave_global_settings_alone(small, tmp_path):
    def report(number):
        write_report(*small, tmp_path / f"{number}.html")
        return (tmp_path / f"{number}.html").read_bytes()

    def settings():
        return matplotlib.rcParams.find_all("^(svg|text)"), list(warnings.filters)

    expected, before = report("serial"), settings()
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(report, range(8))) == {expected}
    assert settings() == before
