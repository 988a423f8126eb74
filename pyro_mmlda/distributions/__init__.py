"""Distributions that are quicker than the stock ones, and score sparse counts."""

from pyro_mmlda.distributions.multinomial import MixtureMultinomial, ProductMultinomial
from pyro_mmlda.distributions.normal import DiagonalNormal

__all__ = ["DiagonalNormal", "MixtureMultinomial", "ProductMultinomial"]
