"""NumPy, SciPy, Matrix Market and MATLAB files."""

import gzip
import itertools
import pickle
import zipfile

import h5py
import numpy as np
import pytest
import scipy.io
from scipy import sparse

from pyro_mmlda import read_matrix, read_modalities
from pyro_mmlda.data.matrices import dense
from pyro_mmlda.io.readers import limits

IMAGE, WORDS = (np.random.default_rng(0).poisson(1.0, (6, width)) for width in (4, 9))
WRITERS = {
    "a.npy": lambda path: np.save(path, IMAGE),
    "dense.npz": lambda path: np.savez_compressed(path, IMAGE),
    "csc.npz": lambda path: sparse.save_npz(path, sparse.csc_array(IMAGE)),
    "coo.npz": lambda path: sparse.save_npz(path, sparse.coo_matrix(IMAGE)),
    "dense.mtx": lambda path: scipy.io.mmwrite(path, IMAGE),
    "sparse.mtx": lambda path: scipy.io.mmwrite(path, sparse.coo_array(IMAGE)),
    "a.mat": lambda path: scipy.io.savemat(path, {"counts": IMAGE, "note": "June"}),
    "hdf5.mat": lambda path: save_7_3(path, {"counts": IMAGE, "note": "June"}),
}
MARKET = "%%MatrixMarket matrix coordinate real general\n"


def cell(*views):
    array = np.empty((1, len(views)), dtype=object)
    for position, view in enumerate(views):
        array[0, position] = view
    return array


def save_7_3(path, variables):
    """In MATLAB's layout: transposed arrays, with the contents of cells under #refs#."""
    numbers = itertools.count()

    def put(name, value):
        kind, value = "double", list(value) if isinstance(value, str) else value
        if sparse.issparse(value):
            item = file.create_group(name)
            item.attrs["MATLAB_sparse"] = np.uint64(value.shape[0])
            item["jc"] = value.indptr.astype(np.uint64)
            if value.nnz:
                item["data"], item["ir"] = value.data, value.indices.astype(np.uint64)
        else:
            array = np.atleast_2d(value)
            if array.dtype == object:
                parts = [put(f"#refs#/{next(numbers)}", part) for part in array.flat]
                kind, array = "cell", np.array([parts], h5py.ref_dtype)
            elif array.dtype.kind == "U":
                kind, array = "char", array.view(np.uint32).astype(np.uint16)
            elif array.dtype == bool:
                kind, array = "logical", array.astype(np.uint8)
            item = file.create_dataset(name, data=array.T)
        item.attrs["MATLAB_class"] = np.bytes_(kind)
        return item.ref

    with h5py.File(path, "w", userblock_size=512) as file:
        for name, value in variables.items():
            put(name, value)
    with path.open("r+b") as raw:
        raw.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\0\2IM")


@pytest.mark.parametrize("name", WRITERS)
def test_each_format_reads_whole_and_is_refused_when_cut_short(tmp_path, name):
    WRITERS[name](path := tmp_path / name)
    np.testing.assert_array_equal(dense(matrix := read_matrix(path)), IMAGE)
    assert isinstance(matrix, sparse.csr_array) == (name in ("csc.npz", "coo.npz", "sparse.mtx"))
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    with pytest.raises(ValueError, match=f"{name}: "):
        read_matrix(path)


def test_compressed_matrix_market_stays_sparse(tmp_path):
    (path := tmp_path / "a.mtx.gz").write_bytes(gzip.compress(f"{MARKET}2 2 1\n2 1 7\n".encode()))
    assert read_matrix(path).toarray().tolist() == [[0, 0], [7, 0]]


def test_matrix_market_values_are_never_cut_short(tmp_path):
    text = MARKET.replace("real", "integer") + "% made in June, by R\n1 2 2\n1 1 2.5\n1 2 1e+05\n"
    (path := tmp_path / "a.mtx").write_text(text)
    assert read_matrix(path).toarray().tolist() == [[2.5, 100_000]]
    path.write_text(text.replace("2.5", "2,5"))
    with pytest.raises(ValueError, match="Line 4 has ','"):
        read_matrix(path)


@pytest.mark.parametrize(
    ("end", "complaint"),
    [("1.5e-", "It is cut short"), ("1\0\0\0", "Line 3 has"), ("1.5D+02\n", "Line 3 has 'D'")],
)
def test_damaged_matrix_market_is_refused_before_scipy_crashes_on_it(tmp_path, end, complaint):
    (path := tmp_path / "a.mtx").write_text(f"{MARKET}1 1 1\n1 1 {end}")
    with pytest.raises(ValueError, match=complaint):
        read_matrix(path)


def test_an_archive_gives_its_matrices_by_name(tmp_path):
    np.savez(path := tmp_path / "all.npz", image=IMAGE, words=WORDS, labels=np.arange(6))
    np.testing.assert_equal(read_modalities(path), {"image": IMAGE, "words": WORDS})
    with pytest.raises(ValueError, match="read_modalities"):
        read_matrix(path)


@pytest.mark.parametrize(("name", "save"), [("a.npy", np.save), ("a.npz", np.savez)])
def test_pickles_are_refused(tmp_path, name, save):
    save(tmp_path / name, cell(IMAGE, WORDS))
    with pytest.raises(ValueError, match="It holds pickled"):
        read_matrix(tmp_path / name)


def test_a_declared_size_past_the_limit_is_refused(tmp_path):
    with (tmp_path / "a.npy").open("wb") as file:
        header = {"descr": "<f8", "fortran_order": False, "shape": (10**6, 10**6)}
        np.lib.format.write_array_header_1_0(file, header)
    with zipfile.ZipFile(tmp_path / "dense.npz", "w") as archive:
        archive.write(tmp_path / "a.npy", "a.npy")
    sparse.save_npz(tmp_path / "tall.npz", sparse.coo_array((10**11, 2)))
    scipy.io.savemat(tmp_path / "tall.mat", {"X": cell(sparse.csc_array((10**9, 2)))})
    (tmp_path / "tall.mtx").write_text(f"{MARKET}{10**11} 2 0\n")
    (tmp_path / "full.mtx").write_text(f"{MARKET}{10**6} {10**6} {10**11}\n")
    for path in tmp_path.iterdir():
        with pytest.raises(ValueError, match=f"{path.name}: .*beyond the limit"):
            read_matrix(path)


def test_a_compressed_cell_array_is_measured_before_it_is_inflated(tmp_path, monkeypatch):
    scipy.io.savemat(
        path := tmp_path / "a.mat", {"X": cell(np.zeros((90, 90)))}, do_compression=True
    )
    monkeypatch.setattr(limits, "MAX_VALUES", 8000)
    with pytest.raises(ValueError, match="beyond the limit"):
        read_modalities(path)


def test_a_sparse_index_out_of_range_is_refused(tmp_path):
    parts = {"format": "csr", "shape": (1, 2), "data": [1], "indices": [7], "indptr": [0, 1]}
    np.savez(tmp_path / "a.npz", **parts)
    with pytest.raises(ValueError, match=r"a\.npz: .*indices"):
        read_matrix(tmp_path / "a.npz")


def test_sparse_offsets_that_fall_back_to_0_are_refused(tmp_path):
    parts = {"format": "csc", "shape": (2, 2), "data": [1], "indices": [0], "indptr": [0, 9, 0]}
    np.savez(tmp_path / "a.npz", **parts)
    with pytest.raises(ValueError, match=r"a\.npz: .*(offsets|non-decreasing)"):
        read_matrix(tmp_path / "a.npz")


@pytest.mark.parametrize(
    "content",
    [pickle.dumps(IMAGE), b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", gzip.compress(b"5,1\n", mtime=0)],
)
def test_an_unknown_binary_file_is_called_that(tmp_path, content):
    (tmp_path / "a.dat").write_bytes(content)
    with pytest.raises(ValueError, match=r"a\.dat: It is a binary file of an unknown format"):
        read_matrix(tmp_path / "a.dat")


@pytest.mark.parametrize("turn", [np.asarray, np.transpose])
def test_matlab_views_stored_either_way_round(tmp_path, turn):
    views = cell(turn(IMAGE), sparse.csc_array(turn(WORDS)))
    others = {"truth": cell(np.arange(6), np.arange(6)), "names": cell("image", "words")}
    scipy.io.savemat(tmp_path / "a.mat", {"X": views} | others)
    found = read_modalities(tmp_path / "a.mat")
    assert sparse.issparse(found["X2"])
    np.testing.assert_equal({n: dense(x) for n, x in found.items()}, {"X1": IMAGE, "X2": WORDS})


def test_matlab_views_of_one_shape_need_labels_or_the_option(tmp_path):
    views = {"X": cell(IMAGE.T, IMAGE.T)}
    scipy.io.savemat(path := tmp_path / "a.mat", views)
    with pytest.raises(ValueError, match="samples='columns'"):
        read_modalities(path)
    np.testing.assert_array_equal(read_modalities(path, samples="columns")["X2"], IMAGE)
    scipy.io.savemat(path, views | {"y": np.arange(6)})
    np.testing.assert_array_equal(read_modalities(path)["X2"], IMAGE)


def test_matlab_views_with_no_shared_length_are_refused(tmp_path):
    scipy.io.savemat(tmp_path / "a.mat", {"X": cell(IMAGE, WORDS[:5])})
    with pytest.raises(ValueError, match="share no number of samples"):
        read_modalities(tmp_path / "a.mat")


@pytest.mark.parametrize(
    "labels",
    [
        cell(np.arange(6), np.arange(6)),
        cell(cell(np.arange(6))),
        cell(*"aabbcc"),
        cell(*[1, 2] * 3),
    ],
    ids=["vectors", "nested", "words", "numbers"],
)
@pytest.mark.parametrize("save", [scipy.io.savemat, save_7_3])
def test_matlab_labels_in_a_cell_array_settle_the_samples(tmp_path, save, labels):
    save(tmp_path / "a.mat", {"X": cell(IMAGE.T, IMAGE.T), "truth": labels})
    np.testing.assert_equal(read_modalities(tmp_path / "a.mat"), {"X1": IMAGE, "X2": IMAGE})


def test_matlab_labels_may_lie_beside_the_views(tmp_path):
    scipy.io.savemat(tmp_path / "a.mat", {"X": cell(IMAGE.T, IMAGE.T, np.arange(6)[:, None])})
    np.testing.assert_equal(read_modalities(tmp_path / "a.mat"), {"X1": IMAGE, "X2": IMAGE})


def test_a_matlab_vocabulary_is_not_taken_for_labels(tmp_path):
    scipy.io.savemat(tmp_path / "a.mat", {"counts": IMAGE, "words": cell(*"abcd")})
    np.testing.assert_array_equal(read_matrix(tmp_path / "a.mat"), IMAGE)


def test_matlab_7_3_reads_like_an_older_file(tmp_path):
    views = cell(IMAGE > 0, sparse.csc_array(WORDS), sparse.csc_array((6, 3)))
    save_7_3(path := tmp_path / "a.mat", {"X": views})
    found = {name: dense(view) for name, view in read_modalities(path).items()}
    np.testing.assert_equal(found, {"X1": IMAGE > 0, "X2": WORDS, "X3": np.zeros((6, 3))})
    save_7_3(path, {"image": IMAGE, "names": np.array([list("cup"), list("pen")])})
    np.testing.assert_equal(read_modalities(path), {"image": IMAGE})


def test_hdf5_is_measured_before_it_is_read(tmp_path):
    save_7_3(path := tmp_path / "a.mat", {"image": IMAGE})
    with h5py.File(path, "a") as file:
        file["elsewhere"] = h5py.ExternalLink(str(tmp_path / "b.mat"), "image")
    with pytest.raises(ValueError, match="'elsewhere' lies in another file"):
        read_matrix(path)
    with h5py.File(path, "a") as file:
        del file["elsewhere"]
        file.create_dataset("#refs#/huge", (10**6, 10**6), float, chunks=(10, 10))
    with pytest.raises(ValueError, match="beyond the limit"):
        read_matrix(path)


@pytest.mark.parametrize("compress", [False, True])
def test_stray_bytes_after_matlab_variables_are_called_that(tmp_path, compress):
    scipy.io.savemat(path := tmp_path / "a.mat", {"image": IMAGE}, do_compression=compress)
    path.write_bytes(path.read_bytes() + b"\xf0" * 64)
    with pytest.raises(ValueError, match="damaged: it ends in 64 stray bytes"):
        read_matrix(path)


def test_no_damaged_byte_of_a_matlab_file_crashes_the_process(tmp_path):
    views = cell(IMAGE[:2, :2], sparse.csc_array(WORDS[:2, :2]))
    scipy.io.savemat(path := tmp_path / "a.mat", {"X": views, "about": {"robot": "HSR"}})
    whole, n_refused = path.read_bytes(), 0
    for place, value in itertools.product(range(128, len(whole), 4), (0, 8, 200)):
        path.write_bytes(whole[:place] + bytes([value]) + whole[place + 1 :])
        try:
            read_modalities(path)
        except ValueError:
            n_refused += 1
    assert n_refused > 100
