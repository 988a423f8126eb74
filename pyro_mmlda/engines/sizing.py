"""Giving the nodes their sizes and the model its topics: as the user has set them, or by growth."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

from torch import Tensor

from pyro_mmlda.data.checks import refuse_unused
from pyro_mmlda.data.epochs import Epochs
from pyro_mmlda.data.label_codes import LabelCodes
from pyro_mmlda.data.structure import TOPICS, Structure
from pyro_mmlda.engines import stages
from pyro_mmlda.engines.amortized import AmortizedEngine
from pyro_mmlda.growth.category_counts import count_categories
from pyro_mmlda.growth.controller import (
    ElboRule,
    Growth,
    GrowthController,
    Partition,
    Partitions,
    Rule,
    evidence_rule,
    record_decision,
    warn_at_cap,
)
from pyro_mmlda.growth.latent_classes import LatentClasses
from pyro_mmlda.models.links import SoftmaxLink
from pyro_mmlda.models.sticks import StickLink
from pyro_mmlda.start.clustering import Clustering, Clusters
from pyro_mmlda.start.memberships import Start, cluster_set_size
from pyro_mmlda.start.one_hot import hardened
from pyro_mmlda.svi.loop import SVILoop
from pyro_mmlda.svi.training import Record

Members: TypeAlias = Mapping[str, Tensor]
Run: TypeAlias = tuple[SVILoop, Epochs]

_LEAST_LATENTS = 16
_TRIAL_STEPS = 60
_HEALING_STEPS = 40


class FixedSizes:
    """Deep-mMLDA's: the topics have a softmax link."""

    def __init__(self) -> None:
        self.history: list[Record] = []

    def check_room(self, structure: Structure, labels: Mapping[str, LabelCodes]) -> None:
        """Refuse labels that growth may not make categories for."""

    def search(
        self, concept: str, structure: Structure, rows: Clustering, below: Members
    ) -> Clusters:
        return cluster_set_size(concept, structure, rows, below)

    def add_topics(
        self, engine: AmortizedEngine, start: Start, members: Members, run: Run | None
    ) -> None:
        self.add_blank_topics(engine)
        topics = start.cluster_topics(_roots(engine, members), start.structure.sizes[TOPICS])
        stages.start_link(engine.guide, TOPICS, {**members, TOPICS: topics})
        engine.complete(start.some_rows())

    def add_blank_topics(self, engine: AmortizedEngine) -> None:
        model = engine.model
        model.nodes[TOPICS] = SoftmaxLink(TOPICS, model.structure, model.priors)
        engine.guide.add_parent(TOPICS, model.topics.n_latents)

    def finish(self, engine: AmortizedEngine, start: Start, run: Run) -> None:
        """Called after training."""


class GrowingSizes(FixedSizes):
    """RSB-mMLDA's: the topics have a stick-breaking link, and every decision is in `history`."""

    def __init__(self, growth: Growth) -> None:
        super().__init__()
        self.growth = growth

    def check_room(self, structure: Structure, labels: Mapping[str, LabelCodes]) -> None:
        for concept in (name for name in labels if name in structure.automatic):
            if (n_labels := len(labels[concept].values)) > self.growth.max_categories:
                raise ValueError(
                    f"Concept {concept!r} has {n_labels} labels, and each needs a category, but "
                    f"growth.max_categories is {self.growth.max_categories}. Raise it."
                )

    def search(
        self, concept: str, structure: Structure, rows: Clustering, below: Members
    ) -> Clusters:
        if concept not in structure.automatic:
            return super().search(concept, structure, rows, below)
        if structure.members[concept]:
            cap, record = (
                self.growth.max_categories,
                partial(record_decision, self.history, concept),
            )
            size = count_categories(rows, cap, self.growth.patience, record)
            warn_at_cap(concept, size, cap)
            return rows.divide(size)
        shares = self._controller(concept, LatentClasses(below), evidence_rule).grow().members
        members = hardened(shares) * shares.sum(1, keepdim=True).round()
        return rows.judge(members.to(rows.points), "latent classes of its children's categories")

    def add_topics(
        self, engine: AmortizedEngine, start: Start, members: Members, run: Run | None
    ) -> None:
        def install(partition: Partition) -> None:
            """Set the topics to a partition, keeping the parameters that they already have."""
            if (model := engine.model).topics is None:
                n_latents = max(_LEAST_LATENTS, partition.size)
                model.nodes[TOPICS] = StickLink(n_latents, model.structure, model.priors)
            stages.start_link(engine.guide, TOPICS, {**members, TOPICS: partition.members})
            note_slots(engine)
            engine.complete(start.some_rows())

        def elbo(partition: Partition) -> float:
            assert run is not None
            install(partition)
            run[0].run_steps(run[1], _TRIAL_STEPS, "trial")
            return -run[0].evaluate(run[1])

        if run is None:
            refuse_unused(self.growth, ["rule"], "eq. 7 needs training, and this is not a fit")
        rule = ElboRule(elbo, self.growth.gamma) if self.growth.rule == "elbo" else evidence_rule
        self._topics = self._controller(TOPICS, LatentClasses(_roots(engine, members)), rule)
        install(self._topics.grow())

    def add_blank_topics(self, engine: AmortizedEngine) -> None:
        model, slots = engine.model, engine.facts
        model.nodes[TOPICS] = StickLink(slots["latents"], model.structure, model.priors)
        model.topics.use_slots(slots["live"], slots["all"])
        engine.guide.add_parent(TOPICS, slots["classes"])

    def finish(self, engine: AmortizedEngine, start: Start, run: Run) -> None:
        """Remove the topics that training has left as no row's largest."""
        while TOPICS in engine.model.nodes:
            link, live = engine.model.topics, stages.largest(engine.guide, start)[TOPICS].any(0)
            if live.all():
                return
            for size in range(len(live) - 1, int(live.sum()) - 1, -1):
                self._topics.record("remove", size, 0.0)
            link.use_slots([slot for slot, alive in zip(link.slots, live, strict=True) if alive])
            note_slots(engine)
            run[0].run_steps(run[1], _HEALING_STEPS, "training")

    def _controller(self, node: str, ways: Partitions, rule: Rule) -> GrowthController:
        growth = self.growth
        cap = growth.max_topics if node == TOPICS else growth.max_categories
        return GrowthController(node or "topics", ways, rule, cap, growth.patience, self.history)


def fresh_slots(n_topics: int) -> dict[str, Any]:
    """The facts of a stick-breaking link that has room for these topics, and has lost none."""
    sizes = {"all": n_topics, "classes": n_topics, "latents": max(_LEAST_LATENTS, n_topics)}
    return sizes | {"live": list(range(n_topics))}


def _roots(engine: AmortizedEngine, members: Members) -> Members:
    return {name: members[name] for name in engine.model.structure.children[TOPICS]}


def note_slots(engine: AmortizedEngine) -> None:
    link, model = engine.model.topics, engine.model
    engine.facts |= {
        "live": link.slots,
        "all": len(link.sticks.offsets),
        "latents": link.n_latents,
        "classes": len(engine.guide.parents[TOPICS].means),
    }
    model.structure = replace(model.structure, n_topics=len(link.slots))
