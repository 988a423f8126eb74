"""Deep-mMLDA's amortized guide."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import pyro
import torch
from torch import Tensor, nn

from pyro_mmlda.data.batch import Batch
from pyro_mmlda.guides.evidence import ConceptEvidence, Evidence, TopicEvidence
from pyro_mmlda.models import sites
from pyro_mmlda.models.base import Proportions
from pyro_mmlda.models.deep import DeepModel
from pyro_mmlda.models.named import Named


class DeepGuide(nn.Module):
    """`q(z | x) prod_c q(z_c | z, x_c)`: eq. 4 of Aoki et al., with the topics passed down.

    Evidence travels up, from modalities to concepts to topics. Samples travel down, and at each
    latent the evidence is multiplied by the model's prior. So a concept with no modality follows
    `p(z_c | z)` exactly, and one with weak evidence is helped by the others.

    In training mode it sees each modality with probability `1 - hiding`, and loses whole concepts
    half as often, while the model still scores them (section 3.3).
    """

    model: DeepModel
    ownership: Tensor

    def __init__(self, model: DeepModel, encoders: Mapping[str, nn.Module], hiding: float) -> None:
        super().__init__()
        # Not a submodule, since the model's parameters are not the guide's.
        self.__dict__["model"] = model
        self.structure, self.hiding = model.structure, hiding
        self.encoders = Named(encoders)
        sizes, members = self.structure.n_categories, self.structure.members
        self.concepts = Named({c: ConceptEvidence(len(members[c]), sizes[c]) for c in sizes})
        self.topics: TopicEvidence | None = None
        ownership = [
            [float(name in names) for names in members.values()] for name in self.structure.widths
        ]
        self.register_buffer("ownership", torch.tensor(ownership), persistent=False)

    def forward(self, batch: Batch) -> None:
        evidence = self.evidence(batch)
        with sites.rows_plate(batch):
            self._descend(evidence, pyro.sample)

    def proportions_at_means(self, batch: Batch) -> Proportions:
        """The proportions with each latent at its mean, in far less time than a trace takes."""
        theta, logits = self._descend(self.evidence(batch), lambda _, posterior: posterior.mean)
        proportions: Proportions = {concept: z.softmax(-1) for concept, z in logits.items()}
        return proportions if theta is None else proportions | {None: theta}

    def evidence(self, batch: Batch) -> dict[str | None, Evidence]:
        """What the data says of each concept's latent and, under None, of the topics'."""
        visible = self._visible(batch)
        seen = dict(zip(self.structure.widths, _columns(visible), strict=True))
        present = _columns((visible @ self.ownership).clamp_max(1))
        votes = {name: self.encoders[name](x) * seen[name] for name, x in batch.values.items()}
        evidence: dict[str | None, Evidence] = {}
        for (concept, members), any_seen in zip(
            self.structure.members.items(), present, strict=True
        ):
            inputs = [self._votes_for(concept, m, votes.get(m), len(batch)) for m in members]
            inputs += [seen[name] for name in members]
            evidence[concept] = self.concepts[concept](torch.cat(inputs, 1), any_seen)
        if self.topics is not None:
            below = zip(evidence.values(), present, strict=True)
            proportions = torch.cat(
                [found.mean.softmax(-1) * any_seen for found, any_seen in below], 1
            )
            evidence[None] = self.topics(proportions, visible.amax(1, keepdim=True))
        return evidence

    def settled_on(self, batch: Batch) -> "DeepGuide":
        """The same guide for many draws on one batch, whose networks then run only once."""
        # A subclass's own evidence may be random, or have Pyro sites.
        if type(self).evidence is not DeepGuide.evidence:
            return self
        with torch.no_grad():
            found = self.evidence(batch)

        def evidence(asked: Batch) -> dict[str | None, Evidence]:
            is_same = asked.values is batch.values and asked.observed is batch.observed
            return dict(found) if is_same else self.evidence(asked)

        settled = copy.copy(self)
        settled.__dict__["evidence"] = evidence
        return settled

    def add_topics(self, n_classes: int, n_latents: int) -> None:
        self.topics = TopicEvidence(sum(self.structure.n_categories.values()), n_classes, n_latents)

    def _descend(
        self, evidence: dict[str | None, Evidence], choose: Callable[[str, Any], Tensor]
    ) -> tuple[Tensor | None, dict[str, Tensor]]:
        """The topic proportions and each concept's logits, with latents as `choose` sets them."""
        theta = None
        if self.model.topics is not None:
            z = choose(sites.latent(), evidence[None].posterior(self.model.topic_prior()))
            theta = self.model.topics.proportions(z)
        return theta, {
            concept: choose(sites.latent(concept), evidence[concept].posterior(prior))
            for concept, prior in self.model.concept_priors(theta).items()
        }

    def _votes_for(self, concept: str, modality: str, votes: Tensor | None, n_rows: int) -> Tensor:
        size = self.structure.n_categories[concept]
        if votes is None:
            return self.ownership.new_zeros(n_rows, size)
        if votes.shape[1] == size:
            return votes
        return votes[:, self.structure.category_slice(concept, modality)]

    def _visible(self, batch: Batch) -> Tensor:
        """(rows, modalities): 1 where the guide may look."""
        absent = torch.zeros_like(batch.rows, dtype=torch.bool)
        columns = [batch.observed.get(name, absent) for name in self.structure.widths]
        observed = torch.stack(columns, 1).to(self.ownership)
        if not self.training or not self.hiding or len(columns) == 1:
            return observed
        visible = observed * (torch.rand_like(observed) >= self.hiding)
        if self.topics is not None:
            lost = torch.rand_like(observed @ self.ownership) < self.hiding / 2
            visible = visible * (lost.to(visible) @ self.ownership.T == 0)
        # A row that would be left with nothing keeps everything.
        return torch.where(visible.any(1, keepdim=True), visible, observed)


def _columns(matrix: Tensor) -> tuple[Tensor, ...]:
    """Each column as a contiguous (rows, 1), which `torch.cat` joins many times faster."""
    return matrix.T.contiguous()[:, :, None].unbind()
