"""Captured steps against ordinary ones: from a tape on the CPU, and as CUDA graphs on a GPU."""

import numpy as np
import pytest
import torch

from pyro_mmlda import RSBMMLDA, DeepMMLDA, TokensPerRow, Training
from pyro_mmlda.data import epochs
from pyro_mmlda.datasets import make_planted
from pyro_mmlda.engines import stages
from pyro_mmlda.models.likelihoods import Mixture
from pyro_mmlda.svi import loop
from pyro_mmlda.svi.tape import Tape

NEEDS_GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]
on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=NEEDS_GPU)])


@pytest.fixture(scope="module")
def planted():
    return make_planted(62, 3, 3, n_features=400, random_state=0)


@pytest.fixture
def runs_in_python(monkeypatch):
    """The steps that have gone through Pyro."""
    calls, usual = [], loop.gradients
    monkeypatch.setattr(loop, "gradients", lambda *x: calls.append(None) or usual(*x))
    return calls


@on_each_device
@pytest.mark.parametrize("estimator", [DeepMMLDA, RSBMMLDA])
@pytest.mark.parametrize("batches", ["one", "few", "many", "streamed"])
def test_a_captured_fit_equals_an_ordinary_one(
    device, estimator, batches, planted, runs_in_python, monkeypatch
):
    if batches == "streamed":
        monkeypatch.setitem(epochs._MAX_KEPT_ENTRIES, device, 0)
    X = planted.X | {"m1": planted.X["m1"].iloc[:, :40], "m2": planted.X["m2"].iloc[:, :4] + 0.0}
    X["m2"].iloc[0, 0] = np.nan
    size = {"one": 62, "few": 31}.get(batches, 10)

    def fit(capture):
        runs_in_python.clear()
        training = Training(6, size, early_stopping=False, pretraining_steps=0, capture=capture)
        options = {"likelihoods": {"m2": "gaussian"}, "weights": TokensPerRow({"m0": 9})}
        model = estimator(planted.concepts, training=training, device=device, **options)
        return model.set_params(random_state=0).fit(X), len(runs_in_python)

    (ordinary, n_steps), (captured, n_uncaptured) = fit(False), fit(True)
    assert n_uncaptured <= n_steps / 3
    np.testing.assert_allclose(captured.history_["loss"], ordinary.history_["loss"], rtol=1e-4)
    np.testing.assert_allclose(captured.transform(X), ordinary.transform(X), atol=1e-3)


class Mine(Mixture):
    pass


class Wayward(Mixture):
    def __init__(self, read):
        super().__init__()
        self.read = read

    def forward(self, proportions, totals):
        return super().forward(proportions * self.read(proportions.detach()), totals)


class Recurrent(torch.nn.LSTM):
    def forward(self, rows):
        return super().forward(rows.unflatten(1, (4, -1)))[0]


@pytest.mark.parametrize(
    ("likelihood", "choice", "n_epochs", "n_in_python"),
    [
        ("mixture", None, 5, 5),
        ("mixture", None, 20, 1),
        ("mixture", False, 20, 20),
        (Mine(), None, 20, 20),
        (Mine(), True, 5, 1),
    ],
)
def test_only_long_runs_of_built_in_models_are_captured_unasked(
    likelihood, choice, n_epochs, n_in_python, planted, runs_in_python
):
    training = Training(n_epochs, early_stopping=False, capture=choice)
    DeepMMLDA(3, likelihoods={"x": likelihood}, training=training, device="cpu").fit(
        planted.X["m0"]
    )
    assert len(runs_in_python) == n_in_python


@on_each_device
@pytest.mark.parametrize(
    "read",
    [
        lambda x: x.max().item(),
        lambda x: x[0].tolist()[0],
        lambda x: float(x.numpy(force=True).max()),
        lambda x: x.to_sparse().to_dense(),
    ],
)
def test_a_step_that_cannot_be_captured_goes_on_as_usual(device, read, planted):
    def losses(capture):
        training = Training(5, early_stopping=False, capture=capture)
        model = DeepMMLDA(3, likelihoods={"x": Wayward(read)}, training=training, device=device)
        return model.set_params(random_state=0).fit(planted.X["m0"]).history_["loss"]

    with pytest.warns(UserWarning, match="without capture"):
        failed = losses(True)
    np.testing.assert_allclose(failed, losses(False), rtol=1e-4)


def test_a_users_recurrent_encoder_can_be_captured(planted, runs_in_python, monkeypatch):
    def losses(capture):
        training = Training(5, early_stopping=False, capture=capture)
        model = DeepMMLDA(3, encoders={"x": encoder}, training=training, random_state=0)
        return model.set_params(device="cpu").fit(planted.X["m0"]).history_["loss"]

    monkeypatch.setattr(stages, "_TEACHING_STEPS", 2)
    encoder = Recurrent(100, 3, batch_first=True)
    np.testing.assert_allclose(losses(True), losses(False), rtol=1e-4)
    assert len(runs_in_python) == (2 + 1) + (2 + 5)


def test_a_tape_follows_views_and_writes_in_place():
    variable, constant, count = torch.rand(4, 3), torch.rand(4, 3), torch.zeros(())

    def compute():
        count.add_(1)
        later_changed, total = constant.exp(), torch.tensor([1.0, 2.0, 3.0])
        total += (variable * later_changed).T[:, 1:].sum(1)
        later_changed[0].zero_()
        return [total + later_changed[:2] + torch.randn(3), None]

    with Tape() as tape:
        results = compute()
    replay = tape.replay([variable], results)
    for seed in range(2):
        variable.normal_()
        found = [(torch.manual_seed(seed), run())[1] for run in (replay, compute)]
        torch.testing.assert_close(*found, rtol=0, atol=0)
    assert count == 5


def test_a_tape_computes_once_what_never_changes():
    variable, constant = torch.ones(2), torch.ones(2)
    with Tape() as tape:
        results = [variable + constant.mul(2).add_(1)]
    replay = tape.replay([variable], results)
    variable.fill_(10), constant.fill_(100)
    assert replay()[0].tolist() == [13, 13]
