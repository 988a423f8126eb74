"""Canonical correlation: the objectives, and the Pyro programs that train encoders on them."""

from pyro_mmlda.cca.model import DCCAModel, GCCAModel, empty_guide
from pyro_mmlda.cca.objectives import dcca_objective, gcca_objective

__all__ = ["DCCAModel", "GCCAModel", "dcca_objective", "empty_guide", "gcca_objective"]
