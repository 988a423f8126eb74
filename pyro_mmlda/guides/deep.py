"""Deep-mMLDA's amortized guide."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import partial, reduce
from typing import Any

import pyro
import torch
from torch import Tensor, nn

from pyro_mmlda.data.batch import Batch
from pyro_mmlda.data.structure import Structure
from pyro_mmlda.guides.added import automatic_guide
from pyro_mmlda.guides.encoders import NormalEncoder
from pyro_mmlda.guides.evidence import ConceptEvidence, Evidence, HeldEvidence, ParentEvidence
from pyro_mmlda.guides.following import Following, Noting
from pyro_mmlda.models import sites
from pyro_mmlda.models.calls import calling, current_call, rows_plate
from pyro_mmlda.models.deep import DeepModel
from pyro_mmlda.models.effects import ContentEffects, Effects
from pyro_mmlda.models.graph import Proportions
from pyro_mmlda.models.named import Named
from pyro_mmlda.models.traces import latent_sites


class DeepGuide(nn.Module):
    """`q(z | x) prod_c q(z_c | z_parent, x_c)`: eq. 4 of Aoki et al., with parents passed down.

    Evidence travels up the graph, from modalities to the top. Samples travel down, and at each
    latent the evidence is multiplied by the model's prior. So a concept with nothing observed
    below it follows its prior exactly, and one with weak evidence is helped by the others.

    In training mode it sees each modality with probability `1 - hiding`, and loses whole concepts
    half as often, while the model still scores them (section 3.3).
    """

    model: DeepModel
    ownership: Tensor

    def __init__(self, model: DeepModel, encoders: Mapping[str, nn.Module], hiding: float) -> None:
        super().__init__()
        # Not a submodule, since the model's parameters are not the guide's.
        self.__dict__["model"] = model
        self.hiding, self.encoders, structure = hiding, Named(encoders), model.structure
        members = {concept: names for concept, names in structure.members.items() if names}
        self.concepts: Named[nn.Module] = Named(
            {c: ConceptEvidence(len(names), structure.sizes[c]) for c, names in members.items()}
        )
        self.added: Named[nn.Module] = Named({})
        self.follows = False
        """Whether the model is a variant whose priors are known only by running it."""
        self.corrections: Named[Effects] = Named({})
        for name, likelihood in model.likelihoods.items():
            if effects := likelihood.content_effects:
                # Its own copy, or the model's learning would move the classes that the guide sees.
                of_votes = Effects(effects.encodings, structure.total_categories(name))
                self.corrections[name] = copy.deepcopy(effects) if effects.is_real else of_votes
        self.parents: Named[ParentEvidence] = Named({})
        for node, children in reversed(structure.children.items()):
            if children and node in model.nodes:
                self.add_parent(node, structure.sizes[node])
        ownership = [[m in names for names in members.values()] for m in structure.widths]
        self.register_buffer("ownership", torch.tensor(ownership).float(), persistent=False)

    @property
    def structure(self) -> Structure:
        return self.model.structure

    def __call__(self, batch: Batch, *arguments: Any, **options: Any) -> Any:
        with calling(batch), Noting(current_call.get().shared) if self.follows else nullcontext():
            return super().__call__(batch, *arguments, **options)

    def forward(self, batch: Batch) -> None:
        evidence = self.evidence(batch)
        if not self.follows:
            with rows_plate(batch):
                self._descend(evidence, pyro.sample)
            return
        posteriors: dict[str, Any] = {
            sites.latent(n): found.posterior for n, found in evidence.items()
        }
        posteriors |= {name: partial(guide, batch=batch) for name, guide in self.added.items()}
        with Following(posteriors, current_call.get().shared):
            self.model.forward(batch)

    @torch.no_grad()
    def find_latents(self, batch: Batch) -> None:
        """Give an automatic guide to each latent of a variant that has none."""
        graph = set(map(sites.latent, self.structure.sizes))
        latents = {n: site for n, site in latent_sites(self.model, batch).items() if n not in graph}
        self.follows = bool(latents) or type(self.model).forward is not DeepModel.forward
        earlier, self.added = self.added, Named({})
        written = latent_sites(self, batch)
        for name, site in latents.items():
            if name not in written:
                self.added[name] = earlier.get(name) or automatic_guide(site, self.encoders, batch)

    def proportions_at_means(self, batch: Batch) -> Proportions:
        """The proportions with each latent at its mean, in far less time than a trace takes."""
        with calling(batch):
            return self._descend(self.evidence(batch), lambda _, posterior: posterior.mean)

    def evidence(self, batch: Batch) -> dict[str, Evidence]:
        """What the data below each node says of its latent."""
        visible, structure = self._visible(batch), self.structure
        seen = dict(zip(structure.widths, _columns(visible), strict=True))
        votes = {name: self.votes(name, batch) * seen[name] for name in batch.values}
        evidence, present = {}, {}
        any_seen = _columns((visible @ self.ownership).clamp_max(1))
        for (concept, network), own in zip(self.concepts.items(), any_seen, strict=True):
            members = structure.members[concept]
            inputs = [self._votes_for(concept, m, votes.get(m), len(batch)) for m in members]
            inputs += [seen[name] for name in members]
            evidence[concept], present[concept] = network(torch.cat(inputs, 1), own), own
        for node, classifier in self.parents.items():
            children = structure.children[node]
            shares = [evidence[child].mean.softmax(-1) * present[child] for child in children]
            below = reduce(torch.maximum, [present[child] for child in children])
            found = classifier(torch.cat(shares, 1), below)
            if node in evidence:
                found, below = found.times(evidence[node]), below.maximum(present[node])
            evidence[node], present[node] = found, below
        return evidence

    def settled_on(self, batch: Batch) -> "DeepGuide":
        """The same guide for many draws on one batch, whose networks then run only once."""
        # A subclass's own evidence may be random, or have Pyro sites.
        if type(self).evidence is not DeepGuide.evidence:
            return self
        with torch.no_grad():
            found = self.evidence(batch)

        def evidence(asked: Batch) -> dict[str, Evidence]:
            is_same = asked.values is batch.values and asked.observed is batch.observed
            return dict(found) if is_same else self.evidence(asked)

        settled = copy.copy(self)
        settled.__dict__["evidence"] = evidence
        return settled

    def add_parent(self, node: str, n_classes: int) -> None:
        """Let a node hear from its children. Lower nodes must be added first."""
        link = self.model.nodes[node]
        self.parents[node] = ParentEvidence(sum(link.sizes.values()), n_classes, link.n_latents)

    def _descend(
        self, evidence: dict[str, Evidence], choose: Callable[[str, Any], Tensor]
    ) -> Proportions:
        """The proportions, with each latent as `choose` sets it from its site and posterior."""

        def proportions(node: str, prior: Any) -> Tensor:
            z = choose(sites.latent(node), evidence[node].posterior(prior))
            return self.model.nodes[node].proportions(z)

        return self.model.walk(proportions)

    def votes(self, modality: str, batch: Batch) -> Tensor:
        """A modality's vote for each category, without what its covariates alone would say."""
        encoder, x = self.encoders[modality], batch.values[modality]
        correction = self.corrections.get(modality)
        if isinstance(correction, ContentEffects):
            x, correction = x.to_dense() - correction(batch), None
        votes = (
            encoder(x, modality in batch.holes)
            if isinstance(encoder, NormalEncoder)
            else encoder(x)
        )
        # Dividing counts by an effect would magnify their noise, so the votes are corrected.
        return votes - correction(batch) if correction else votes

    def hold(self, concept: str) -> None:
        """Let a concept's votes count as they are, without a network that could overrule them."""
        n_modalities = len(self.structure.members[concept])
        self.concepts[concept] = HeldEvidence(n_modalities, self.structure.sizes[concept])

    @contextmanager
    def holding(self) -> Iterator[None]:
        """Within it, training does not change the votes for the concepts that are held."""
        held = [c for c, network in self.concepts.items() if isinstance(network, HeldEvidence)]
        names = [name for concept in held for name in self.structure.members[concept]]
        voters = nn.ModuleList(
            [self.encoders[m] for m in names]
            + [self.corrections[m] for m in names if m in self.corrections]
        )
        voters.requires_grad_(False)
        try:
            yield
        finally:
            voters.requires_grad_(True)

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
        if any(self.parents.children()):
            lost = torch.rand_like(observed @ self.ownership) < self.hiding / 2
            visible = visible * (lost.to(visible) @ self.ownership.T == 0)
        # A row that would be left with nothing keeps everything.
        return torch.where(visible.any(1, keepdim=True), visible, observed)


def _columns(matrix: Tensor) -> tuple[Tensor, ...]:
    """Each column as a contiguous (rows, 1), which `torch.cat` joins many times faster."""
    return matrix.T.contiguous()[:, :, None].unbind()
