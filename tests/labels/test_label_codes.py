import numpy as np
import pandas as pd
import pytest
import torch

from pyro_mmlda import MultimodalData
from pyro_mmlda.cli.labels import read_labels
from pyro_mmlda.data.label_codes import encode_labels

ROWS = MultimodalData(pd.DataFrame(np.ones((4, 2)), list("pqrs")))


@pytest.mark.parametrize(
    ("given", "values"),
    [
        (["b", None, "a", np.nan], ["a", "b"]),
        (np.array(["b", -1, "a", -1]), ["a", "b"]),
        (pd.Categorical(["b", None, "a", None], ["unused", "a", "b"]), ["a", "b"]),
        (pd.Series([10, None, 2, -1], list("pqrs"), dtype="Int64"), [2, 10]),
        (torch.tensor([0.5, -1, -2, np.nan]), [-2, 0.5]),
        ([True, None, False, None], [False, True]),
    ],
)
def test_any_kind_of_value_becomes_a_code(given, values):
    found = encode_labels(given, ROWS, ["object"])["object"]
    assert (found.values, found.codes.tolist()) == (values, [1, -1, 0, -1])


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ([1, 2, 3, 4], "could be of any of the concepts"),
        ({"place": [1, 2, 3, 4]}, "Unknown concept in labels: 'place'"),
        ({"object": [1, 2]}, "each of the 4 rows"),
        ({"object": np.eye(4)}, "each of the 4 rows"),
        ({"object": [[1], [1, 2], [], []]}, "one string or number"),
        ({"object": [1, 2, 3, np.inf]}, "holds inf"),
        (pd.DataFrame({"object": [1, 2, 3, 4]}, list("pqsr")), "Row 2 is labelled 's'"),
    ],
)
def test_bad_labels_are_refused_by_their_cause(given, message):
    with pytest.raises(ValueError, match=message):
        encode_labels(given, ROWS, ["object", "motion"])


def read(text, folder):
    (folder / "labels.csv").write_text(text)
    return read_labels(folder / "labels.csv", ROWS, ["object", "motion"], None)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("object\n007\n\nNA\n8\n", ["007", None, None, "8"]),
        ("\ufeffrow\tobject\ns\t10\np\t2.0\n\n", [2, None, None, 10]),
        (',object\np,"a, b"\nq\nr,-1\ns,台所\n', ["a, b", None, None, "台所"]),
    ],
)
def test_a_file_of_labels_goes_by_position_or_by_row_names(text, expected, tmp_path):
    assert read(text, tmp_path) == {"object": expected}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "first line"),
        ("cup\nball\ncup\nball\n", "'cup' is not a concept"),
        ("object\ncup\n", "1 lines of labels for 4 rows"),
        ("object\ncup,ball\n", "Line 2 has more cells"),
        ("row,object\nz,cup\n", "'z' is listed twice, or is not the name"),
        ("row,object\np,\n", "holds no label"),
    ],
)
def test_a_bad_file_of_labels_is_refused(text, message, tmp_path):
    with pytest.raises(ValueError, match=f"labels.csv: .*{message}"):
        read(text, tmp_path)
