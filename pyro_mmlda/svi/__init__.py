"""Stochastic variational inference for any model and guide that take a batch."""
