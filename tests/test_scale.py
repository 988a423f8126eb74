import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from scipy.spatial.distance import cdist

from pyro_mmlda import (
    DGCCA,
    RSBMMLDA,
    DeepMMLDA,
    GibbsMMLDA,
    MultimodalData,
    Training,
    load,
    matched_accuracy,
    open_mapped,
    save_mapped,
)
from pyro_mmlda.data import epochs
from pyro_mmlda.data.sample import SampleSize
from pyro_mmlda.datasets import make_planted
from pyro_mmlda.estimators import checkpoint, dgcca
from pyro_mmlda.start import memberships as start


def test_a_mapped_file_is_streamed_and_started_from_a_sample(deep, tmp_path, monkeypatch):
    planted = make_planted(1500, 4, 4, 1, n_features=200)
    save_mapped(tmp_path / "counts", sparse.csr_array(planted.X["m0"].to_numpy(np.uint8)))
    mapped = open_mapped(tmp_path / "counts")
    assert np.shares_memory(MultimodalData(mapped).matrices["x"].indices, mapped.indices)
    assert not mapped.data.flags.writeable
    monkeypatch.setitem(epochs._MAX_KEPT_ENTRIES, "cpu", 0)
    monkeypatch.setattr(start, "SAMPLE_SIZE", SampleSize(200, 200, 0))
    assert matched_accuracy(planted.labels["c0"], deep(4).fit_predict(mapped)) > 0.98
    with pytest.raises(FileExistsError):
        save_mapped(tmp_path / "counts", np.eye(2))


def test_dgcca_trains_on_rows_beyond_its_sample_but_never_on_held_out_ones(monkeypatch):
    planted = make_planted(3300, 5, 5, 2, n_tokens=150, n_features=600)
    X = {name: sparse.csr_array(x.to_numpy()) for name, x in planted.X.items()}
    data = MultimodalData(X, observed={"m0": np.arange(3300) % 6 > 0})
    data, test = data[:3000], data[3000:]
    whole = DGCCA(4, random_state=0).fit(data)
    monkeypatch.setattr(dgcca, "SAMPLE_SIZE", SampleSize(2000, 2000, 0))
    seen = {}
    learn = DGCCA._learn

    def watch(self, training, held_out, batcher):
        seen.update(held_out=held_out.matrices["m0"], streamed=batcher.whole().dense("m0").numpy())
        learn(self, training, held_out, batcher)

    monkeypatch.setattr(DGCCA, "_learn", watch)
    streamed = DGCCA(4, random_state=0).fit(data)
    assert len(seen["held_out"]) + len(seen["streamed"]) == 2500
    assert cdist(*seen.values()).min() > 0.01
    assert streamed.score(test) == pytest.approx(whole.score(test), abs=0.1)


@pytest.mark.parametrize("estimator", [DeepMMLDA, RSBMMLDA])
def test_partial_fit_learns_more_without_forgetting(estimator):
    planted = make_planted(560, 4, 4, n_tokens=15, n_features=150)
    data, labels = MultimodalData(planted.X), planted.labels["c0"].to_numpy()
    fit = estimator(planted.concepts, random_state=0).partial_fit(data[:60])
    before, numbering = fit.score(data[460:]), fit.predict(data[:60], "c0")
    # The worst order for forgetting: one category after another.
    for rows in np.array_split(60 + np.argsort(labels[60:460], kind="stable"), 8):
        fit.partial_fit(data[rows])
    assert fit.score(data[460:]) > before + 1
    assert (fit.predict(data[:60], "c0") == numbering).mean() > 0.95
    assert fit.category_sizes_["c0"].sum() == 460


class Killed(BaseException):
    pass


@pytest.mark.parametrize("epoch", [2, 5, 12])
@pytest.mark.parametrize("estimator", [DeepMMLDA, RSBMMLDA, DGCCA])
def test_a_killed_fit_resumes_to_the_same_result(estimator, epoch, planted, tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint, "SECONDS_BETWEEN_SAVES", 0)
    data, seen = MultimodalData(planted.X), []

    def kill(record):
        if record["epoch"] == epoch:
            raise Killed

    def fit(callback, **where):
        shape, n = (2, 0) if estimator is DGCCA else (planted.concepts, 6)
        training = Training(12, 40, early_stopping=False, pretraining_steps=n, callbacks=[callback])
        return estimator(shape, training=training, random_state=0).fit(
            data, validation=data[:20], **where
        )

    with pytest.raises(Killed):
        fit(kill, checkpoint=tmp_path / "state")
    resumed, whole = fit(seen.append, checkpoint=tmp_path / "state"), fit(lambda _: None)
    pd.testing.assert_frame_equal(resumed.history_, whole.history_, check_exact=True)
    np.testing.assert_equal(resumed.transform(data), whole.transform(data))
    trained = whole.history_.query("stage == 'training'")["epoch"]
    redone = [record["epoch"] for record in seen if record["stage"] == "training"]
    assert redone == trained[trained > epoch].tolist()


def test_a_checkpoint_of_another_fit_is_refused_and_kept(deep, X, tmp_path):
    deep(3).fit(X["m0"], checkpoint=tmp_path / "state")
    (tmp_path / "notes").write_text("mine")
    for name, counts in ("state", X["m1"]), ("notes", X["m0"]):
        content = (tmp_path / name).read_bytes()
        with pytest.raises(ValueError, match="not a checkpoint of this fit"):
            deep(3).fit(counts, checkpoint=tmp_path / name)
        assert (tmp_path / name).read_bytes() == content
    for estimator in DeepMMLDA(3), GibbsMMLDA(3, random_state=0):
        with pytest.raises(ValueError, match="needs a fit by SVI, and an integer random_state"):
            estimator.fit(X["m0"], checkpoint=tmp_path / "new")


SCRIPT = """
import os
from pyro_mmlda import DGCCA, RSBMMLDA, Covariates, DeepMMLDA, Training
from pyro_mmlda.datasets import make_planted

planted, rank = make_planted(201, 4, 4), os.environ.get("RANK", "alone")
brief = Training(max_epochs=8, early_stopping=False)
fits = {
    "rsb": RSBMMLDA(planted.concepts, device="cpu", random_state=0),
    "unseeded": DeepMMLDA(planted.concepts, training=brief, device="cpu"),
    "dgcca": DGCCA(2, noise=0, training=brief, device="cpu", random_state=0),
}
for name, estimator in fits.items():
    estimator.fit(planted.X).save(f"{name}-{rank}")
covariates = Covariates(["group"], {"m0": ["group"]})
grouped = DeepMMLDA(planted.concepts, covariates=covariates, device="cpu", random_state=0)
grouped.fit(planted.X | {"group": planted.labels["topic"] % 2}).save(f"grouped-{rank}")
"""


def run_in_two_processes(script):
    Path("script.py").write_text(script)
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = ["--master-addr=127.0.0.1", f"--master-port={free.getsockname()[1]}"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *address]
    subprocess.run([*torchrun, "script.py"], check=True, timeout=200)


def test_two_processes_agree_with_each_other_and_with_one(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_in_two_processes(SCRIPT)
    exec(SCRIPT, {})
    X = make_planted(201, 4, 4).X
    for name in "rsb", "unseeded", "dgcca":
        np.testing.assert_equal(load(f"{name}-0").transform(X), load(f"{name}-1").transform(X))
    effects = [load(f"grouped-{n}").effects_["group"] for n in (1, "alone")]
    np.testing.assert_allclose(*effects, atol=0.5)
    assert np.abs(effects[0]).min() > 1
    shared, alone = load("rsb-0"), load("rsb-alone")
    assert shared.n_topics_ == alone.n_topics_ == 4
    np.testing.assert_allclose(shared.components_["m0"], alone.components_["m0"], atol=0.01)
    losses = [fit.history_["loss"].iloc[-10:].mean() for fit in (shared, alone)]
    assert losses[0] == pytest.approx(losses[1], rel=0.01)
    # Without noise, and with the covariances of all rows, the steps are the very same.
    np.testing.assert_allclose(
        *(load(f"dgcca-{n}").history_["loss"] for n in (0, "alone")), rtol=1e-4
    )


SPOILING_SCRIPT = """
import os
import weakref
import numpy as np
import pytest
import torch
from scipy import sparse
from pyro_mmlda import DGCCA, DeepMMLDA, Training
from pyro_mmlda.data import processes
from pyro_mmlda.datasets import make_planted

planted, rank = make_planted(300, 4, 4, 2), int(os.environ["RANK"])
brief = {"training": Training(4, 50, early_stopping=False), "device": "cpu", "random_state": 0}
for state in "clean", "spoilt":
    X = {"m0": sparse.csr_array(planted.X["m0"].to_numpy(float))}
    X["m1"] = planted.X["m1"].to_numpy(float, copy=True)
    if state == "spoilt":
        # Every 30th row is compared across the processes.
        others = ~processes.own_rows(300) & (np.arange(300) % 30 > 0)
        entries = np.repeat(others, np.diff(X["m0"].indptr))
        X["m0"].data[entries], X["m0"].indices[entries], X["m1"][others] = -1, 10**6, np.inf
    DeepMMLDA(planted.concepts, **brief).fit(X).save(f"deep-{state}-{rank}")
    DGCCA(2, **brief).fit(X).save(f"dgcca-{state}-{rank}")

assert 24 <= processes.own_rows(300)[:50].sum() <= 27, "Sorted rows are shared unfairly."
damaged = sparse.csr_array(np.eye(300))
damaged.indices[-1] = 300
for counts, complaint in (damaged, "damaged"), (np.roll(np.eye(300), rank), "different data"):
    with pytest.raises(ValueError, match=complaint):
        DeepMMLDA(2, **brief).fit(counts)

group = weakref.ref(torch.distributed.group.WORLD)
torch.distributed.destroy_process_group()
assert group() is None, "The group's threads would outlive Python."
"""


def test_each_process_reads_only_its_own_rows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_in_two_processes(SPOILING_SCRIPT)
    X = make_planted(300, 4, 4, 2).X
    for name in "deep", "dgcca":
        clean, spoilt = load(f"{name}-clean-0"), load(f"{name}-spoilt-1")
        np.testing.assert_equal(spoilt.transform(X), clean.transform(X))
    sizes = load("deep-spoilt-1").category_sizes_["c0"]
    np.testing.assert_equal(sizes, np.bincount(load("deep-clean-0").predict(X, "c0")))


def test_a_damaged_mapped_file_is_refused(deep, tmp_path):
    for array, value, complaint in ("indices", 9, "must be < 4"), ("indptr", 4, "offsets fall"):
        save_mapped(tmp_path / array, np.eye(4))
        np.load(tmp_path / array / f"{array}.npy", mmap_mode="r+")[1] = value
        with pytest.raises(ValueError, match=complaint):
            deep(2).fit(open_mapped(tmp_path / array))
