import ast
import subprocess
import sys
from pathlib import Path

import pyro_mmlda

LAYERS = [
    {"data", "datasets", "io"},
    {"distributions", "kernels"},
    {"models", "guides", "cca"},
    {"inference"},
    {"analysis"},
    {"estimators"},
    {"cli"},
]
HEIGHT = {folder: height for height, layer in enumerate(LAYERS) for folder in layer}


def test_imports_point_down():
    root = Path(pyro_mmlda.__file__).parent
    for folder, height in HEIGHT.items():
        for path in (root / folder).rglob("*.py"):
            for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
                if isinstance(node, ast.ImportFrom) and node.module.startswith("pyro_mmlda."):
                    assert HEIGHT.get(node.module.split(".")[1], 0) <= height, (path, node.module)


def test_arviz_and_matplotlib_are_imported_only_when_used():
    script = "import sys, pyro_mmlda; assert not {'arviz', 'matplotlib'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
