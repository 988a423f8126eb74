import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import torch

from pyro_mmlda import Concept, Priors, TokensPerRow, load
from pyro_mmlda.estimators import storage

SAVED = Path(__file__).parent / "saved"


def test_a_loaded_model_is_the_saved_one(fitted, planted, tmp_path):
    fitted.save(tmp_path / "model")
    loaded, X = load(tmp_path / "model"), planted.X
    assert loaded.concepts == fitted.concepts
    pd.testing.assert_frame_equal(loaded.history_, fitted.history_)
    np.testing.assert_array_equal(loaded.transform(X), fitted.transform(X))
    np.testing.assert_array_equal(
        loaded.predict_modality(X, "m0"), fitted.predict_modality(X, "m0")
    )
    np.testing.assert_array_equal(loaded.sample(3)["m1"], fitted.sample(3)["m1"])
    np.testing.assert_array_equal(loaded.category_sizes_["c0"], fitted.category_sizes_["c0"])


def test_options_survive_and_a_new_process_agrees(deep, X, tmp_path):
    options = {
        "weights": TokensPerRow({"m0": 50}),
        "priors": Priors(beta={"m1": 0.5}),
        "likelihoods": {"m1": "product", "m2": "gaussian"},
        "random_state": np.random.default_rng(0),
        "device": torch.device("cpu"),
    }
    concepts = {"type": Concept(np.int64(3), ["m0", "m1"]), "value": Concept(2, ["m1", "m2"])}
    fit = deep(concepts, **options).fit(X)
    fit.set_params(likelihoods="mixture").save(tmp_path / "model")
    assert load(tmp_path / "model").priors == options["priors"]
    np.savez(tmp_path / "X.npz", **X)
    script = (
        "import numpy as np, pyro_mmlda\n"
        "np.save('theta', pyro_mmlda.load('model').transform(dict(np.load('X.npz'))))"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    np.testing.assert_array_equal(np.load(tmp_path / "theta.npy"), fit.transform(X))


@pytest.mark.parametrize("path", sorted(SAVED.glob("*.safetensors")), ids=lambda path: path.stem)
def test_models_of_every_released_format_open(path):
    expected = json.loads(path.with_suffix(".json").read_text())
    fit, X = load(path), expected.pop("X")
    readings = {
        "embed": lambda: fit.embed(X),
        "transform": lambda: fit.transform(X),
        "components": lambda: fit.components_["m1"],
    }
    for name, values in expected.items():
        np.testing.assert_allclose(readings[name](), values, atol=1e-4)


def test_a_failed_save_leaves_the_earlier_file_whole(fitted, tmp_path, monkeypatch):
    def disk_full(_):
        raise OSError("No space left on device")

    (tmp_path / "model").write_bytes(b"earlier")
    monkeypatch.setattr(os, "fsync", disk_full)
    with pytest.raises(OSError, match="No space"):
        fitted.save(tmp_path / "model")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"earlier"]


def test_other_files_are_refused(deep, fit_of, tmp_path, monkeypatch):
    path = tmp_path / "model"
    fit_of(deep).save(path)
    whole = path.read_bytes()
    torch.save({"a": 1}, path)
    foreign = safetensors.torch.save({"a": torch.ones(1)})
    unknown_class = whole.replace(b"Training", b"os.popen")
    for content in path.read_bytes(), whole[:-9], foreign, unknown_class:
        path.write_bytes(content)
        with pytest.raises(ValueError, match="not a whole pyro_mmlda model"):
            load(path)
    path.write_bytes(whole)
    monkeypatch.setattr(storage, "FORMAT_VERSION", 0)
    with pytest.raises(ValueError, match="Upgrade pyro_mmlda"):
        load(path)
