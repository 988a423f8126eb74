import numpy as np
import pytest
from scipy import sparse

from pyro_mmlda import Concept, DeepMMLDA, Training, load
from pyro_mmlda.data.sample import SampleSize
from pyro_mmlda.datasets import make_planted
from pyro_mmlda.posterior import information
from pyro_mmlda.start import memberships

WIDTH = 20_000


@pytest.mark.parametrize("kind", ["classes", "parts"])
def test_unused_columns_hardly_change_a_fit_and_can_be_learnt_later(kind, tmp_path):
    counts = make_planted(200, 3, 3, n_features=30, random_state=0).X["m0"].to_numpy()
    narrow = sparse.coo_array(counts[:, counts.any(0)])
    places = np.sort(np.random.default_rng(0).choice(WIDTH - 1, narrow.shape[1], replace=False))
    wide = sparse.csr_array((narrow.data, (narrow.row, places[narrow.col])), (200, WIDTH))
    options = {"training": Training(20, early_stopping=False), "random_state": 0}
    alone, among = (
        DeepMMLDA({"c": Concept(3, ["x"], kind=kind)}, **options).fit(X, validation=X[:20])
        for X in (narrow.tocsr(), wide)
    )
    np.testing.assert_allclose(among.transform(wide), alone.transform(narrow), atol=0.01)
    phi = among.components_["x"]
    np.testing.assert_allclose(phi[:, places], alone.components_["x"], rtol=0.01)
    assert phi.min() > 0

    among.save(tmp_path / "model")
    later = wide[:20].tolil()
    later[:, -1] = 10
    learnt = load(tmp_path / "model").partial_fit(later.tocsr())
    assert learnt.components_["x"][:, -1].max() > 0.005
    assert (learnt.predict(wide) == among.predict(wide)).mean() > 0.95


@pytest.fixture(scope="module")
def counts():
    return make_planted(60, 3, 3, n_features=30, random_state=0).X["m0"].to_numpy()


def widened(counts, width):
    return sparse.csr_array(np.pad(counts, [(0, 0), (0, width - counts.shape[1])]))


def fitted(X):
    return DeepMMLDA(3, training=Training(5, early_stopping=False), random_state=0).fit(X)


def test_dense_rows_give_the_fit_of_sparse_ones(counts):
    wide = widened(counts, 2500)
    found, expected = (fitted(X).components_["x"] for X in (wide.toarray(), wide))
    np.testing.assert_allclose(found, expected, rtol=1e-3)


def test_unused_columns_do_not_slow_later_learning(counts, tmp_path):
    def learnt(width):
        fitted(widened(counts, width)).save(tmp_path / "model")
        later = widened(counts + 20 * (np.arange(30) == 0), width)
        return load(tmp_path / "model").partial_fit(later).components_["x"][:, 0]

    np.testing.assert_allclose(learnt(WIDTH), learnt(30), rtol=0.02)


def test_a_matrix_that_may_be_mapped_is_never_copied_whole(counts, monkeypatch):
    sizes, usual = [], sparse.csr_array.__getitem__

    def noting(matrix, key):
        if isinstance(key, tuple):  # It chooses columns.
            sizes.append(matrix.shape[0])
        return usual(matrix, key)

    monkeypatch.setattr(memberships, "SAMPLE_SIZE", SampleSize(20, 20, 0))
    monkeypatch.setattr(sparse.csr_array, "__getitem__", noting)
    training = Training(1, batch_size=20, early_stopping=False)
    DeepMMLDA(3, training=training, random_state=0).fit(widened(counts, WIDTH))
    assert max(sizes) < len(counts)


def test_draws_give_unused_columns_as_little_as_the_fit_does(counts, monkeypatch):
    monkeypatch.setattr(information, "_LEAST_ROWS", 50)
    fit = fitted(wide := widened(counts, WIDTH))
    drawn = fit.to_arviz(wide[:2], groups=["posterior"], n_draws=10).posterior["phi_x"].values
    expected = fit.components_["x"][:, 30:].sum(1).mean()
    assert drawn[..., 30:].sum(-1).mean() == pytest.approx(expected, rel=0.5)
