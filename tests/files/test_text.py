"""Delimited text as people save it: the right numbers, or the line and the cause."""

import numpy as np
import pandas as pd
import pytest

from pyro_mmlda import read_matrix
from pyro_mmlda.io.readers import limits
from pyro_mmlda.io.readers.layout import SAMPLE_LINES

NUMBERS = [[5, 0, 2.5], [1234, 3, 0], [0, 4, 1]]
COLUMNS, NAMES = ["cup", "ball", "pen"], ["s1", "s2", "s3"]
ROWS = "5,0,2.5\n1234,3,0\n0,4,1\n"
NAMED_ROWS = "s1,5,0,2.5\ns2,1234,3,0\ns3,0,4,1\n"
TABLES = {
    "bare": (ROWS, None, None),
    "header": ("cup,ball,pen\n" + ROWS, COLUMNS, None),
    "names": (NAMED_ROWS, None, NAMES),
    "both": ("scene,cup,ball,pen\n" + NAMED_ROWS, COLUMNS, NAMES),
    "empty corner": (",cup,ball,pen\n" + NAMED_ROWS, COLUMNS, NAMES),
    "no corner": ("cup,ball,pen\n" + NAMED_ROWS, COLUMNS, NAMES),
}
HABITS = {
    "clean": lambda text, sep: text,
    "windows": lambda text, sep: "\ufeff" + text.replace("\n", "\r\n"),
    "old mac": lambda text, sep: "\r" + text.replace("\n", "\r"),
    "doubled returns": lambda text, sep: f"\n{text}".replace("\n", "\r\r\n"),
    "no last line end": lambda text, sep: text.rstrip("\n"),
    "trailing separators": lambda text, sep: text.replace("\n", f"{sep}{sep}\n"),
    "one trailing separator": lambda text, sep: text[:-1] + f"{sep}\n",
    "blank lines": lambda text, sep: "\n" + text.replace("\n", "\n\n  \n"),
    "padding": lambda text, sep: text.replace(sep, f" {sep} "),
    "title": lambda text, sep: "The counts of one June day\n\n" + text,
    "spreadsheet title": lambda text, sep: f"Counts{sep * 3}\n{sep * 3}\n{text}{sep * 3}\n",
    "metadata": lambda text, sep: f"Rows{sep}3\nRobot{sep}HSR\n\n{text}",
}


@pytest.mark.parametrize("habit", HABITS)
@pytest.mark.parametrize("separator", ["\t", ";", ",", " "])
def test_an_ordinary_file_reads_like_a_clean_one(read, separator, habit):
    for text, columns, names in TABLES.values():
        table = read(HABITS[habit](text.replace(",", separator), separator))
        np.testing.assert_array_equal(table, NUMBERS, err_msg=text)
        assert isinstance(table, pd.DataFrame) == bool(columns or names), text
        if columns or names:
            assert list(table.columns) == (columns or [0, 1, 2]), text
            assert list(table.index) == (names or [0, 1, 2]), text


@pytest.mark.parametrize("separator", ["\t", ",", " "])
@pytest.mark.parametrize("columns", [None, COLUMNS])
@pytest.mark.parametrize("index", [None, ["NA", "my 2nd, best", "皿"]])
def test_what_pandas_writes(read, separator, columns, index):
    frame = pd.DataFrame(NUMBERS, index, columns)
    table = read(frame.to_csv(sep=separator))
    np.testing.assert_array_equal(table, NUMBERS)
    assert list(table.columns) == [str(label) for label in frame.columns]
    assert list(table.index) == [str(label) for label in frame.index]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("5;0;2,5\n1234;3;0\n", [[5, 0, 2.5], [1234, 3, 0]]),
        ("1,5\t2,5\n3,5\t4,5\n", [[1.5, 2.5], [3.5, 4.5]]),
        ("# made by savetxt\n# a b\n5.0e+00 1.5e-01\n", [[5, 0.15]]),
        ("# 2 2\n5 1\n3 4\n", [[5, 1], [3, 4]]),
        ("   5   10\n 300    4\n", [[5, 10], [300, 4]]),
        ("5 1\t\n3 4\t\n", [[5, 1], [3, 4]]),
        ("scene 1\t5\t1\nscene 2\t3\t4\n", [[5, 1], [3, 4]]),
        ('"a" "b"\n"1" 5 1\n"2" 3 4\n', [[5, 1], [3, 4]]),
        ("id,a,b\n101,5,1\n207,3,4\n", [[5, 1], [3, 4]]),
        ("id,2019,2020\nx,5,1\ny,3,4\n", [[5, 1], [3, 4]]),
        ("0-10,10-20\n5,1\n", [[5, 1]]),
        ("a,total\n5,1\n3,4\n", [[5, 1], [3, 4]]),
        ("0,1,2\n3,4,5\n", [[0, 1, 2], [3, 4, 5]]),
        ("5,1\n3,4,,,,\n", [[5, 1], [3, 4]]),
        ("5\n7\n", [[5], [7]]),
        ("count\n5\n7\n", [[5], [7]]),
        ("NaN,NaN\n5,1\nNA,NA\n", [[np.nan, np.nan], [5, 1], [np.nan, np.nan]]),
        ("x,5,1\n,,\ny,,\nz,3,4\n", [[5, 1], [np.nan, np.nan], [3, 4]]),
        (",a,b\nw,,\nx,5,1\n", [[np.nan, np.nan], [5, 1]]),
        ("w,NaN,NaN\nx,5,1\n", [[np.nan, np.nan], [5, 1]]),
        ("5,1,2\n\n3,,4\n", [[5, 1, 2], [3, np.nan, 4]]),
        ("5,1,\n,7,4\n9,NA,2\n", [[5, 1, np.nan], [np.nan, 7, 4], [9, np.nan, 2]]),
        ("a;b\n;1,5\n2,5;\n3;4\n", [[np.nan, 1.5], [2.5, np.nan], [3, 4]]),
        (",a,b\nx,5,\ny,,1\nz,3,4\n", [[5, np.nan], [np.nan, 1], [3, 4]]),
        ("5,1,\n3,,\n6,7,\n", [[5, 1], [3, np.nan], [6, 7]]),
    ],
)
def test_other_forms(read, text, expected):
    np.testing.assert_array_equal(read(text), expected)


@pytest.mark.parametrize("habit", HABITS)
def test_true_and_false_read_like_1_and_0(read, habit):
    for text, *_ in TABLES.values():
        words = text.replace("5,0,2.5", "True,FALSE,2.5").replace("1234,3,0", "false,true,0")
        words = words.replace("0,4,1", "False,NA,True")
        table = read(HABITS[habit](words, ","))
        np.testing.assert_array_equal(table, [[1, 0, 2.5], [0, 1, 0], [0, np.nan, 1]], text)


def test_a_first_column_of_true_and_false_is_a_feature(read):
    table = read("full,grams\nTrue,250\nFalse,40\nTrue,90\n")
    assert table.to_dict("list") == {"full": [1, 0, 1], "grams": [250, 40, 90]}


def test_true_and_false_may_be_counted_words(read):
    table = read("word,true,false\ncup,5,1\ntrue,0,7\nfalse,3,4\npen,2,2\n")
    assert list(table) == ["true", "false"]
    assert list(table.index) == ["cup", "true", "false", "pen"]
    assert list(read("true,cup\nTrue,False\nFalse,True\n")) == ["true", "cup"]


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("5,1,2\n3,4\n6,7,8\n", "Line 2 ends at column 2"),
        ("5,1\n3,4,9\n6,7,8\n", "Line 1 ends at column 2"),
        ("5,1,2,9,9\n3,4,9\n6,7,8\n", "Line 1 ends at column 5"),
        ("5,1,2,\n3,4,\n6,7,8,\n", "Line 2 ends at column 2"),
        ("5 1 2\n3  4\n6 7 8\n", "Line 2 ends at column 2"),
        ("5,1\n,\n3,NA\n", "Line 2 has only separators"),
        ("5,about 1,2\n3,4,9\n", "Line 1, column 2 has 'about 1'"),
        ("-,-,-\n3,4,9\n", "Line 1, column 1 has '-'"),
        ("5,1\n3,inf\n", "Line 2, column 2 has 'inf'"),
        ('"1,200","3,400"\n5,6\n', "Line 1, column 1 has '1,200'.*thousands"),
        ("5\t1,200\n3\t4\n", "Line 1, column 2 has '1,200'.*thousands"),
        ("5,1\n,\n3,4\n", "Line 2 has only separators"),
        ("a,b\n(g),(cm)\n5,1\n", "Line 1 and line 2 could each be the header"),
        ("w,,\nx,5,1\n", "Line 1 could be a title or a missing sample"),
        ('"a\nb",c\n5,1\n', "Line 1 leaves a quote open"),
        ("doc,a\n" + "".join(f"{n * n},1\n" for n in range(10)), "line 2 .*row names or data"),
        ("a,b,c,d\n5,1,2\n", "Line 1 names 4 columns"),
        ("x,5,1\ny,3,4\nTotal,8,5\n", "Line 3, 'Total'"),
        ("a,b,Total\n5,1,6\n3,4,7\n", "line 2, column 'Total' is the sum"),
        ("a,b\n5,1\na,b\n3,4\n", "Line 3, column 1 has 'a'"),
        ("a,b\n", "no row of numbers"),
        ("\n", "no row of numbers"),
    ],
)
def test_a_faulty_file_is_refused_by_name_line_and_cause(read, text, complaint):
    with pytest.raises(ValueError, match=rf"counts\.txt: .*{complaint}"):
        read(text)


@pytest.mark.parametrize("fault", ["3,4", "3,4,5,6", "3,4,5,,,6", "3,x,5", "3,1e999,5", "3,4,5,,,"])
def test_a_fault_far_down_is_found(read, fault):
    with pytest.raises(ValueError, match=f"Line {2 * SAMPLE_LINES + 2}"):
        read("a,b,c\n" + "5,1,2\n\n" * SAMPLE_LINES + fault + "\n7,8,9\n")


@pytest.mark.parametrize(
    ("text", "option", "readings"),
    [
        ("0,1,2\n5,3,1\n", "header", {True: [[5, 3, 1]], False: [[0, 1, 2], [5, 3, 1]]}),
        ("0,7\n1,8\n2,5\n", "row_names", {True: [[7], [8], [5]], False: [[0, 7], [1, 8], [2, 5]]}),
        ("1.200;3\n", "decimal", {".": [[1.2, 3]]}),
        ("1,200;3\n", "decimal", {",": [[1.2, 3]]}),
    ],
)
def test_an_ambiguous_file_asks_for_the_option_that_settles_it(read, text, option, readings):
    with pytest.raises(ValueError, match=f"(?i)line 1[ ,].*{option}="):
        read(text)
    for value, expected in readings.items():
        np.testing.assert_array_equal(read(text, **{option: value}), expected)


@pytest.mark.parametrize("encoding", ["cp932", "utf-16"])
def test_another_encoding_is_asked_for(tmp_path, encoding):
    path = tmp_path / "words.csv"
    path.write_text("寝室,台所\n5,1\n", encoding)
    with pytest.raises(ValueError, match=r"words\.csv: .*encoding="):
        read_matrix(path)
    assert list(read_matrix(path, encoding=encoding).columns) == ["寝室", "台所"]


def test_a_table_past_the_limit_is_refused(read, monkeypatch):
    monkeypatch.setattr(limits, "MAX_VALUES", 8)
    with pytest.raises(ValueError, match="limit of 8"):
        read(ROWS)
