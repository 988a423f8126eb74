"""Pyro programs that generate the data."""
