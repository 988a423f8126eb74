"""A sheet follows the rules of delimited text."""

import datetime
import re
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pytest

from pyro_mmlda import read_matrix, read_modalities
from pyro_mmlda.io.readers import limits

TABLE = pd.DataFrame(
    {"cup": [5, 1.234, 0], 'a 5" pen': [1, 0, np.nan]}, ["my 1st, best", "NA", "皿"]
)


@pytest.fixture
def save(tmp_path):
    """Writes a workbook that has these sheets, each a list of rows."""

    def save(**sheets):
        book = openpyxl.Workbook()  # Its first sheet stays empty.
        for name, rows in sheets.items():
            sheet = book.create_sheet(name)
            sheet.sheet_state = "hidden" if name == "hidden" else "visible"
            for row in rows:
                sheet.append(row)
        book.save(tmp_path / "a.xlsx")
        return tmp_path / "a.xlsx"

    return save


@pytest.mark.parametrize("place", [{}, {"startrow": 3, "startcol": 2}])
def test_what_pandas_writes(tmp_path, place):
    TABLE.to_excel(tmp_path / "a.xlsx", **place)
    pd.testing.assert_frame_equal(read_matrix(tmp_path / "a.xlsx"), TABLE)


def test_a_title_dates_booleans_and_numbers_kept_as_text(save):
    days = [datetime.datetime(2024, 6, day) for day in (1, 2)]
    rows = [["June"], [], ["day", "full\ncup", "grams"], [days[0], True, "7"], [days[1], False, 2]]
    table = read_matrix(save(counts=rows))
    assert table.to_dict("list") == {"full cup": [1, 0], "grams": [7, 2]}
    assert list(table.index) == list(map(str, days))


def test_each_visible_sheet_of_numbers_is_a_modality(save):
    touch, sound = [[5, 1], [3, 4]], [[7.5], [2]]
    path = save(notes=[["Made in June"]], touch=touch, hidden=[[9, 9]], sound=sound)
    np.testing.assert_equal(read_modalities(path), {"touch": touch, "sound": sound})
    assert read_matrix(path, sheet="hidden").tolist() == [[9, 9]]
    with pytest.raises(ValueError, match=r"holds \['touch', 'sound'\].*sheet="):
        read_matrix(path)
    with pytest.raises(ValueError, match="Unknown sheet: 'smell'"):
        read_matrix(path, sheet="smell")
    assert list(read_modalities(path, header=True)["touch"]) == ["5", "1"]


@pytest.mark.parametrize(
    ("rows", "complaint"),
    [
        ([["a", "b"], [5, 1], [3, "#DIV/0!"]], "Line 3, column 2 has '#DIV/0!'"),
        ([[5, "1.234"], [3, 4]], "Line 1, column 2 has '1.234'.*a fraction or thousands"),
        ([[5], [None], [3]], "Line 2 .*a gap or a missing sample"),
        ([["x", 5, 1], ["y", 3, 4], ["Total", 8, 5]], "Line 3, 'Total'"),
        ([[5, 1], [3, "=A1+B1"]], "The formula in B2 has not been calculated"),
    ],
)
def test_a_faulty_sheet_is_refused_by_name_and_place(save, rows, complaint):
    with pytest.raises(ValueError, match=rf"a\.xlsx: Sheet 'counts': {complaint}"):
        read_matrix(save(counts=rows))


def test_a_formula_gives_its_saved_result(save, tmp_path):
    with (
        zipfile.ZipFile(save(counts=[[5, 1], [3, "=A1+B1"], [9, 2], ["=A1+B1", 0]])) as source,
        zipfile.ZipFile(tmp_path / "b.xlsx", "w") as target,
    ):
        for name in source.namelist():
            target.writestr(name, re.sub(rb"<v ?/>|<v></v>", b"<v>6</v>", source.read(name)))
    assert read_matrix(tmp_path / "b.xlsx").tolist() == [[5, 1], [3, 6], [9, 2], [6, 0]]


def test_a_workbook_is_held_to_the_limits(tmp_path, monkeypatch):
    book = openpyxl.Workbook()
    book.active["A1"] = book.active["XFD20000"] = 1
    book.save(path := tmp_path / "a.xlsx")
    with pytest.raises(ValueError, match="327,680,000 values"):
        read_matrix(path)
    monkeypatch.setattr(limits, "MAX_UNPACKED", 1000)
    with pytest.raises(ValueError, match="limit of 1,000 bytes"):
        read_matrix(path)
