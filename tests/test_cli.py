import codecs
import contextlib
import errno
import io
import os
import re
import shutil
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest
import scipy.io
from scipy import sparse

import pyro_mmlda
from pyro_mmlda import (
    Concept,
    Covariates,
    DeepMMLDA,
    TokensPerRow,
    Training,
    load,
    matched_accuracy,
)
from pyro_mmlda.cli import fit
from pyro_mmlda.cli.main import main
from pyro_mmlda.cli.results import ACCURACY, ASSIGNMENTS, CONFUSION, MODEL, PROBABILITIES, REPORT

KINDS = np.arange(30) % 3
COUNTS = np.random.default_rng(0).poisson(0.2 + 9 * np.eye(3)[KINDS], (2, 30, 3))
FIT = "fit --concept object 3 image.txt --concept =motion 3 angles=joints.csv"
NEW = "fit --out new --concept a 3 image.txt"
REFIT = [*FIT.split(), "--overwrite"]
WRITTEN = MODEL, ASSIGNMENTS, REPORT
DENIED = PermissionError(errno.EACCES, "Access is denied")


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    with contextlib.chdir(tmp_path_factory.mktemp("fitted")):
        np.savetxt("image.txt", COUNTS[0], "%d", "\t", "\r\n")
        np.save("image.npy", COUNTS[0])
        np.save("empty.npy", COUNTS[0, :0])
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
    assert Path("results/assignments.csv").read_bytes().startswith(codecs.BOM_UTF8)
    assert list(table["row"][:3]) == ["'=1+1", "台所", "s0"]
    assert [matched_accuracy(KINDS, table[column]) for column in table.columns[1:]] == [1, 1, 1]
    X = {"image": COUNTS[0], "angles": COUNTS[1]}
    assert list(load("results/model.safetensors").predict(X, "object")) == list(table["object"])
    assert ">turn <" in Path("results/report.html").read_text(encoding="utf-8")


def test_predict_repeats_the_fit_and_overwrites_only_when_asked(folder):
    Path("new.csv").write_text("earlier")
    command = "predict results image.txt angles=joints.csv --out new.csv"
    assert main(command.split()) == 1
    assert Path("new.csv").read_text() == "earlier"
    assert main([*command.split(), "--overwrite"]) == 0
    assert Path("new.csv").read_bytes() == Path("results/assignments.csv").read_bytes()


@pytest.mark.parametrize("source", ["image.ldac", "image.svm --zero-based"])
def test_predict_from_one_modality_that_lacks_its_last_feature(folder, capsys, source):
    Path(source.split()[0]).write_text("1 0:9\n1 1:9\n")
    assert main(["predict", "results/model.safetensors", *source.split()]) == 0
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
        ("fit --out new --concept a 3 absent.txt", "", "absent.txt: No such file"),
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
        ("fit --out new --concept a 3 results", "", "results: It is a folder"),
        ("fit --out new --concept a 3 other.txt", "", "other.txt: It is empty"),
        ("fit --out new --concept a 3 image.txt --gaussian imag", "", "'imag'"),
        ("fit --out new --concept a 3 image.txt --encoding utf-16", "", "image.txt: .*--encoding"),
        ("predict results image.npy --no-zero-based", "", "--no-zero-based has no meaning"),
        ("predict results image.txt --overwrite", "", "--overwrite needs --out"),
        ("predict results image.txt --overwrite --out results", "", "results is a folder"),
        ("fit --out new --concept a 3 empty.npy", "", "empty.npy: It holds an empty matrix"),
        ("fit --out new --concept a 3 image.txt --seed -1", "", "--seed must be 0 or more"),
        (f"{NEW} --vocabulary image other.txt", "a\nb\n", "2 lines for 3 features"),
        (f"{NEW} --vocabulary imag other.txt", "a\n", "modality in --vocabulary: 'imag'"),
        (f"{NEW} joints.csv --vocabulary joints other.txt", "down\nup\nturn", "another order"),
        (f"{NEW} --weight imag 2", "", "'imag'"),
        (f"{NEW} --truth other.txt", "1\n" * 30, "'1' is not a concept"),
        (f"{NEW} --truth other.txt", "cup\n" * 30, "write --truth LEVEL=other.txt"),
        (f"{NEW} --truth a=other.txt", "1\n" * 29, "29 lines of labels for 30 rows"),
        (f"{NEW} --truth topic=other.txt", "1\n" * 30, "level in --truth: 'topic'"),
        (f"{NEW} --truth a=other.txt --truth a=other.txt", "1\n" * 30, "twice for 'a'"),
        (f"{NEW} --covariates other.txt", "1\n" * 30, "29 lines of covariates"),
        (f"{NEW} --covariates other.txt", "day\nNA" + "\n1" * 29, "Row 0 has no 'day'"),
        (f"{NEW} --covariates other.txt", "day\n1O" + "\n1" * 29, "'1O' among numbers"),
        (f"{NEW} --covariates other.txt", "day;x" + "\n1,5;1" * 30, "'1,5' .*--decimal"),
        (f"{NEW} --covariates other.txt", "image" + "\n1" * 30, "both a covariate and a"),
        (f"{NEW} --covariates other.txt", "\n".join(f"s{n}" for n in range(31)), "head it 'row'"),
        (f"{NEW} --covariates other.txt --prevalence dy", "day" + "\n1" * 30, "column .*'dy'"),
        ("predict results image.txt --covariates other.txt", "day" + "\n1" * 30, "are none"),
        ("predict results image.txt --modality image", "", "from other modalities"),
        ("predict results image.txt --modality words", "", "'words'"),
        ("predict absent image.txt", "", "absent"),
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


def test_the_model_has_the_options_that_were_given(folder):
    options = "--topics 2 --seed 7 --gaussian image --weight image 0.5"
    assert main(f"fit --overwrite --concept kind 3 image.txt {options}".split()) == 0
    model = load("results/model.safetensors")
    assert (model.n_topics_, model.random_state, model.likelihoods) == (2, 7, {"image": "gaussian"})
    assert model.weights_ == {"image": 0.5}


def printed_table(command, capsys):
    capsys.readouterr()
    assert main(command.split()) == 0
    return pd.read_csv(io.StringIO(capsys.readouterr().out))


def test_predict_gives_each_level_s_probabilities_and_another_modality(folder, capsys):
    model, X = load("results/model.safetensors"), {"image": COUNTS[0]}
    table = printed_table("predict results image.txt --probabilities", capsys)
    for heading, concept in ("topic", None), ("object", "object"), ("'=motion", "=motion"):
        own = table[[f"{heading}_{n}" for n in range(3)]]
        np.testing.assert_allclose(own, model.transform(X, concept), 1e-6)
    expected = model.predict_modality(X, "angles")
    table = printed_table("predict results image.txt --modality angles", capsys)
    np.testing.assert_allclose(table[["up", "down", "turn"]], expected, 1e-6)
    table = printed_table("predict results image.txt --modality angles --top 1", capsys)
    assert list(table["feature_1"]) == list(np.array(["up", "down", "turn"])[KINDS])
    np.testing.assert_allclose(table["probability_1"], expected.max(1), 1e-6)


def test_truth_scores_the_fit_without_changing_it(folder, capsys):
    np.savetxt("objects.txt", np.r_[1, -1, KINDS[2:]])  # One is wrong, and one unknown.
    Path("truth.csv").write_text("row,topic\ns1,=a\ns2,b\n")
    truth = "--truth object=objects.txt --truth truth.csv"
    assert main(f"{FIT} {truth} --probabilities --out new".split()) == 0
    assert re.search(r"object +29 +0\.966", capsys.readouterr().out)
    X = {"image": COUNTS[0], "angles": COUNTS[1]}
    blind, scored = (load(f"{name}/{MODEL}").transform(X, "object") for name in ("results", "new"))
    np.testing.assert_array_equal(scored, blind)
    assert "object: accuracy 0.97" in Path("new", REPORT).read_text(encoding="utf-8")
    counts = pd.read_csv(f"new/{CONFUSION}", index_col=["level", "label"])
    categories = blind.argmax(1)[:3].astype(str)
    assert counts.loc["object", categories].to_numpy().tolist() == [
        [9, 0, 0],
        [1, 9, 0],
        [0, 0, 10],
    ]
    assert list(counts.loc["topic"].index) == ["'=a", "b"]
    for name, options in (
        (ACCURACY, truth),
        (CONFUSION, f"{truth} --confusion"),
        (PROBABILITIES, "--probabilities"),
    ):
        table = printed_table(f"predict new image.txt angles=joints.csv {options}", capsys)
        assert table.equals(pd.read_csv(f"new/{name}"))


def test_a_graph_with_weights_a_vocabulary_and_covariates(folder, capsys, monkeypatch):
    monkeypatch.setattr(fit, "write_report", lambda model, X, path, labels: path.touch())
    Path("words.ldac").write_text("".join(f"1 {kind}:9\n" for kind in KINDS))
    Path("names.txt").write_text("台所\r\n=cup\r\nNA\r\nunused\r\n\r\n", "cp932", newline="")
    names = pd.read_csv("joints.csv", index_col=0).index.rename("scene")
    about = pd.DataFrame({"day": np.arange(30) / 2, "donor": np.arange(30) % 2, "x": ""}, names)
    about[::-1].to_csv("about.csv", sep=";", decimal=",")
    pd.read_csv("joints.csv", index_col=0).to_csv("joints.csv", sep=";", encoding="cp932")
    Path("about.csv").write_text(Path("about.csv").read_text("utf-8"), "cp932")
    Path("taught.csv").write_text("row,motion\ns1,push\ns2,pull\n")
    reading = "--covariates about.csv --decimal , --encoding cp932"
    command = f"""fit --out new --concept motion 3 joints.csv --concept name 3 words.ldac
        --concept act 3 --children act motion name --kind name classes --row-length joints 50
        --vocabulary words names.txt --prevalence day --content words donor --categorical donor
        --labels taught.csv --truth taught.csv {reading}"""
    assert main(command.split()) == 0
    assert "2 of the rows that score 'motion' also teach it" in capsys.readouterr().err
    model = load(f"new/{MODEL}")
    assert model.concepts["act"] == Concept(3, children=["motion", "name"])
    assert (model.concepts["name"].kind, model.weights) == ("classes", TokensPerRow({"joints": 50}))
    assert model.covariates == Covariates(["day"], {"words": ["donor"]}, [])
    assert model.covariate_columns_ == {"day": ["day"], "donor": ["donor=0", "donor=1"]}
    table = printed_table(f"predict new joints.csv --modality words {reading}", capsys)
    assert list(table) == ["row", "台所", "'=cup", "NA", "unused"]
    X = {"joints": COUNTS[1], "day": about["day"], "donor": about["donor"].astype(str)}
    np.testing.assert_allclose(table.iloc[:, 1:], model.predict_modality(X, "words"), 1e-5)
    assert main(["predict", "new", "words.ldac"]) == 1
    assert "Give them with --covariates" in capsys.readouterr().err


def test_any_error_of_the_library_is_one_line(folder, capsys, monkeypatch):
    monkeypatch.setattr(DeepMMLDA, "fit", Mock(side_effect=TypeError("Not\nnumbers.")))
    assert main(REFIT) == 1
    assert capsys.readouterr().err == "pyro-mmlda: error: Not numbers.\n"


@pytest.fixture
def quick(folder, monkeypatch):
    """Skips the training and the pictures, and makes every result differ from the earlier one."""
    model = load("results/model.safetensors")
    monkeypatch.setattr(DeepMMLDA, "fit", lambda self, X, labels: vars(self).update(vars(model)))
    monkeypatch.setattr(
        fit, "write_report", lambda model, X, path, labels: path.write_text("report")
    )
    for name in WRITTEN:
        Path("results", name).write_text(f"earlier {name}")


def before_replacing(monkeypatch, path, action):
    """Act when a file is first about to be moved to this path."""
    replace, actions = os.replace, [action]

    def replace_after_action(source, target):
        if Path(target) == Path(path) and actions:
            actions.pop()()
        replace(source, target)

    monkeypatch.setattr(os, "replace", replace_after_action)


def press_ctrl_c(*args):
    signal.raise_signal(signal.SIGINT)


@pytest.mark.parametrize("name", WRITTEN)
def test_a_result_that_is_open_elsewhere_leaves_all_as_they_were(
    folder, quick, capsys, monkeypatch, name
):
    if name != MODEL:
        Path("results", MODEL).unlink()  # Undoing must also remove a file that is new.
    before = contents(folder)
    before_replacing(monkeypatch, f"results/{name}", Mock(side_effect=DENIED))
    assert main(REFIT) == 1
    assert re.fullmatch(f".*Cannot write results.{name}: .*close it.*\n", capsys.readouterr().err)
    assert contents(folder) == before


def test_the_scores_of_an_earlier_fit_go_with_it_or_not_at_all(folder, quick, monkeypatch):
    for name in ACCURACY, CONFUSION:
        Path("results", name).write_text("earlier")
    before, unlink = contents(folder), Path.unlink

    def refuse_the_last(path, **options):
        if path.name == CONFUSION:
            raise DENIED
        unlink(path, **options)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "unlink", refuse_the_last)
        assert main(REFIT) == 1
    assert contents(folder) == before
    assert main(REFIT) == 0
    assert sorted(path.name for path in Path("results").iterdir()) == sorted(WRITTEN)


def test_predict_keeps_a_table_that_is_open_elsewhere(folder, capsys, monkeypatch):
    before = contents(folder)
    before_replacing(monkeypatch, "joints.csv", Mock(side_effect=DENIED))
    assert main(["predict", "results", "image.txt", "--out", "joints.csv", "--overwrite"]) == 1
    assert "Cannot write joints.csv" in capsys.readouterr().err
    assert contents(folder) == before


@pytest.mark.parametrize("step", ["os.fsync", "pyro_mmlda.cli.fit.write_report", "shutil.copy2"])
def test_a_full_disk_leaves_all_results_as_they_were(folder, quick, capsys, monkeypatch, step):
    before = contents(folder)
    monkeypatch.setattr(step, Mock(side_effect=OSError(errno.ENOSPC, "No space left")))
    assert main(REFIT) == 1
    assert re.fullmatch(".*Cannot write results.*: No space left.*\n", capsys.readouterr().err)
    assert contents(folder) == before


def test_earlier_results_outlast_a_failure_to_put_them_back(folder, quick, capsys, monkeypatch):
    def lose_the_drive():
        monkeypatch.setattr(os, "replace", Mock(side_effect=DENIED))
        raise DENIED

    before_replacing(monkeypatch, "results/report.html", lose_the_drive)
    assert main(REFIT) == 1
    kept = Path(re.search("move them from (.*)[.]", capsys.readouterr().err)[1])
    assert [(kept / n).read_text() for n in WRITTEN] == [f"earlier {n}" for n in WRITTEN]


def test_ctrl_c_in_training_keeps_the_model_beside_the_earlier_results(folder, capsys, monkeypatch):
    stopped = partial(DeepMMLDA, training=Training(callbacks=[press_ctrl_c]))
    monkeypatch.setattr(pyro_mmlda, "DeepMMLDA", stopped)
    for number in (1, 2):
        before, kept = contents(folder), Path(f"results/interrupted-{number}.safetensors")
        assert main(REFIT) == 130
        assert capsys.readouterr().err.endswith(f"the model so far is in {kept}.\n")
        assert contents(folder) == before | {folder / kept: kept.read_bytes()}
    assert main(["predict", str(kept), "image.txt"]) == 0
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@pytest.mark.parametrize(
    ("step", "added"),
    [("inputs.read_matrix", []), ("fit.write_report", ["interrupted-1.safetensors"])],
)
def test_ctrl_c_outside_training_changes_no_result(folder, quick, monkeypatch, step, added):
    def turn_it_into_an_error(*args, **kwargs):
        with contextlib.suppress(KeyboardInterrupt):
            press_ctrl_c()
        raise ImportError

    before = contents(folder)
    monkeypatch.setattr(f"pyro_mmlda.cli.{step}", turn_it_into_an_error)
    assert main(REFIT) == 130
    assert [path.name for path, _ in contents(folder).items() - before.items()] == added


def test_ctrl_c_between_two_moves_lets_them_finish(folder, quick, monkeypatch):
    before_replacing(monkeypatch, "results/assignments.csv", press_ctrl_c)
    assert main(REFIT) == 0
    assert sorted(path.name for path in Path("results").iterdir()) == sorted(WRITTEN)
    assert not any(text.startswith(b"earlier") for text in contents(Path("results")).values())


def run_apart(command, at_heavy_import):
    """In a new interpreter, which runs a statement when it first needs a large library."""
    script = f"""
import signal, sys
class Watch:
    def find_spec(self, name, *rest):
        if name in ("numpy", "pandas", "scipy", "sklearn", "torch"):
            try: {at_heavy_import}
            except KeyboardInterrupt: pass  # As some libraries do.
signal.signal(signal.SIGINT, signal.default_int_handler)
sys.meta_path.insert(0, Watch())
from pyro_mmlda.cli.main import main
sys.exit(main())
"""
    arguments = [sys.executable, "-c", script, *command.split()]
    return subprocess.run(arguments, capture_output=True, text=True, check=False)


@pytest.mark.parametrize(
    ("command", "answer"),
    [
        ("--help", "predict"),
        ("demo -h", "smart house"),
        ("fit --help", "--truth"),
        ("predict --help", "--modality"),
        ("--version", f"pyro-mmlda {pyro_mmlda.__version__}\n"),
    ],
)
def test_help_and_the_version_need_no_large_library(command, answer):
    done = run_apart(command, "sys.exit(name)")
    assert (done.returncode, done.stderr) == (0, "") and answer in done.stdout


@pytest.mark.parametrize(
    ("command", "status", "complaint"),
    [
        ("", 2, "required"),
        ("fit", 2, "--concept"),
        (f"{NEW} --weight image 1 --row-length image 9", 2, "not allowed with"),
        ("predict m f --modality a --truth t", 2, "not allowed with"),
        ("fit --concept a 3", 1, "a number of categories and files"),
        (f"{NEW} --weight image nan", 1, "a positive number"),
        (f"{NEW} --weight image 1 --weight image 2", 1, "twice for 'image'"),
        (f"{NEW} --children a b", 1, "--children names 'b'"),
        (f"{NEW} --kind a part", 1, "not 'part'"),
        (f"{NEW} --topics 0", 1, "1 or more"),
        (f"{NEW} --content image day", 1, "--content needs --covariates"),
        (f"{NEW} --covariates c --method gibbs", 1, "does not take --covariates"),
        ("predict m f --top 3", 1, "--top needs --modality"),
    ],
)
def test_a_usage_error_is_one_line_and_needs_no_large_library(command, status, complaint):
    done = run_apart(command, "sys.exit(name)")
    assert done.returncode == status
    assert re.fullmatch(f"pyro-mmlda: error: .*{complaint}.*\n", done.stderr)


def test_ctrl_c_during_the_imports_is_one_line():
    done = run_apart("demo", "signal.raise_signal(signal.SIGINT)")
    assert (done.returncode, done.stderr) == (130, "pyro-mmlda: error: Interrupted.\n")


def test_ctrl_c_in_training_stops_the_demo(capsys, monkeypatch):
    def stop_training(self, X):
        with contextlib.suppress(KeyboardInterrupt):
            press_ctrl_c()
        return self

    monkeypatch.setattr(DeepMMLDA, "fit", stop_training)
    assert main(["demo"]) == 130
    assert "accuracy" not in capsys.readouterr().out


def test_the_demo_learns_every_concept_and_names_held_out_scenes(capsys):
    assert main(["demo"]) == 0
    printed = capsys.readouterr().out
    for concept in ("object", "motion", "place", "person"):
        accuracy, n_right = re.findall(rf"^{concept} .* (\S+)$", printed, re.MULTILINE)
        assert float(accuracy) > 0.8
        assert int(n_right) > 30
