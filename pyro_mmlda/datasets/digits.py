"""scikit-learn's handwritten digits as multimodal counts."""

import pandas as pd
import sklearn.datasets

from pyro_mmlda.data.structure import Concept
from pyro_mmlda.datasets.dataset import Dataset


def load_digits() -> Dataset:
    """Return a `Dataset` of 1,797 real digits, with each half of the image as a modality.

    A feature counts the inked pixels in one 4 x 4 block of a 32 x 32 bitmap. The images are E.
    Alpaydin and C. Kaynak's "Optical Recognition of Handwritten Digits" (UCI, 1998).

    >>> {name: half.shape for name, half in load_digits().X.items()}
    {'top': (1797, 32), 'bottom': (1797, 32)}
    """
    ink, digit = sklearn.datasets.load_digits(return_X_y=True, as_frame=True)
    X = {"top": ink.iloc[:, :32].astype(int), "bottom": ink.iloc[:, 32:].astype(int)}
    return Dataset(X, {"digit": Concept(10, list(X))}, None, pd.DataFrame({"digit": digit}))
