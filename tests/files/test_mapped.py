import os
import re

import numpy as np
import pytest

from pyro_mmlda import open_mapped, save_mapped

COUNTS = np.random.default_rng(0).poisson(1.0, (6, 4))
ARRAYS = ["data.npy", "indices.npy", "indptr.npy", "shape.npy"]


@pytest.fixture
def folder(tmp_path):
    save_mapped(tmp_path / "corpus", COUNTS)
    return tmp_path / "corpus"


def refusal(folder, cause):
    return pytest.raises(ValueError, match=f"{re.escape(str(folder))} is damaged: .*{cause}")


@pytest.mark.parametrize("matrix", [COUNTS, COUNTS > 0, COUNTS.astype(np.float16), 0 * COUNTS])
def test_a_matrix_comes_back_as_it_was(matrix, tmp_path):
    save_mapped(tmp_path / "new" / "corpus", matrix)
    np.testing.assert_array_equal(open_mapped(tmp_path / "new" / "corpus").toarray(), matrix)


@pytest.mark.parametrize("failure", [OSError("No space left on device"), KeyboardInterrupt()])
def test_a_failed_write_leaves_no_folder(failure, tmp_path, monkeypatch):
    def fail(_):
        raise failure

    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(type(failure)):
        save_mapped(tmp_path / "corpus", COUNTS)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ARRAYS)
def test_a_file_that_is_cut_short_garbled_or_absent_is_named(name, folder):
    (folder / "checksums.txt").unlink()
    whole = (folder / name).read_bytes()
    for content in whole[:-1], whole[:40], b"", whole.replace(b"}", b" ", 1):
        (folder / name).write_bytes(content)
        with refusal(folder, name):
            open_mapped(folder)
    (folder / name).unlink()
    with refusal(folder, name):
        open_mapped(folder)


def test_an_overwritten_value_is_noticed(folder):
    np.load(folder / "data.npy", mmap_mode="r+")[3] += 1
    with refusal(folder, "data.npy does not match"):
        open_mapped(folder)


@pytest.mark.parametrize(
    ("name", "spoil", "cause"),
    [
        ("indptr", np.zeros_like, "rows hold 0 of"),
        ("indices", lambda x: x + 0.5, "indices.npy holds float64"),
        ("indices", lambda x: x[:-1], "same size"),
        ("shape", lambda x: x[:1], r"shape is \[6\]"),
    ],
)
def test_a_folder_written_array_by_array_opens_only_if_they_agree(name, spoil, cause, folder):
    (folder / "checksums.txt").unlink()
    np.testing.assert_array_equal(open_mapped(folder).toarray(), COUNTS)
    np.save(folder / f"{name}.npy", spoil(np.load(folder / f"{name}.npy")))
    with refusal(folder, cause):
        open_mapped(folder)
