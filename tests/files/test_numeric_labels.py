"""Numbers that are not what they seem: labels of columns, labels of rows, and thousands."""

import numpy as np
import pandas as pd
import pytest

from pyro_mmlda.io.readers.layout import SAMPLE_LINES

COUNTS = [[5, 0, 2], [1, 3, 3], [0, 4, 1]]


@pytest.fixture(params=["\t", ";", ",", " "], ids=["tab", "semicolon", "comma", "space"])
def table(request):
    """Writes rows with each separator, under a header and after names if there are any."""

    def table(rows, header=None, names=None):
        style = {"sep": request.param, "header": False}
        top = pd.DataFrame([header.split(",")]).to_csv(index=False, **style) if header else ""
        return top + pd.DataFrame(rows, names, dtype=object).to_csv(index=bool(names), **style)

    return table


@pytest.mark.parametrize(
    ("header", "rows"),
    [
        ("country,2019,2020,2021", COUNTS),
        ("country,2021,2019,2020", [[1500, 2300, 1800], [2500, 900, 3100], [40, 75, 1]]),
        ("country,2019,2020", [[5, 0], [1, 3], [0, 4]]),
        ("国,2019,2019,2020", COUNTS),
        ("subject,100,200,400", COUNTS),
        ("subject,100,200,400", [[153, 211, 385], [97, 340, 122], [505, 48, 260]]),
        ("Animal,400,100,200", COUNTS),
        ("Tissue,7157,1956,672", COUNTS),
        ("Dose,0.1,0.5,2.5", COUNTS),
        ("Hour,1,2,4,8,24,48,72", np.tile(COUNTS, 3)[:, :7]),
        ("Band,450,550,650", [[0.1, 0.7, 0.2], [0.6, 0.3, 0.1], [0.2, 0.2, 0.6]]),
    ],
)
def test_numbers_above_named_rows_are_never_a_sample(read, table, header, rows):
    text = table(rows, header, ["Japan", "Peru", "Chad"])
    with pytest.raises(ValueError, match=r"Line 1 .*header=True"):
        read(text)
    np.testing.assert_array_equal(found := read(text, header=True), rows)
    assert list(found) == header.split(",")[1:]
    assert len(read(text, header=False)) == 4


@pytest.mark.parametrize("header", ["2021,2019,2020", "100,200,400"])
def test_numbers_above_bare_rows_or_with_no_corner(read, table, header):
    with pytest.raises(ValueError, match=r"Line 1 .*header=True"):
        read(table(COUNTS, header))
    np.testing.assert_array_equal(read(table(COUNTS, header, ["x", "y", "z"])), COUNTS)


@pytest.mark.parametrize(
    "heading",
    [
        "SampleID",
        "sampleId",
        "Sample ID",
        "sample-id",
        "SUBJID",
        "Subject No.",
        "ID_REF",
        "被験者ID",
        "被験者番号",
        "\uff29\uff24",
    ],
)
def test_numbers_under_an_id_heading_name_the_rows(read, table, heading):
    found = read(table(COUNTS, f"{heading},cup,ball,pen", [17, 4, 9]))
    np.testing.assert_array_equal(found, COUNTS)
    assert list(found.index) == ["17", "4", "9"]


@pytest.mark.parametrize(
    ("header", "names"),
    [
        ("subject,cup,ball,pen", [17, 4, 9]),
        ("Participant,cup,ball,pen", [1, 2, 3]),
        ("被験者,cup,ball,pen", [17, 4, 9]),
        ("subject,cup,ball,pen", [1, 1, 2, 2, 2, 3]),
        ("subject,cup,ball,pen", [1, 2, 3, 1, 2, 3]),
        ("SampleID,cup,ball,pen", [17, 4, 17]),
        ("mouse,f1,f2,f3", [17, 4, 9]),
        ("mouse,cup,ball,pen", ["007", "012", "003"]),
        ("mouse,cup,ball,pen", [48213, 10977, 30551]),
        (None, [101, 207, 150]),
        (None, [7, 3, 12, 1, 9, 5, 11, 2, 8, 4, 10, 6]),
    ],
)
def test_possible_ids_are_never_a_feature(read, table, header, names):
    rows = COUNTS * (len(names) // 3)
    with pytest.raises(ValueError, match="row_names=True"):
        read(table(rows, header, names))
    np.testing.assert_array_equal(read(table(rows, header, names), row_names=True), rows)
    assert read(table(rows, header, names), row_names=False).shape[1] == 4


def test_ids_in_a_later_column_are_refused(read, table):
    with pytest.raises(ValueError, match="column 'SampleID' looks like row names"):
        read(table(COUNTS, "scene,cup,SampleID,pen", ["x", "y", "z"]))


@pytest.mark.parametrize("n_above", [0, 2 * SAMPLE_LINES])
@pytest.mark.parametrize("number", ["1.234", "1,234", "12.000"])
def test_possible_thousands_among_counts_are_refused(read, table, number, n_above):
    rows = [[5, 0, 2]] * n_above + [[1, number, 3], [0, 4, 1]]
    text = table(rows, names=[f"s.{n}" for n in range(len(rows))])
    with pytest.raises(ValueError, match=f"Line {n_above + 1}, column 3 has '{number}'.*thousands"):
        read(text)
    assert read(text, decimal=number[-4]).iloc[-2, 1] == float(number.replace(",", "."))


@pytest.mark.parametrize("mark", ".,")
def test_a_fraction_far_down_settles_the_decimal_mark(read, mark):
    text = f"1{mark}234\t3\n" + "5\t1\n" * 2 * SAMPLE_LINES + f"0{mark}5\t2\n"
    assert read(text)[[0, -1], 0].tolist() == [1.234, 0.5]


def test_a_comma_that_could_separate_or_mark_decimals_is_refused(read):
    with pytest.raises(ValueError, match="one number or two"):
        read("1,5\n2,25\n", decimal=",")
    assert read("a,b\n1,5\n", decimal=",").shape == (1, 2)


@pytest.mark.parametrize(
    ("rows", "header", "names"),
    [
        ([["0.125", "0.875"], ["1.000", "0.000"]], None, None),
        ([[1, 2, 7], [5, 0, 2], [1, 3, 3]], None, ["alice", "bob", "carol"]),
        ([[9, 2, 4], [5, 0, 2], [1, 3, 3]], None, ["control", "t1", "t2"]),
        ([[5, 0, 2], [9, 2, 4], [1, 3, 3]], None, ["subject", "verb", "noun"]),
        (COUNTS, None, ["userId", "itemId", "shopId"]),
        ([[999999999, 2, 4], *COUNTS], None, None),
        ([[100, 200, 400], [300, 500, 600], [20, 10, 70]], None, ["x", "y", "z"]),
        ([[2019, 2020], [1998, 2004], [2011, 2011]], None, None),
        ([[0, 2], [3, 1], [0, 0], [1, 5]], "subject,cup", None),
        (COUNTS, "acid,subject,id", None),
        (COUNTS, "IDH1,IDO1,CD4", None),
        ([[(7 * n % 23) / 128 for n in range(1, 21)], [0] * 20, [0] * 19 + [2]], None, None),
        ([[34, 1.75], [51, 1.6], [27, 1.82]], "age,height", None),
    ],
)
def test_data_that_resemble_labels_are_read(read, table, rows, header, names):
    np.testing.assert_array_equal(read(table(rows, header, names)), np.array(rows, float))


def test_three_decimals_throughout_are_fractions(read):
    assert read("1.125\t2.500\n3.250\t1.000\n").tolist() == [[1.125, 2.5], [3.25, 1]]


@pytest.mark.parametrize("width", [3, 12, 60])
def test_tables_of_counts_with_no_header_are_read(read, width):
    rng = np.random.default_rng(0)
    for _ in range(20):
        lengths = rng.lognormal(4, 1, 30).astype(int)
        counts = pd.DataFrame(rng.multinomial(lengths, rng.dirichlet(np.ones(width), 30)))
        text = counts.add_prefix("scene", axis=0).to_csv(header=False)
        np.testing.assert_array_equal(read(text), counts)
