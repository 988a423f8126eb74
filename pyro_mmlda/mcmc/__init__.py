"""Gibbs sampling and NUTS."""
