"""lda-c, svmlight and UCI docword."""

import numpy as np
import pytest
from sklearn.datasets import dump_svmlight_file

from pyro_mmlda import read_matrix
from pyro_mmlda.io.readers import limits

COUNTS = [[5, 0, 0, 2], [0, 0, 7, 0]]
DOCWORD = "2\n4\n3\n1 1 5\n1 4 2\n2 3 7\n"
SVMLIGHT = "+1 1:5 4:2\n-1 3:7\n"


def test_ldac_keeps_empty_rows_and_sums_unsorted_features(read):
    text = "0\r\n3 3:1.5 0:2 3:1\r\n\r\n1 1:4 \r\n"
    assert read(text).toarray().tolist() == [[0, 0, 0, 0], [2, 0, 0, 2.5], [0, 4, 0, 0]]
    assert read(text, n_features=6).shape == (3, 6)
    with pytest.raises(ValueError, match="Line 2 has feature 3"):
        read(text, n_features=3)


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("1 0:2\n3 1:1\n", "Line 2 announces 3 pairs, but has 1"),
        ("1 0:2\n1 1:\n", "Line 2 is not in the lda-c form"),
        ("1 99999999999:2\n", "beyond the limit"),
    ],
)
def test_faulty_ldac(read, text, complaint):
    with pytest.raises(ValueError, match=complaint):
        read(text)


@pytest.mark.parametrize(
    "text",
    [
        DOCWORD,
        "\ufeff2\r\n4\r\n\r\n3 \r\n2\t3\t7\r\n1 4 2\r\n\r\n1 1 5",
        SVMLIGHT,
        "0 0:5 3:2\n7 2:7\n",
        "\ufeff# made in June\r\n0.5 qid:1 1:5 4:2e0 # first\r\n1,3 qid:2 3:7\r\n",
    ],
)
def test_a_format_is_recognised_by_its_lines(read, text):
    assert read(text).toarray().tolist() == COUNTS


@pytest.mark.parametrize("zero_based", [True, False])
def test_what_scikit_learn_writes(tmp_path, zero_based):
    """The labels happen to count the pairs, as in lda-c, and the first feature is never used."""
    X, path = np.array([[0, -1.5, 2, 0], [0, 0, 3, 0], [0, 0, 0, 0]]), tmp_path / "a.svm"
    dump_svmlight_file(X, [2, 1, 0], str(path), zero_based=zero_based)
    found = read_matrix(path, n_features=4, zero_based=zero_based)
    np.testing.assert_array_equal(found.toarray(), X)


@pytest.mark.parametrize(
    ("name", "text", "complaint"),
    [
        ("a.txt", DOCWORD[:-6], "announces 3 entries, but has 2"),
        ("a.txt", DOCWORD + "2 4 1\nnever read\n", "announces 3 entries, but has more"),
        ("a.txt", DOCWORD.replace("2 3 7", "2 0 7"), "document 2 and word 0.*from 1"),
        ("a.txt", DOCWORD.replace("2 3 7", "3 3 7"), "document 3 and word 3"),
        ("a.txt", DOCWORD.replace("2 3 7", "2 3"), "An entry is not"),
        ("a.txt", f"{10**11}" + DOCWORD[1:], "beyond the limit"),
        ("a.svm", "1 1:5\n0 2:x\n1 3:1\n", "Line 2 is not in the svmlight form"),
        ("a.svm", "1 1:5\n0 3:1 2:1", "Line 2 .*sorted"),
        ("a.svm", "1 2000000000:1\n", "beyond the limit"),
        ("a.ldac", "7 1:5\n", r"svmlight file: end its name in \.svm"),
    ],
)
def test_a_faulty_file_is_refused(tmp_path, name, text, complaint):
    (tmp_path / name).write_text(text)
    with pytest.raises(ValueError, match=f"{name}: .*{complaint}"):
        read_matrix(tmp_path / name)


@pytest.mark.parametrize("text", [SVMLIGHT, "2 0:5 3:2\n1 2:7\n"])
def test_pairs_are_counted_before_they_are_parsed(read, monkeypatch, text):
    monkeypatch.setattr(limits, "MAX_VALUES", 100)
    with pytest.raises(ValueError, match="limit of 100"):
        read(text + text.splitlines(keepends=True)[-1] * 100)
