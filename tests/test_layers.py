import ast
import subprocess
import sys
from pathlib import Path

import pyro_mmlda

LAYERS = [
    {"data", "datasets", "io"},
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
    assert {path.parent.name for path in root.glob("*/__init__.py")} == set(HEIGHT)
    for folder, height in HEIGHT.items():
        for path in (root / folder).rglob("*.py"):
            for imported in imported_folders(path):
                # The package's own names are the estimators' layer.
                assert HEIGHT.get(imported, HEIGHT["estimators"]) <= height, (path, imported)


def test_arviz_and_matplotlib_are_imported_only_when_used():
    script = "import sys, pyro_mmlda; assert not {'arviz', 'matplotlib'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
