"""Matrices from the files that researchers keep them in."""

from pyro_mmlda.data.readers.formats import read_matrix, read_modalities

__all__ = ["read_matrix", "read_modalities"]
