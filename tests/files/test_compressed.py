"""Compressed text reads like the text, and is held to the limits as it is unpacked."""

import bz2
import gzip
import io
import lzma
import tracemalloc
import zipfile

import pandas as pd
import pytest

from pyro_mmlda import read_matrix
from pyro_mmlda.io.readers import limits

MARKET = b"%%MatrixMarket matrix coordinate real general\n1 2 1\n1 2 7\n"


def zipped(content, names=("data/", "data/words.csv", "__MACOSX/data/._words.csv")):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name in names:
            archive.writestr(name, content)
    return buffer.getvalue()


PACKERS = {".gz": gzip.compress, ".BZ2": bz2.compress, ".xz": lzma.compress, ".zip": zipped}


@pytest.mark.parametrize("suffix", PACKERS)
def test_a_table_reads_as_it_does_unpacked_and_is_refused_when_cut_short(tmp_path, suffix):
    text = "台所\r\n\r\n場面;皿;pen\r\ns1;3;0,5\r\ns2;;4\r\n"
    (path := tmp_path / f"a.csv{suffix}").write_bytes(PACKERS[suffix](text.encode("cp932")))
    expected = pd.DataFrame({"皿": [3, None], "pen": [0.5, 4]}, ["s1", "s2"])
    pd.testing.assert_frame_equal(read_matrix(path, encoding="cp932"), expected)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ValueError, match=f"{path.name}: .*damaged"):
        read_matrix(path, encoding="cp932")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.ldac", b"1 1:7\n"),
        ("train", b"-1 2:7\n"),
        ("docword.txt", b"1\n2\n1\n1 2 7\n"),
        ("a.mtx", MARKET),
    ],
)
def test_sparse_text_may_be_compressed_too(tmp_path, name, content):
    (path := tmp_path / f"{name}.bz2").write_bytes(bz2.compress(content))
    assert read_matrix(path).toarray().tolist() == [[0, 7]]


@pytest.mark.parametrize(
    ("name", "content", "complaint"),
    [
        ("a.zip", zipped(b"5,1\n", ["a.csv", "b.csv"]), "2 files, not one"),
        ("a.npy.gz", gzip.compress(b"\x93NUMPY"), "Unpack it first"),
        ("a.tar.gz", gzip.compress(b"a.csv".ljust(512, b"\0")), "binary file"),
    ],
    ids=["several", "array", "tar"],
)
def test_other_contents_are_refused(tmp_path, name, content, complaint):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=f"{name}: .*{complaint}"):
        read_matrix(tmp_path / name)


@pytest.mark.parametrize(
    ("limit", "unit"),
    [("MAX_VALUES", b"5,0,0,1\n"), ("MAX_UNPACKED", b"5,0,0,1\n"), ("MAX_LINE", b"5,0,0,1,")],
)
def test_a_limit_stops_the_unpacking_before_memory_is_taken(tmp_path, monkeypatch, limit, unit):
    (path := tmp_path / "a.csv.gz").write_bytes(gzip.compress(unit * 125_000) * 100)
    monkeypatch.setattr(limits, limit, 1_000_000)
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="limit of 1,000,000"):
            read_matrix(path)
        assert tracemalloc.get_traced_memory()[1] < 20_000_000  # It unpacks to 100 MB.
    finally:
        tracemalloc.stop()


def test_matrix_market_is_read_no_further_than_it_declares(tmp_path):
    content = gzip.compress(MARKET) + gzip.compress(b"1 2 7\n" * 200_000) * 100
    (path := tmp_path / "a.mtx.gz").write_bytes(content)
    with pytest.raises(ValueError, match="longer than the 1 entries"):
        read_matrix(path)
