"""RSB-mMLDA."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal

import torch
from torch import Tensor, nn

from pyro_mmlda.data.batch import Batcher
from pyro_mmlda.data.epochs import Epochs
from pyro_mmlda.data.structure import FLAT_CONCEPT, Concept, Structure, refuse_unused
from pyro_mmlda.data.weights import WeightsOption
from pyro_mmlda.engines import stages
from pyro_mmlda.estimators.deep import DeepMMLDA
from pyro_mmlda.growth.category_counts import LEAST_SHARE, Clusterings
from pyro_mmlda.growth.controller import (
    ElboRule,
    EvidenceRule,
    Growth,
    GrowthController,
    Partition,
    Partitions,
    Rule,
)
from pyro_mmlda.growth.latent_classes import LatentClasses
from pyro_mmlda.models.likelihoods import LikelihoodsOption
from pyro_mmlda.models.priors import Priors
from pyro_mmlda.models.sticks import StickTopics
from pyro_mmlda.start.clustering import cluster
from pyro_mmlda.start.memberships import Start
from pyro_mmlda.start.views import View
from pyro_mmlda.svi.loop import SVILoop
from pyro_mmlda.svi.training import Record, Training

_LEAST_LATENTS = 16
_TRIAL_STEPS = 60
_HEALING_STEPS = 40


class RSBMMLDA(DeepMMLDA):
    """Deep-mMLDA with recurrent stick-breaking topics, whose number it finds (Aoki et al.).

    A `Concept("auto", ...)` finds its number of categories too, and "auto" in place of `concepts`
    does that for a flat model. Every decision is in `history_`.

    >>> from pyro_mmlda.datasets import make_smart_house
    >>> house = make_smart_house()
    >>> 16 <= RSBMMLDA(house.concepts, random_state=0).fit(house.X).n_topics_ <= 18
    True
    """

    _facts = (*DeepMMLDA._facts, "slots_")

    def __init__(
        self,
        concepts: Mapping[str, Concept] | int | Literal["auto"],
        *,
        growth: Growth = Growth(),
        likelihoods: LikelihoodsOption = None,
        encoders: Mapping[str, nn.Module] | None = None,
        weights: WeightsOption = "auto",
        priors: Priors = Priors(),
        training: Training = Training(),
        device: str | torch.device = "auto",
        random_state: Any = None,
    ) -> None:
        self.concepts = concepts
        self.growth = growth
        self.likelihoods = likelihoods
        self.encoders = encoders
        self.weights = weights
        self.priors = priors
        self.training = training
        self.device = device
        self.random_state = random_state

    def _structure(self, widths: Mapping[str, int]) -> Structure:
        """The structure with 1 for every number that is still to be found."""
        names = list(self.concepts) if isinstance(self.concepts, Mapping) else [FLAT_CONCEPT]
        self.growth.check(len(names) > 1, any(map(self._is_auto, names)))
        if not isinstance(self.concepts, Mapping):
            return Structure.resolve(
                1 if self._is_auto(FLAT_CONCEPT) else self.concepts, None, widths
            )
        concepts = {
            name: Concept(1, concept.modalities) if self._is_auto(name) else concept
            for name, concept in self.concepts.items()
        }
        return Structure.resolve(concepts, 1 if len(concepts) > 1 else None, widths)

    def _is_auto(self, concept: str) -> bool:
        if isinstance(self.concepts, Mapping):
            return getattr(self.concepts[concept], "n_categories", None) == "auto"
        return self.concepts == "auto"

    def _find_start(self, batcher: Batcher) -> Start:
        self._decisions: list[Record] = []
        self.slots_: dict[str, Any] = {}

        def search(concept: str, views: list[View], size: int) -> Tensor:
            if not self._is_auto(concept):
                return cluster(views, size)
            rule, cap = EvidenceRule(LEAST_SHARE), self.growth.max_categories
            return self._controller(concept, Clusterings(views), rule, cap).grow().members

        start = Start.find(batcher, self.structure_, search)
        self.structure_ = start.structure
        return start

    def _train(
        self, loop: SVILoop, start: Start, epochs: Epochs, validation: Epochs | None
    ) -> None:
        loop.history += self._decisions
        self._decisions = loop.history
        if not self.structure_.n_topics:
            super()._train(loop, start, epochs, validation)
            return
        self._pretrain(loop, epochs)
        members = stages.current_members(self.guide_, start)

        def elbo(partition: Partition) -> float:
            self._install(partition, members)
            loop.run_steps(epochs, _TRIAL_STEPS, "trial")
            return -loop.evaluate(epochs)

        rule = ElboRule(elbo, self.growth.gamma) if self.growth.rule == "elbo" else EvidenceRule()
        controller = self._topic_controller(members, rule)
        self._install(controller.grow(), members)
        loop.converge(epochs, validation)
        while self._remove_dead(controller, start):
            loop.run_steps(epochs, _HEALING_STEPS, "training")

    def _start_topics(self, members: dict[str, Tensor]) -> None:
        """For an unfitted `build`."""
        refuse_unused(self.growth, ["rule"], "eq. 7 needs training, and this model is not fitted")
        self._install(self._topic_controller(members, EvidenceRule()).grow(), members)

    def _topic_controller(self, members: dict[str, Tensor], rule: Rule) -> GrowthController:
        return self._controller("topics", LatentClasses(members), rule, self.growth.max_topics)

    def _controller(self, level: str, ways: Partitions, rule: Rule, cap: int) -> GrowthController:
        return GrowthController(level, ways, rule, cap, self.growth.patience, self._decisions)

    def _install(self, partition: Partition, members: dict[str, Tensor]) -> None:
        """Set the upper layer to a partition, keeping the parameters that it already has."""
        if self.model_.topics is None:
            n_latents = max(_LEAST_LATENTS, partition.size)
            self.model_.topics = StickTopics(n_latents, self.structure_, self.priors_)
        stages.start_topics(self.guide_, partition.members, members)
        self._note_slots()
        self.modules_.to(self.device_).eval()

    def _remove_dead(self, controller: GrowthController, start: Start) -> bool:
        """Remove the topics that training has left as no row's largest."""
        topics = stages.largest(self.guide_, start)[None]
        live = topics.sum(0) > 0
        for size in range(len(live) - 1, int(live.sum()) - 1, -1):
            controller.record("remove", size, 0.0)
        slots = self.model_.topics.slots
        self.model_.topics.use_slots(
            [slot for slot, alive in zip(slots, live, strict=True) if alive]
        )
        self._note_slots()
        return not live.all()

    def _note_slots(self) -> None:
        topics = self.model_.topics
        self.slots_ = {
            "live": topics.slots,
            "all": len(topics.sticks.offsets),
            "latents": topics.n_latents,
            "classes": len(self.guide_.topics.means),
        }
        self.structure_ = replace(self.structure_, n_topics=len(topics.slots))
        self.model_.structure = self.guide_.structure = self.structure_

    def _add_topics(self) -> None:
        self.model_.topics = StickTopics(self.slots_["latents"], self.structure_, self.priors_)
        self.model_.topics.use_slots(self.slots_["live"], self.slots_["all"])
        self.guide_.add_topics(self.slots_["classes"], self.slots_["latents"])
