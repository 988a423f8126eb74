"""Positions on a floor, around known places."""

from typing import Literal

import numpy as np
import pandas as pd

from pyro_mmlda.data.checks import check_name, positive_integer
from pyro_mmlda.data.structure import Concept
from pyro_mmlda.datasets.dataset import Dataset

_CENTRES = {
    "grid": 4.0 * np.indices((3, 3)).reshape(2, -1).T,
    "ring": 6.0 * np.array([(np.cos(a), np.sin(a)) for a in np.arange(9) * 2 * np.pi / 9]),
    "corridor": np.array([(0.0, 0.0), (-4, 2.5), (4, 2.5), (-4, -2.5), (4, -2.5)]),
}
_ROOM_SPREAD, _CORRIDOR_SPREAD = (0.5, 0.5), (4.0, 0.25)


def make_places(
    layout: Literal["grid", "ring", "corridor"] = "grid",
    n_rows: int = 900,
    *,
    random_state: int = 0,
) -> Dataset:
    """Simulate positions on a floor, around some places.

    Args:
        layout: Nine places on a "grid" or a "ring", or four rooms beside a slanted "corridor".
        n_rows: The number of positions.
        random_state: The seed.

    Returns:
        A `Dataset` whose one modality, "position", needs `likelihoods="gaussian"`.

    >>> make_places("ring", 90).X["position"].shape
    (90, 2)
    """
    check_name("layout", layout, _CENTRES)
    rng, centres = np.random.default_rng(random_state), _CENTRES[layout]
    places = rng.permutation(positive_integer("n_rows", n_rows)) % len(centres)
    is_long = (places == 0)[:, None] & (layout == "corridor")
    points = rng.normal(centres[places], np.where(is_long, _CORRIDOR_SPREAD, _ROOM_SPREAD))
    if layout == "corridor":
        points = points @ np.array([[0.8, 0.6], [-0.6, 0.8]])
    X = {"position": pd.DataFrame(points, columns=["x", "y"])}
    concepts = {"place": Concept(len(centres), ["position"])}
    return Dataset(X, concepts, None, pd.DataFrame({"place": places}))
