import numpy as np
import pytest
import torch

from pyro_mmlda import RSBMMLDA, Concept, Growth, Training, load, matched_accuracy
from pyro_mmlda.data.epochs import Epochs
from pyro_mmlda.datasets import make_planted
from pyro_mmlda.engines import sizing
from pyro_mmlda.growth.controller import ElboRule, GrowthController, Partition, evidence_rule
from pyro_mmlda.growth.latent_classes import LatentClasses
from pyro_mmlda.models.sticks import break_stick
from pyro_mmlda.svi.loop import SVILoop

BRIEF = Training(max_epochs=10, early_stopping=False, pretraining_steps=3)


class Scripted:
    """Partitions whose evidence is looked up by size."""

    def __init__(self, *evidence):
        self.evidence = evidence

    def sized(self, size):
        return Partition(torch.empty(0, size), self.evidence[min(size, len(self.evidence)) - 1])

    def whole(self):
        return self.sized(1)

    def larger(self, current, attempt):
        return self.sized(current.size + 1)

    def smaller(self, current):
        return [self.sized(current.size - 1)]


def decisions(controller):
    return [
        (record["decision"], record["size"], record["evidence"]) for record in controller.history
    ]


def test_the_controller_accepts_gains_and_gives_up_after_refusals():
    controller = GrowthController("topics", Scripted(0, 10, 15, 14), evidence_rule, 10, 2)
    assert controller.grow().size == 3
    assert decisions(controller) == [("accept", 2, 10), ("accept", 3, 5)] + [("refuse", 3, -1)] * 2


def test_the_papers_rule_compares_the_relative_gain_with_gamma():
    rule = ElboRule(lambda partition: [-120, -100, -96][partition.size - 1], gamma=0.05)
    controller = GrowthController("topics", Scripted(0, 10, 20), rule, 10, 1)
    controller.grow()
    assert decisions(controller) == [("accept", 2, 0.2), ("refuse", 2, pytest.approx(4 / 96))]


def test_growth_ends_even_if_every_proposal_is_accepted_and_then_removed():
    controller = GrowthController("topics", Scripted(0, -1), lambda *_: (True, 1.0), 10, 2)
    assert controller.grow().size == 1
    assert [decision for decision, *_ in decisions(controller)] == ["accept", "remove"] * 2


def latent_classes(*arguments, **options):
    planted = make_planted(*arguments, **options)
    size = planted.concepts["c0"].n_categories
    classes = LatentClasses(
        {c: torch.eye(size)[planted.labels[c].tolist()] for c in planted.concepts}
    )
    return GrowthController("topics", classes, evidence_rule, 100, 4)


@pytest.mark.parametrize("rows_each", [25, 250])
@pytest.mark.parametrize("n_topics", [1, 3, 8, 17, 30])
def test_the_planted_number_of_topics_is_found(n_topics, rows_each):
    found = latent_classes(rows_each * n_topics, n_topics, 10).grow().size
    assert abs(found - n_topics) <= max(1, n_topics // 10) * (n_topics > 1)


def test_independent_concepts_have_one_topic():
    assert latent_classes(1000, 8, 8, noise=1.0).grow().size == 1


def test_dead_and_duplicate_topics_are_removed():
    controller = latent_classes(150, 3, 5)
    members = controller.grow().members
    halves = members[:, :1] * (torch.arange(150)[:, None] % 2 == torch.arange(2))
    bloated = torch.cat([halves, members[:, 1:], torch.zeros(150, 1)], 1)
    assert controller.prune(Partition(bloated, -np.inf)).size == 3


def test_sticks_follow_their_definition():
    logits = torch.randn(5, 3).double()
    eta = (logits - torch.tensor([3.0, 2, 1]).double().log()).sigmoid().T
    left = [1, 1 - eta[0], (1 - eta[0]) * (1 - eta[1]), (1 - eta).prod(0)]
    expected = torch.stack([taken * rest for taken, rest in zip([*eta, 1], left, strict=True)], 1)
    torch.testing.assert_close(break_stick(logits), expected)
    torch.testing.assert_close(break_stick(torch.zeros(199)), torch.full((200,), 1 / 200))


@pytest.mark.parametrize("scale", [1, 100, 1e4])
def test_200_sticks_stay_finite(scale):
    logits = (scale * torch.randn(20, 199)).requires_grad_()
    theta = break_stick(logits)
    torch.testing.assert_close(theta.sum(1), torch.ones(20))
    assert torch.autograd.grad((theta * torch.randn(200)).sum(), logits)[0].isfinite().all()


def test_a_topic_keeps_its_slot_and_the_optimiser_its_state(planted, tmp_path):
    fit = RSBMMLDA(planted.concepts, training=BRIEF, random_state=0).fit(planted.X)
    topics, loop = fit.model_.topics, SVILoop(fit.model_, fit.guide_, Training())
    epochs = Epochs(fit._batcher(fit.schema_.check(planted.X)), 90)
    loop.run_steps(epochs, 3, "before")
    links = topics.link_logits()[0]
    topics.use_slots([0, 2, 3])
    torch.testing.assert_close(topics.link_logits()[0][:2], links[[0, 2]])
    loop.run_steps(epochs, 2, "after")
    state = dict(zip(loop.optimiser.parameters, loop.optimiser.state, strict=True))
    assert [state[p][2] for p in topics.links.offsets] == [5, 3, 5, 2]
    sizing.note_slots(fit.modules_)
    fit._hold(fit.modules_)
    fit.save(tmp_path / "model")
    np.testing.assert_array_equal(
        load(tmp_path / "model").transform(planted.X), fit.transform(planted.X)
    )


def test_a_fit_finds_its_topics_and_records_why():
    planted = make_planted(200, 8, 6)
    fit = RSBMMLDA(planted.concepts, random_state=0).fit(planted.X)
    found = fit.predict(planted.X)
    assert set(found) == set(range(fit.n_topics_)) == set(range(8))
    assert matched_accuracy(planted.labels["topic"], found) > 0.8
    growth = fit.history_.query("stage == 'growth'")
    assert growth["size"].iloc[[0, -1]].tolist() == [2, 8]
    assert (growth.query("decision == 'accept'")["evidence"] > 0).all()


@pytest.mark.parametrize(("gamma", "expected"), [(0.005, 3), (0.5, 1)])
def test_the_papers_rule_depends_on_gamma(gamma, expected, planted):
    growth = Growth(rule="elbo", gamma=gamma, patience=1)
    fit = RSBMMLDA(planted.concepts, growth=growth, training=BRIEF, random_state=0).fit(planted.X)
    assert fit.n_topics_ == expected


@pytest.mark.parametrize("size", [1, 5, 10])
def test_the_planted_number_of_categories_is_found(size):
    planted = make_planted(30 * size, size, size, 1)
    assert RSBMMLDA("auto", training=BRIEF, random_state=0).fit(planted.X).n_topics_ == size


def test_one_concept_may_be_automatic(planted):
    concepts = planted.concepts | {"c1": Concept("auto", ["m1"]), "c2": Concept(2, ["m2"])}
    fit = RSBMMLDA(concepts, training=BRIEF, random_state=0).fit(planted.X)
    assert fit.n_categories_ == {"c0": 3, "c1": 3, "c2": 2}


def test_reaching_a_cap_warns_and_an_impossible_one_raises(planted):
    with pytest.warns(UserWarning, match="cap of 2"):
        fit = RSBMMLDA(planted.concepts, growth=Growth(max_topics=2), training=BRIEF).fit(planted.X)
    assert fit.n_topics_ == 2
    with pytest.raises(ValueError, match=r"growth\.max_topics"):
        RSBMMLDA(planted.concepts, growth=Growth(max_topics=0)).fit(planted.X)
