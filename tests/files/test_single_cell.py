"""AnnData, MuData and 10x folders keep the names of their cells and genes."""

import gzip

import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.io
from anndata import AnnData, read_h5ad
from mudata import MuData
from scipy import sparse

from pyro_mmlda import (
    GCCA,
    DeepMMLDA,
    MultimodalData,
    Training,
    read_matrix,
    read_modalities,
    topic_coherence,
)
from pyro_mmlda.data.matrices import dense
from pyro_mmlda.io.readers import limits

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning:mudata")

RNG = np.random.default_rng(0)
CELLS = [f"cell{number}" for number in range(40)]
RNA, PROTEIN = (
    pd.DataFrame(RNG.poisson(np.tile(RNG.gamma(1, 2, (2, width)), (20, 1))), CELLS, dtype=float)
    for width in (12, 4)
)
RNA, PROTEIN = RNA.add_prefix("gene"), PROTEIN.add_prefix("CD")


def annotated(frame, form=sparse.csr_matrix):
    adata = AnnData(frame)
    adata.X = form(adata.X)
    return adata


def assert_same(found, expected):
    found, expected = MultimodalData(found), MultimodalData(expected)
    assert list(found.index) == list(expected.index)
    assert list(found.matrices) == list(expected.matrices)
    for name, matrix in expected.matrices.items():
        np.testing.assert_array_equal(dense(found.matrices[name]), matrix)
        np.testing.assert_array_equal(found.observed[name], expected.observed[name])
        assert list(found.columns[name]) == list(expected.columns[name])


@pytest.fixture
def uneven():
    """A MuData whose proteins are in another order and lack three cells, and the same as frames."""
    mdata = MuData({"rna": annotated(RNA), "protein": annotated(PROTEIN[:2:-1], np.array)})
    return mdata, {"rna": RNA, "protein": PROTEIN[3:].reindex(CELLS)}


@pytest.mark.parametrize("form", [np.array, sparse.csr_matrix, sparse.csc_matrix])
def test_anndata_is_a_named_matrix_in_memory_and_in_a_file(tmp_path, form):
    assert_same(adata := annotated(RNA, form), RNA)
    assert_same({"rna": adata[::2, 3:]}, {"rna": RNA.iloc[::2, 3:]})
    adata.write_h5ad(path := tmp_path / "rna.h5ad")
    assert_same(read_modalities(path), {"rna": RNA})
    backed = read_h5ad(path, backed="r")
    for source in adata, read_matrix(path), backed:
        assert_same(source, RNA)
        assert sparse.issparse(MultimodalData(source).matrices["x"]) == (form is not np.array)
    backed.file.close()


def test_mudata_matches_cells_by_name_and_marks_the_absent_ones(uneven, tmp_path):
    mdata, frames = uneven
    assert_same(mdata, frames)
    masked = MultimodalData(mdata, observed={"protein": np.arange(40) != 5})
    assert np.flatnonzero(~masked.observed["protein"]).tolist() == [0, 1, 2, 5]
    for form in np.array, sparse.csr_matrix:
        mdata["protein"].X = form(mdata["protein"].X)
        mdata.write_h5mu(tmp_path / "a.h5mu")
        assert_same(read_modalities(tmp_path / "a.h5mu"), frames)


@pytest.mark.parametrize(
    "estimator", [DeepMMLDA(2, training=Training(max_epochs=2), random_state=0), GCCA(2)]
)
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_permuted_genes_are_aligned_and_others_are_refused(uneven, estimator):
    mdata, frames = uneven
    fit = estimator.fit(mdata)
    permuted = MuData({"rna": mdata["rna"][:, ::-1].copy(), "protein": mdata["protein"]})
    assert fit.score(permuted) == pytest.approx(fit.score(frames), rel=1e-4)
    with pytest.raises(ValueError, match="labelled 'GENE0', but was 'gene0'"):
        fit.transform({"rna": annotated(RNA.rename(columns=str.upper))})


def test_coherence_aligns_genes():
    components = RNA[:2]
    found = topic_coherence(components, annotated(RNA)[:, ::-1], n_top=4)
    np.testing.assert_allclose(found, topic_coherence(components, RNA, n_top=4))


def test_what_cannot_be_matched_is_refused(uneven):
    mdata, _ = uneven
    with pytest.raises(ValueError, match="Row 0 is labelled 'cell39' in modality 'b'"):
        MultimodalData({"a": mdata["rna"], "b": mdata["rna"][::-1]})
    with pytest.raises(ValueError, match=r"not MuData\. Pass one of its modalities"):
        MultimodalData({"all": mdata})
    with pytest.raises(ValueError, match="has no X"):
        MultimodalData(AnnData(shape=(3, 2)))
    mdata["protein"].obs_names = mdata["protein"].obs_names.str.upper()
    with pytest.raises(ValueError, match=r"'protein' .*update\(\)"):
        MultimodalData(mdata)


def test_a_file_is_held_to_the_limit(uneven, tmp_path, monkeypatch):
    uneven[0].write_h5mu(tmp_path / "a.h5mu")
    annotated(RNA).write_h5ad(tmp_path / "a.h5ad")
    monkeypatch.setattr(limits, "MAX_VALUES", 100)
    for path in tmp_path.iterdir():
        with pytest.raises(ValueError, match=f"{path.name}: .*limit of 100"):
            read_modalities(path)


def test_a_sparse_shape_is_checked_before_anndata_makes_room_for_it(tmp_path):
    annotated(RNA).write_h5ad(path := tmp_path / "a.h5ad")
    with h5py.File(path, "a") as file:
        file["X"].attrs["shape"] = 10**12, 12
    with pytest.raises(ValueError, match="beyond the limit"):
        read_matrix(path)


def write_10x(folder, counts, features, name, prefix=""):
    scipy.io.mmwrite(folder / f"{prefix}matrix.mtx", sparse.coo_array(counts.T.astype(int)))
    (folder / f"{prefix}barcodes.tsv").write_text("\n".join([*CELLS, ""]))
    (folder / f"{prefix}{name}").write_text("\n".join([*features, ""]))


def test_a_10x_folder_gives_each_type_of_feature(tmp_path):
    features = [f"id{name}\t{name}\tGene Expression" for name in RNA]
    features += [f"id{name}\t{name}\tAntibody Capture" for name in PROTEIN]
    write_10x(tmp_path, RNA.join(PROTEIN), features, "features.tsv", "GSM1_")
    for path in list(tmp_path.iterdir()):
        path.with_name(f"{path.name}.gz").write_bytes(gzip.compress(path.read_bytes()))
        path.unlink()
    assert_same(read_modalities(tmp_path), {"Gene Expression": RNA, "Antibody Capture": PROTEIN})
    with pytest.raises(ValueError, match="read_modalities"):
        read_matrix(tmp_path)


def test_an_older_10x_folder_with_repeated_symbols(tmp_path):
    write_10x(tmp_path, PROTEIN, ["1\tNA", "2\tCD4", "3\tNA", "4\tNA"], "genes.tsv")
    assert_same(read_matrix(tmp_path), PROTEIN.set_axis(["NA", "CD4", "NA-1", "NA-2"], axis=1))
    (tmp_path / "barcodes.tsv").write_text("\n".join(CELLS[1:]))
    with pytest.raises(ValueError, match=r"barcodes\.tsv has fewer lines than the 40"):
        read_matrix(tmp_path)
    (tmp_path / "barcodes.tsv").unlink()
    with pytest.raises(ValueError, match=r"needs one barcodes\.tsv"):
        read_matrix(tmp_path)
