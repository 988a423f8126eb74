import base64
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest

from pyro_mmlda import write_report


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
    kinds, pictures = zip(*(source.split(",") for source in page.sources), strict=True)
    assert set(kinds) == {"data:image/svg+xml;base64"}
    drawn = {text for svg in pictures for text in ElementTree.XML(base64.b64decode(svg)).itertext()}
    assert {"寝室", "_$x^$", "<b>words"} <= drawn


def test_labels_under_an_unknown_name_are_refused(fit, scenes, tmp_path):
    with pytest.raises(ValueError, match="'place'"):
        write_report(fit, scenes[0], tmp_path / "report.html", labels={"place": scenes[1]})
    assert not list(tmp_path.iterdir())
