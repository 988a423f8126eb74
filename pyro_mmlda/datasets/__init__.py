"""Built-in data that needs no download."""

from pyro_mmlda.datasets.dataset import Dataset
from pyro_mmlda.datasets.digits import load_digits
from pyro_mmlda.datasets.places import make_places
from pyro_mmlda.datasets.planted import make_planted, make_tree
from pyro_mmlda.datasets.smart_house import make_smart_house

__all__ = ["Dataset", "load_digits", "make_places", "make_planted", "make_smart_house", "make_tree"]
