import numpy as np
import pytest
import torch
from sklearn.exceptions import ConvergenceWarning

from pyro_mmlda import DeepMMLDA, MultimodalData, Priors, Training, matched_accuracy
from pyro_mmlda.data import epochs
from pyro_mmlda.datasets import load_digits, make_smart_house
from pyro_mmlda.models.deep import DeepModel
from pyro_mmlda.svi.schedule import Schedule


def test_history_has_each_likelihood_and_each_divergence(deep, fit_of):
    history = fit_of(deep).history_
    assert history["stage"].tolist() == ["pretraining"] * 5 + ["training"] * 25
    last = history.iloc[-1]
    gains, costs = last.filter(regex="^(log_likelihood|factor)/"), last.filter(like="kl/")
    assert (len(gains), len(costs)) == (4, 4)
    assert last["loss"] == pytest.approx(costs.sum() - gains.sum(), rel=1e-5)


def test_the_schedule_cools_to_zero_once_the_loss_levels_off():
    schedule = Schedule(steps_per_epoch=2, last_step=1000, tolerance=0.1, patience=4)
    for loss in [9, 7, 5, 3, 3, 3]:
        schedule.record(loss)
        assert not schedule.converged
    schedule.record(3)
    assert schedule.last_step == 20
    assert [schedule.rate(step) for step in (14, 16, 19)] == [1, 0.8, 0.2]


def test_stopping_before_convergence_warns(planted):
    with pytest.warns(ConvergenceWarning, match="still falling after 3 epochs"):
        DeepMMLDA(planted.concepts, training=Training(max_epochs=3)).fit(planted.X)


def test_divergence_raises_naming_the_step(planted):
    with pytest.raises(FloatingPointError, match=r"diverged at step \d"):
        DeepMMLDA(planted.concepts, training=Training(learning_rate=1e6)).fit(planted.X)


@pytest.mark.parametrize("epoch", [2, 25])
def test_ctrl_c_leaves_a_usable_model(epoch, planted):
    def interrupt(record):
        if record["epoch"] == epoch:
            raise KeyboardInterrupt

    fit = DeepMMLDA(planted.concepts, 3, training=Training(callbacks=[interrupt]), random_state=0)
    with pytest.warns(ConvergenceWarning, match=f"Interrupted at step {epoch}"):
        fit.fit(planted.X)
    assert len(fit.history_) == epoch
    assert matched_accuracy(planted.labels["topic"], fit.predict(planted.X)) > 0.9


def test_a_callback_can_stop_the_fit_and_a_bar_shows_progress(X, capsys):
    training = Training(callbacks=[lambda record: record["epoch"] == 4], progress=True)
    assert len(DeepMMLDA(3, training=training).fit(X).history_) == 4
    assert "epochs" in capsys.readouterr().err


def test_validation_keeps_the_best_epoch(X):
    data, models, states = MultimodalData(X), [], []

    class Watched(DeepMMLDA):
        class model_class(DeepModel):
            def __init__(self, *arguments):
                super().__init__(*arguments)
                models.append(self)

    def note(_):
        states.append(models[0].likelihoods["m0"].logits.softmax(1).detach())

    training = Training(max_epochs=60, early_stopping=False, learning_rate=0.1, callbacks=[note])
    fit = Watched(3, priors=Priors(anchor=0), training=training, random_state=0)
    fit.fit(data[:6], validation=data[6:])
    best = fit.history_["validation_loss"].argmin()
    assert best < 59
    np.testing.assert_allclose(fit.components_["m0"], states[best], rtol=1e-5)


def test_data_too_large_to_keep_is_dealt_anew_and_no_row_is_dropped(deep, fit_of, X, monkeypatch):
    monkeypatch.setitem(epochs._MAX_KEPT_ENTRIES, "cpu", 0)
    fit = fit_of(deep)
    passes = epochs.Epochs(fit._batcher(fit.schema_.check(X)), 89)
    first, second = ([batch.rows.tolist() for batch in passes] for _ in range(2))
    assert first != second
    assert sorted(first[0] + first[1]) == list(range(90))


def test_the_guide_hides_modalities_only_in_training(deep, fit_of, X):
    _, guide, batch = fit_of(deep).build(X)

    def hidden_share():
        with torch.no_grad():
            draws = [guide.module.evidence(batch)["c0"].precision[:, 0] == 0 for _ in range(40)]
        return torch.stack(draws).float().mean().item()

    assert hidden_share() == 0
    guide.train()
    assert hidden_share() == pytest.approx(1 - 0.9 * 0.95, abs=0.02)


def test_the_hierarchy_mends_errors_of_separate_concepts():
    house = make_smart_house(random_state=3)
    joint = DeepMMLDA(house.concepts, house.n_topics, random_state=0).fit(house.X)
    errors = {"joint": 0, "separate": 0}
    for name, concept in house.concepts.items():
        own = {modality: house.X[modality] for modality in concept.modalities}
        alone = DeepMMLDA(concept.n_categories, random_state=0).fit_predict(own)
        errors["separate"] += 1 - matched_accuracy(house.labels[name], alone)
        errors["joint"] += 1 - matched_accuracy(house.labels[name], joint.predict(house.X, name))
    assert errors["joint"] < 0.75 * errors["separate"]


@pytest.mark.parametrize("likelihood", ["mixture", "product"])
def test_real_digits_are_clustered(likelihood):
    digits = load_digits()
    found = DeepMMLDA(10, likelihoods=likelihood, random_state=0).fit_predict(digits.X)
    assert matched_accuracy(digits.labels["digit"], found) > 0.7
