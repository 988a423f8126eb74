"""Deep-mMLDA's amortized guide."""

from collections.abc import Mapping

import pyro
import torch
from torch import Tensor, nn

from pyro_mmlda.data.batch import Batch
from pyro_mmlda.guides.evidence import Evidence, EvidenceNetwork
from pyro_mmlda.models import sites
from pyro_mmlda.models.deep import DeepModel
from pyro_mmlda.models.named import Named

_FIRST_VOTE_SHARE = 0.5
TOPIC_INPUT_SCALE = 3.0
"""Proportions are small numbers, on which weights would otherwise learn slowly."""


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
        self.concepts = Named(
            {name: self._concept_network(name) for name in self.structure.members}
        )
        self.topics: EvidenceNetwork | None = None
        members = self.structure.members.values()
        ownership = [[float(name in names) for names in members] for name in self.structure.widths]
        self.register_buffer("ownership", torch.tensor(ownership), persistent=False)

    def forward(self, batch: Batch) -> None:
        evidence = self.evidence(batch)
        with sites.rows_plate(batch):
            theta = None
            if self.model.topics is not None:
                z = pyro.sample(sites.latent(), evidence[None].posterior(self.model.topic_prior()))
                theta = self.model.topics.proportions(z)
            for concept, prior in self.model.concept_priors(theta).items():
                pyro.sample(sites.latent(concept), evidence[concept].posterior(prior))

    def evidence(self, batch: Batch) -> dict[str | None, Evidence]:
        """What the data says of each concept's latent and, under None, of the topics'."""
        visible = self._visible(batch)
        seen = dict(zip(self.structure.widths, _columns(visible), strict=True))
        present = (visible @ self.ownership).clamp_max(1)
        votes = {name: self.encoders[name](x) * seen[name] for name, x in batch.values.items()}
        evidence: dict[str | None, Evidence] = {}
        summaries = []
        for (concept, network), any_seen in zip(
            self.concepts.items(), _columns(present), strict=True
        ):
            members = self.structure.members[concept]
            inputs = [
                self._votes_for(concept, name, votes.get(name), len(batch)) for name in members
            ]
            evidence[concept] = network(torch.cat(inputs + [seen[m] for m in members], 1), any_seen)
            if self.topics is not None:
                summaries.append(
                    evidence[concept].mean.softmax(-1) * (TOPIC_INPUT_SCALE * any_seen)
                )
        if self.topics is not None:
            evidence[None] = self.topics(
                torch.cat([*summaries, present], 1), present.amax(1, keepdim=True)
            )
        return evidence

    def add_topics(self, n_latents: int) -> None:
        sizes = self.structure.n_categories
        self.topics = EvidenceNetwork(sum(sizes.values()) + len(sizes), n_latents)

    def _concept_network(self, concept: str) -> EvidenceNetwork:
        size, n_members = self.structure.n_categories[concept], len(self.structure.members[concept])
        network = EvidenceNetwork(n_members * (size + 1), size)
        network.start_as(_FIRST_VOTE_SHARE * torch.eye(size).repeat(n_members, 1))
        return network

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
