import pytest

from pyro_mmlda import read_matrix


@pytest.fixture
def read(tmp_path):
    """Saves some text and reads it."""

    def read(text, **options):
        (tmp_path / "counts.txt").write_bytes(text.encode())
        return read_matrix(tmp_path / "counts.txt", **options)

    return read
