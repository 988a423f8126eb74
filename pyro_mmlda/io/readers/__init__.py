"""Matrices from the files that researchers keep them in."""

from pyro_mmlda.io.readers.reading import read_matrix, read_modalities

__all__ = ["read_matrix", "read_modalities"]
