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
from pyro_mmlda.io import archive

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


def test_every_class_has_a_model_of_every_released_format():
    classes = {type(load(path)).__name__ for path in SAVED.glob("v1-*.safetensors")}
    assert classes == {"DeepMMLDA", "GibbsMMLDA", "RSBMMLDA", "GCCA", "DCCA", "DGCCA"}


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
    unknown_class = (SAVED / "v1-deep.safetensors").read_bytes().replace(b"Training", b"os.popen")
    for content in path.read_bytes(), whole[:-9], foreign, unknown_class:
        path.write_bytes(content)
        with pytest.raises(ValueError, match="not a whole pyro_mmlda model"):
            load(path)
    path.write_bytes(whole)
    monkeypatch.setattr(archive, "FORMAT_VERSION", 1)
    with pytest.raises(ValueError, match="Upgrade pyro_mmlda"):
        load(path)


def test_any_changed_byte_is_refused(deep, fit_of, tmp_path):
    fit_of(deep).save(path := tmp_path / "model")
    whole = path.read_bytes()
    for place in range(0, len(whole), 97):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :])
        with pytest.raises(ValueError, match=r"model (is not a whole|has format version)"):
            load(path)


def rewrite_format_1(path, change):
    with safetensors.safe_open(SAVED / "v1-deep.safetensors", "pt") as file:
        header = json.loads(file.metadata()["pyro_mmlda"])
    tensors = safetensors.torch.load_file(SAVED / "v1-deep.safetensors")
    change(header["description"]["value"], tensors)
    safetensors.torch.save_file(tensors, path, {"pyro_mmlda": json.dumps(header)})


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda _, tensors: tensors["model.topics.log_scales"].fill_(np.nan), "holds NaN"),
        (lambda header, _: header.pop("class"), "lacks 'class'"),
        (lambda header, _: header["facts"]["value"].pop("seed_"), "lacks 'seed_'"),
        (lambda header, _: header["parameters"]["value"].update(colour=1), "colour"),
        (lambda header, _: header["facts"]["value"].update(schema_=3), "int"),
    ],
)
def test_a_file_without_a_checksum_is_still_checked(change, cause, tmp_path):
    rewrite_format_1(tmp_path / "model", change)
    with pytest.raises(ValueError, match=f"model is not a whole .*{cause}"):
        load(tmp_path / "model")


def test_a_folder_and_a_missing_file_are_called_that(tmp_path):
    with pytest.raises(ValueError, match="is a folder"):
        load(tmp_path)
    with pytest.raises(FileNotFoundError, match="absent"):
        load(tmp_path / "absent")


def test_labels_and_history_take_no_room_in_the_header(deep, X, tmp_path):
    frame = pd.DataFrame(X["m0"], columns=[f"{n}" * 100_000 for n in range(12)])
    deep(3).fit(frame).save(tmp_path / "model")
    assert int.from_bytes((tmp_path / "model").read_bytes()[:8], "little") < 5000
    assert load(tmp_path / "model").schema_.columns["x"] == list(frame.columns)


def test_a_damaged_checkpoint_is_refused_by_name(deep, X, tmp_path):
    deep(3).fit(X, checkpoint=(path := tmp_path / "state"))
    whole = path.read_bytes()
    for content in b"", whole[: len(whole) // 2], whole[:-4] + b"1234":
        path.write_bytes(content)
        with pytest.raises(ValueError, match=r"state is not a whole .* checkpoint.*start afresh"):
            deep(3).fit(X, checkpoint=path)


@pytest.mark.parametrize("path", sorted(SAVED.glob("v1-*.safetensors")), ids=lambda path: path.stem)
def test_a_migrated_model_can_learn_more_and_be_saved_again(path, tmp_path):
    fit, X = load(path), json.loads(path.with_suffix(".json").read_text())["X"]
    if hasattr(fit, "partial_fit"):
        fit.partial_fit(X)
    fit.save(tmp_path / "model")
    np.testing.assert_equal(load(tmp_path / "model").transform(X), fit.transform(X))


def test_a_migrated_model_reports_the_priors_that_it_uses():
    priors = load(SAVED / "v1-rsb-priors.safetensors").priors_
    assert priors.anchor == {"m0": 1, "m1": 0, "m2": 0.2}
    assert priors.alpha == 0.5
