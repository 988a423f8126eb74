"""Every option with every format is obeyed or refused, and every bad path is named."""

import numpy as np
import pandas as pd
import pytest
import scipy.io
from scipy import sparse

from pyro_mmlda import read_matrix, read_modalities
from pyro_mmlda.data.matrices import dense

STORED = np.array([[5, 0, 2], [1, 3, 3]])
LDAC = "2 0:5 2:2\n3 0:1 1:3 2:3\n"
WRITERS = {
    "a.csv": lambda path: np.savetxt(path, STORED, "%d", ";"),
    "a.ldac": lambda path: path.write_text(LDAC),
    "ldac.txt": lambda path: path.write_text(LDAC),
    "a.svm": lambda path: path.write_text("1 1:5 3:2\n0 1:1 2:3 3:3\n"),
    "docword.txt": lambda path: path.write_text("2\n3\n5\n1 1 5\n1 3 2\n2 1 1\n2 2 3\n2 3 3\n"),
    "a.xlsx": lambda path: pd.DataFrame(STORED).to_excel(path, header=False, index=False),
    "a.npy": lambda path: np.save(path, STORED),
    "dense.npz": lambda path: np.savez(path, STORED),
    "sparse.npz": lambda path: sparse.save_npz(path, sparse.csr_array(STORED)),
    "dense.mtx": lambda path: scipy.io.mmwrite(path, STORED),
    "sparse.mtx": lambda path: scipy.io.mmwrite(path, sparse.coo_array(STORED)),
    "a.mat": lambda path: scipy.io.savemat(path, {"counts": STORED}),
}


@pytest.fixture(params=WRITERS)
def path(request, tmp_path):
    WRITERS[request.param](tmp_path / request.param)
    return tmp_path / request.param


@pytest.mark.parametrize(("samples", "expected"), [("rows", STORED), ("columns", STORED.T)])
def test_samples_and_n_features_describe_the_result(path, samples, expected):
    matrix = read_matrix(path, samples=samples, n_features=expected.shape[1])
    np.testing.assert_array_equal(dense(matrix), expected)
    assert type(matrix) is type(read_matrix(path))
    with pytest.raises(ValueError, match=rf"{path.name}: .*(features, not 1|only 1)"):
        read_matrix(path, samples=samples, n_features=1)


@pytest.mark.parametrize(
    ("option", "value", "takers"),
    [
        ("header", False, ["a.csv", "a.xlsx"]),
        ("row_names", False, ["a.csv", "a.xlsx"]),
        ("decimal", ",", ["a.csv", "a.xlsx"]),
        ("encoding", "cp932", ["a.csv", "a.ldac", "ldac.txt", "a.svm", "docword.txt"]),
        ("sheet", "Sheet1", ["a.xlsx"]),
        ("zero_based", False, ["a.svm"]),
    ],
)
def test_an_option_is_refused_for_the_formats_that_have_no_use_for_it(path, option, value, takers):
    if path.name in takers:
        np.testing.assert_array_equal(dense(read_matrix(path, **{option: value})), STORED)
    else:
        with pytest.raises(ValueError, match=f"{path.name}: {option}=.* has no meaning"):
            read_matrix(path, **{option: value})


@pytest.mark.parametrize(
    ("option", "value"),
    [("header", 0), ("row_names", "no"), ("decimal", ""), ("samples", "cols"), ("n_features", 0)],
)
def test_a_value_that_means_nothing_is_refused(path, option, value):
    with pytest.raises(ValueError, match=f"{option}.*{value!r}"):
        read_matrix(path, **{option: value})


def test_every_matrix_of_an_archive_is_turned(tmp_path):
    np.savez(path := tmp_path / "all.npz", image=STORED, words=STORED[:1])
    turned = {"image": STORED.T, "words": STORED[:1].T}
    np.testing.assert_equal(read_modalities(path, samples="columns"), turned)
    np.savez(path, video=np.ones((2, 3, 4)))
    with pytest.raises(ValueError, match="needs two axes"):
        read_modalities(path, samples="columns")


def test_turned_text_keeps_its_names_and_its_missing_samples(tmp_path):
    (path := tmp_path / "a.csv").write_text("gene,c1,c2,c3\nCD4,5,NA,2\nCD8,1,,3\n")
    expected = pd.DataFrame([[5, 1], [np.nan] * 2, [2, 3]], ["c1", "c2", "c3"], ["CD4", "CD8"])
    pd.testing.assert_frame_equal(read_matrix(path, samples="columns"), expected)


def test_a_sample_in_turned_text_may_be_partly_missing(tmp_path):
    (path := tmp_path / "a.csv").write_text("5,NA,2\n" * 50 + "5,1,")
    found = read_matrix(path, samples="columns")
    np.testing.assert_array_equal(found[:, -2:], [[5, 5], [np.nan, 1], [2, np.nan]])


def test_naming_utf_8_still_allows_a_byte_order_mark(tmp_path):
    (path := tmp_path / "a.csv").write_text("cup,pen\n5,1\n", "utf-8-sig")
    assert list(read_matrix(path, encoding="UTF8")) == ["cup", "pen"]


@pytest.mark.parametrize("read", [read_matrix, read_modalities])
def test_a_bad_path_is_named_with_its_cause(path, read):
    path.write_bytes(bytes(range(256)))
    with pytest.raises(ValueError, match=f"{path.name}: "):
        read(path)
    path.write_bytes(b"")
    with pytest.raises(ValueError, match=f"{path.name}: It is empty"):
        read(path)
    path.unlink()
    with pytest.raises(FileNotFoundError, match=path.name):
        read(path)
    path.mkdir()
    with pytest.raises(ValueError, match=f"{path.name}: It is a folder"):
        read(path)
