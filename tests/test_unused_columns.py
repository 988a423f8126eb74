import numpy as np
import pytest
from scipy import sparse

from pyro_mmlda import Concept, DeepMMLDA, Training, load
from pyro_mmlda.datasets import make_planted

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
