"""What a GPU needs, checked without one; and, under `-m gpu`, with one."""

import copy
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import sparse

from pyro_mmlda import DGCCA, RSBMMLDA, DeepMMLDA, TokensPerRow, Training, load, matched_accuracy
from pyro_mmlda.data.batch import CPU
from pyro_mmlda.data.epochs import Epochs
from pyro_mmlda.data.sparse_rows import SparseRows
from pyro_mmlda.datasets import make_planted
from pyro_mmlda.estimators.placement import device_for_fit
from pyro_mmlda.kernels.sparse import row_sums, transposed_matmul
from pyro_mmlda.posterior.proportions import SharedNoise
from pyro_mmlda.runtime.isolation import isolated
from pyro_mmlda.svi.gradients import gradients

BRIEF = Training(max_epochs=4, early_stopping=False, pretraining_steps=2)
GPU = torch.device("cuda", 0)
needs_gpu = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]


def on_gpu(test):
    return needs_gpu[0](needs_gpu[1](test))


@pytest.fixture(scope="module")
def wide():
    return make_planted(60, 3, 3, n_features=150)


@pytest.fixture(scope="module", params=[DeepMMLDA, RSBMMLDA])
def varied(request, wide):
    """A fit with every built-in likelihood, sparse and dense rows, and weights by row."""
    X = wide.X | {"m1": wide.X["m1"].iloc[:, :120]}
    options = {
        "likelihoods": {"m1": "product", "m2": "gaussian"},
        "weights": TokensPerRow({"m0": 9}),
    }
    return request.param(
        wide.concepts, training=BRIEF, device="cpu", random_state=0, **options
    ).fit(X), X


def step_on(device, varied):
    fit, X = varied
    modules = copy.deepcopy(fit.modules_).to(device).train()
    batch = replace(fit._batcher(fit.schema_.check(X)), device=device).take(np.arange(30))
    parameters = list(modules.parameters())
    return partial(gradients, modules.model, modules.guide, batch, parameters), parameters


def test_a_step_stays_on_its_device_and_reads_nothing_on_the_host(varied):
    # Meta tensors have no values, so any read raises, as does mixing them with the CPU's.
    compute, _ = step_on(torch.device("meta"), varied)
    with isolated(0, CPU):
        found = compute()
    assert all(tensor.is_meta for tensor in (found.terms, *found.of_parameters))


def test_whole_fits_and_their_methods_work_on_another_device(tmp_path):
    script = Path(__file__).with_name("whole_fits_elsewhere.py")
    subprocess.run([sys.executable, script], cwd=tmp_path, check=True, timeout=900)


def test_batches_that_do_not_fit_a_device_are_prefetched(varied):
    fit, X = varied
    epochs = Epochs(replace(fit._batcher(fit.schema_.check(X)), device=torch.device("meta")), 25)
    assert epochs.kept is None
    assert [(len(batch), batch.values["m0"].values.is_meta) for batch in epochs] == [(20, True)] * 3


def test_a_step_sends_nothing_from_the_host(varied):
    # A CUDA graph cannot hold a copy from ordinary host memory, which is how literals arrive.
    compute, _ = step_on(CPU, varied)
    with isolated(0, CPU):
        compute()  # This indexes the batch's columns.
        with torch.profiler.profile() as profile:
            compute()
    assert "aten::lift_fresh" not in {event.name for event in profile.events()}


def test_other_devices_index_and_sum_columns_as_the_cpu_does(monkeypatch):
    matrix = sparse.random_array((300, 40), density=0.5, format="csr", rng=0).tolil()
    matrix[:, [0, 7, 39]], matrix[[0, 299]] = 0, 0
    x, weights = SparseRows.of(matrix.tocsr()), torch.rand(300, 3)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    np.testing.assert_array_equal(x.by_column().offsets, matrix.tocsc().indptr)
    np.testing.assert_allclose(transposed_matmul(x, weights), matrix.T @ weights.numpy(), rtol=1e-5)
    np.testing.assert_allclose(row_sums(x, x.values), matrix.sum(1), rtol=1e-5)


def test_no_step_goes_through_an_rnn_that_cudnn_would_take_over(varied):
    compute, _ = step_on(CPU, varied)
    with isolated(0, CPU), torch.profiler.profile() as profile:
        compute()
    names = {event.name for event in profile.events()}
    assert "aten::mm" in names
    assert not [name for name in names if "rnn" in name]


@on_gpu
def test_a_gpu_gives_the_cpus_loss_and_gradients(varied):
    found = []
    for device in CPU, GPU:
        compute, _ = step_on(device, varied)
        compute.args[1].hiding = 0
        with isolated(0, device), SharedNoise():
            found.append(compute()[1:])
    torch.testing.assert_close(*found, rtol=1e-3, atol=1e-3, check_device=False)


@on_gpu
def test_a_step_never_waits_for_the_host(varied):
    compute, _ = step_on(GPU, varied)
    with isolated(0, GPU):
        compute()
        torch.cuda.set_sync_debug_mode("error")
        try:
            assert compute().terms.is_cuda
        finally:
            torch.cuda.set_sync_debug_mode("default")


@on_gpu
@pytest.mark.parametrize("estimator", [DeepMMLDA, RSBMMLDA])
@pytest.mark.parametrize("captured", [False, True])
def test_a_gpu_fit_is_accurate_and_loads_on_the_cpu(estimator, captured, wide, tmp_path):
    training = Training(capture=captured)
    fit = estimator(wide.concepts, training=training, device=GPU, random_state=0).fit(wide.X)
    assert fit.device_ == GPU
    assert matched_accuracy(wide.labels["c0"], fit.predict(wide.X, "c0")) > 0.9
    fit.save(tmp_path / "model")
    loaded = load(tmp_path / "model", device="cpu")
    np.testing.assert_allclose(loaded.transform(wide.X), fit.transform(wide.X), atol=1e-4)
    assert loaded.score(wide.X) == pytest.approx(fit.score(wide.X), abs=0.5)


@on_gpu
def test_dgcca_on_a_gpu_matches_the_cpu():
    X = make_planted(600, 5, 5).X
    scores = [DGCCA(3, device=device, random_state=0).fit(X).score(X) for device in (CPU, GPU)]
    assert scores[1] == pytest.approx(scores[0], abs=0.15)


def test_auto_leaves_small_work_on_the_cpu(wide, tmp_path, monkeypatch):
    def chosen(estimator, X):
        return device_for_fit(estimator.get_params(deep=False), X)

    fit = DeepMMLDA(3, training=BRIEF).fit(wide.X)
    fit.save(tmp_path / "model")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert load(tmp_path / "model").device_ == CPU
    many = sparse.random_array((1000, 1000), density=0.6, format="csr", rng=0)
    assert chosen(DeepMMLDA(20), many) == chosen(DGCCA(10), wide.X) == "cpu"
    assert chosen(DeepMMLDA(100), many) == "auto"
    assert chosen(DeepMMLDA(3, training=Training(2500, early_stopping=False)), wide.X) == "auto"
    assert chosen(DeepMMLDA(3, encoders={"m0": torch.nn.Linear(150, 4)}), wide.X) == "auto"
    assert chosen(DeepMMLDA(3, device="cuda:1"), wide.X) == "cuda:1"
