"""Distributions that score dense or sparse counts."""

from pyro_mmlda.distributions.multinomial import MixtureMultinomial, ProductMultinomial

__all__ = ["MixtureMultinomial", "ProductMultinomial"]
