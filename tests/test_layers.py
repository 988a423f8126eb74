import ast
import pydoc
import subprocess
import sys
from pathlib import Path

import pytest

import pyro_mmlda

LAYERS = [
    {"data", "datasets", "io", "version"},
    {"distributions", "kernels", "runtime"},
    {"models", "guides", "cca"},
    {"start", "svi", "mcmc", "growth", "posterior", "novelty", "online"},
    {"engines"},
    {"analysis"},
    {"estimators"},
    {"cli"},
]
HEIGHT = {folder: height for height, layer in enumerate(LAYERS) for folder in layer}


def imported_folders(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names:
                package, *inside = f"{prefix}{alias.name}".split(".")
                if package == "pyro_mmlda":
                    yield inside[0] if inside else package


def test_imports_point_down():
    root = Path(pyro_mmlda.__file__).parent
    assert {path.parent.name for path in root.glob("*/__init__.py")} == set(HEIGHT) - {"version"}
    for folder, height in HEIGHT.items():
        for path in (root / folder).rglob("*.py"):
            for imported in imported_folders(path):
                # The package's own names are the estimators' layer.
                assert HEIGHT.get(imported, HEIGHT["estimators"]) <= height, (path, imported)


def test_every_name_is_there_without_arviz_and_matplotlib():
    script = """
import sys, pyro_mmlda
assert pyro_mmlda.__version__ and not hasattr(pyro_mmlda, "__wrapped__")
assert "numpy" not in sys.modules
assert pyro_mmlda.models.deep and pyro_mmlda.cca.GCCAModel and pyro_mmlda.datasets.make_planted
from pyro_mmlda import *
assert DeepMMLDA and plots.plot_links
assert not {"arviz", "matplotlib"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_help_lists_the_public_names_and_no_other_is_found():
    text = pydoc.render_doc(pyro_mmlda, renderer=pydoc.plaintext)
    assert "class GibbsMMLDA" in text and "write_report(fit" in text
    assert {*pyro_mmlda.__all__, "__version__"} <= set(dir(pyro_mmlda))
    for name in "DeepMMLD", "data.nothing":
        with pytest.raises(AttributeError, match=f"no attribute '{name}'"):
            getattr(pyro_mmlda, name)
