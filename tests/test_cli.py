import contextlib
import io
import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.io
from scipy import sparse

from pyro_mmlda import load, matched_accuracy
from pyro_mmlda.cli.main import main

KINDS = np.arange(30) % 3
COUNTS = np.random.default_rng(0).poisson(0.2 + 9 * np.eye(3)[KINDS], (2, 30, 3))
FIT = "fit --concept object 3 image.txt --concept =motion 3 angles=joints.csv"


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    with contextlib.chdir(tmp_path_factory.mktemp("fitted")):
        np.savetxt("image.txt", COUNTS[0], "%d", "\t", "\r\n")
        np.save("image.npy", COUNTS[0])
        names = ["=1+1", "台所", *(f"s{n}" for n in range(28))]
        pd.DataFrame(COUNTS[1], names, ["up", "down", "turn"]).to_csv("joints.csv")
        assert main(FIT.split()) == 0
        return Path.cwd()


@pytest.fixture
def folder(fitted, tmp_path, monkeypatch):
    shutil.copytree(fitted, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_fit_writes_a_model_its_assignments_and_a_report(folder):
    table = pd.read_csv("results/assignments.csv")
    assert list(table) == ["row", "topic", "object", "'=motion"]
    assert list(table["row"][:3]) == ["'=1+1", "台所", "s0"]
    assert [matched_accuracy(KINDS, table[column]) for column in table.columns[1:]] == [1, 1, 1]
    X = {"image": COUNTS[0], "angles": COUNTS[1]}
    assert list(load("results/model.safetensors").predict(X, "object")) == list(table["object"])
    assert "turn, " in Path("results/report.html").read_text(encoding="utf-8")


def test_predict_repeats_the_fit_and_overwrites_only_when_asked(folder):
    Path("new.csv").write_text("earlier")
    command = "predict results image.txt angles=joints.csv --out new.csv"
    assert main(command.split()) == 1
    assert Path("new.csv").read_text() == "earlier"
    assert main([*command.split(), "--overwrite"]) == 0
    assert Path("new.csv").read_bytes() == Path("results/assignments.csv").read_bytes()


def test_predict_from_one_modality_that_lacks_its_last_feature(folder, capsys):
    Path("image.ldac").write_text("1 0:9\n1 1:9\n")
    assert main(["predict", "results/model.safetensors", "image.ldac"]) == 0
    predicted = pd.read_csv(io.StringIO(capsys.readouterr().out))
    assert predicted["'=motion"].equals(pd.read_csv("results/assignments.csv")["'=motion"][:2])


def test_samples_in_columns_give_the_same_results(folder):
    scipy.io.mmwrite("image.mtx", sparse.coo_array(COUNTS[0].T))
    pd.read_csv("joints.csv", index_col=0).T.to_csv("joints.csv")
    # --header concerns the text file alone.
    options = "--samples columns --header --out"
    assert main(f"{FIT.replace('.txt', '.mtx')} {options} new".split()) == 0
    assert main(f"predict results image.mtx angles=joints.csv {options} new.csv".split()) == 0
    for path in ("new/assignments.csv", "new.csv"):
        assert Path(path).read_bytes() == Path("results/assignments.csv").read_bytes()


@pytest.mark.parametrize(("method", "size"), [("gibbs", "3"), ("rsb", "auto")])
def test_other_methods_on_a_file_of_several_modalities(tmp_path, monkeypatch, method, size):
    monkeypatch.chdir(tmp_path)
    np.savez("all.npz", image=COUNTS[0], angles=COUNTS[1])
    assert main(["fit", "--concept", "kind", size, "all.npz", "--method", method]) == 0
    assert type(load("results/model.safetensors")).__name__.lower() == f"{method}mmlda"
    assert matched_accuracy(KINDS, pd.read_csv("results/assignments.csv")["kind"]) == 1


@pytest.mark.parametrize(
    ("command", "other", "complaint"),
    [
        (FIT, "", "model.safetensors exists"),
        ("fit --out image.txt --concept a 3 image.txt", "", "not a folder"),
        ("fit --out new --concept a 3 absent.txt", "", "absent.txt"),
        ("fit --out new --concept a image.txt", "", "a number of categories"),
        ("fit --out new --concept a auto image.txt", "", "--method rsb"),
        ("fit --out new --concept a 3 image.txt --method rsb --topics 2", "", "take --topics"),
        ("fit --out new --concept a 3 image.txt --concept topic 3 image.txt", "", "two columns"),
        ("fit --overwrite --concept a 3 image.txt image=other.txt", "5,1\n", "both called"),
        ("fit --overwrite --concept a 3 image.txt other.txt", "5,1\n", "unequal row counts"),
        ("fit --overwrite --concept a 3 other.txt", "5,-1\n", "--gaussian 'other'"),
        ("fit --out new --concept a 3 other.txt", "0,7\n1,8\n2,5\n", "line 1 .*--no-row-names"),
        ("fit --out new --concept a 3 joints.csv other.txt", "s9,5,1\n", "'s9' in other.txt"),
        ("fit --out new --concept a 3 image.npy --no-header", "", "--no-header has no meaning"),
        ("fit --out new --concept a 3 other.txt --row-names", "1 0:2\n", "--row-names has no"),
        ("fit --out new --concept a 3 image.npy --encoding cp932", "", "--encoding 'cp932' has"),
        ("fit --out new --concept a 3 image.txt --encoding jis", "", "unknown encoding: jis"),
        ("predict results image.npy --decimal ,", "", "--decimal ',' has no meaning"),
        ("predict results joints.csv", "", "MODALITY=FILE"),
        ("predict results image=other.txt", "5,1\n", "2 features"),
        ("predict image.txt image.txt", "", "not a whole pyro_mmlda model"),
    ],
)
def test_a_failure_is_one_line_and_changes_nothing(folder, capsys, command, other, complaint):
    Path("other.txt").write_text(other)
    before = contents(folder)
    assert main(command.split()) == 1
    assert re.fullmatch(f"pyro-mmlda: error: .*{complaint}.*\n", capsys.readouterr().err)
    assert contents(folder) == before


def test_a_usage_error_is_one_line(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["fit"])
    assert re.fullmatch("pyro-mmlda: error: .*--concept.*\n", capsys.readouterr().err)


def test_the_demo_learns_every_concept_and_names_held_out_scenes(capsys):
    assert main(["demo"]) == 0
    printed = capsys.readouterr().out
    for concept in ("object", "motion", "place", "person"):
        accuracy, n_right = re.findall(rf"^{concept} .* (\S+)$", printed, re.MULTILINE)
        assert float(accuracy) > 0.8
        assert int(n_right) > 30
