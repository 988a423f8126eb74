import ast
import re
import sys
import tomllib
from pathlib import Path

import pytest

from pyro_mmlda import read_matrix

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
DISTRIBUTIONS = {"pyro": "pyro-ppl", "sklearn": "scikit-learn"}
EXTRAS = ["excel", "matlab", "single-cell"]


def names(requirements):
    return {re.match(r"[\w-]+", line)[0] for line in requirements}


def imported_packages(nodes_of):
    packages = set()
    for path in (ROOT / "pyro_mmlda").rglob("*.py"):
        for node in nodes_of(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                packages |= {alias.name.split(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                packages.add(node.module.split(".")[0])
    packages -= {*sys.stdlib_module_names, "pyro_mmlda"}
    return {DISTRIBUTIONS.get(name, name) for name in packages}


def test_the_declared_dependencies_are_the_imported_ones():
    required, extras = names(PROJECT["dependencies"]), PROJECT["optional-dependencies"]
    optional = names(line for extra in EXTRAS for line in extras[extra])
    assert imported_packages(ast.walk) == required | optional
    assert imported_packages(lambda module: module.body) <= required
    assert f"pyro-mmlda[{','.join(EXTRAS)}]" in extras["test"]


@pytest.mark.parametrize(
    ("name", "library", "extra"),
    [
        ("a.xlsx", "openpyxl", "excel"),
        ("a.mat", "h5py", "matlab"),
        ("a.h5ad", "anndata", "single-cell"),
        ("a.h5mu", "mudata", "single-cell"),
    ],
)
def test_an_absent_library_is_named_with_its_extra(tmp_path, monkeypatch, name, library, extra):
    assert library in names(PROJECT["optional-dependencies"][extra])
    (tmp_path / name).write_bytes(b"MATLAB 7.3 MAT-file".ljust(124) + b"\0\2IM")
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(ImportError, match=rf"{name}: .*needs {library}.*pyro-mmlda\[{extra}\]"):
        read_matrix(tmp_path / name)
