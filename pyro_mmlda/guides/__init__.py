"""Pyro programs that approximate the posterior."""
