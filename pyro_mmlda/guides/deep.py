"""Deep-mMLDA's amortized guide."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial, reduce
from itertools import chain
from typing import Any

import pyro
import torch
from torch import Tensor, nn

from pyro_mmlda.data.batch import Batch
from pyro_mmlda.data.structure import Structure
from pyro_mmlda.guides.added import automatic_guide
from pyro_mmlda.guides.amounts import Amounts
from pyro_mmlda.guides.evidence import ConceptEvidence, Evidence, HeldEvidence, ParentEvidence
from pyro_mmlda.guides.following import Following, Noting
from pyro_mmlda.guides.unmixing import PartsEvidence, Reading, ShareEncoder
from pyro_mmlda.models import sites
from pyro_mmlda.models.calls import calling, current_call, rows_plate
from pyro_mmlda.models.deep import DeepModel
from pyro_mmlda.models.effects import ContentEffects, Effects
from pyro_mmlda.models.graph import Proportions
from pyro_mmlda.models.named import Named
from pyro_mmlda.models.traces import latent_sites


class DeepGuide(nn.Module):
    """Deep-mMLDA's guide, `q(z | x) prod_c q(z_c | z_parent, x_c)`, after eq. 4 of Aoki et al.

    Evidence travels up the graph, from modalities to the top. Samples travel down, and at each
    latent the evidence is multiplied by the model's prior. So a concept with nothing observed below
    it follows its prior exactly, and one with weak evidence is helped by the others.

    To change it, override `forward` or `evidence`, and name the subclass as an estimator's
    `guide_class`. The estimator creates it.

    Args:
        model: The model whose latents it infers.
        encoders: For each modality, the module that turns a batch into votes for the categories.
        hiding: The chance that training hides a modality from it, while the model still scores that
            modality. Whole concepts are hidden half as often (section 3.3).

    >>> from pyro_mmlda import DeepMMLDA
    >>> class Blindfolded(DeepGuide):
    ...     def evidence(self, batch):
    ...         return super().evidence(batch.without("image"))
    >>> class BlindfoldedMMLDA(DeepMMLDA):
    ...     guide_class = Blindfolded
    >>> X = {"image": [[9, 0], [0, 9]], "word": [[3, 0], [0, 3]]}
    >>> model, guide, batch = BlindfoldedMMLDA(2).build(X)
    >>> guide(batch)
    """

    model: DeepModel
    ownership: Tensor

    def __init__(self, model: DeepModel, encoders: Mapping[str, nn.Module], hiding: float) -> None:
        super().__init__()
        # Not a submodule, since the model's parameters are not the guide's.
        self.__dict__["model"] = model
        self.encoders: Named[Any] = Named(encoders)
        self.hiding, structure = hiding, model.structure
        members = {concept: names for concept, names in structure.members.items() if names}
        self.mixed = {
            c: [m for m in names if isinstance(encoders[m], ShareEncoder)]
            for c, names in members.items()
        }
        """By concept, the modalities whose tokens are read as a mixture of its parts."""
        self.voters = {c: [m for m in members[c] if m not in self.mixed[c]] for c in members}
        """By concept, its other modalities."""
        self.concepts: Named[nn.Module] = Named(
            {c: ConceptEvidence(len(ms), structure.sizes[c]) for c, ms in self.voters.items() if ms}
        )
        self.parts = Named(
            {c: PartsEvidence(len(ms), structure.sizes[c]) for c, ms in self.mixed.items() if ms}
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
        groups = [*members.values(), *self.voters.values()]
        belonging = torch.tensor(
            [[m in names for names in groups] for m in structure.widths]
        ).float()
        self.register_buffer("ownership", belonging[:, : len(members)].clone(), persistent=False)
        self.amounts = Amounts(belonging)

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
        evidence, amounts = self._from_modalities(batch)
        for node, classifier in self.parents.items():
            children = self.structure.children[node]
            shares = [evidence[c].mean.softmax(-1) * amounts[c].sign() for c in children]
            below = reduce(torch.maximum, [evidence[c].passed_up(amounts[c]) for c in children])
            found = classifier(torch.cat(shares, 1), below)
            if node in evidence:
                found, below = found.times(evidence[node]), below.maximum(amounts[node])
            evidence[node], amounts[node] = found, below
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
        correction = self.corrections.get(modality)
        if isinstance(correction, ContentEffects):
            corrected = {modality: batch.dense(modality) - correction(batch)}
            batch, correction = replace(batch, values=corrected), None
        votes = self.encoders[modality](batch)
        # Dividing counts by an effect would magnify their noise, so the votes are corrected.
        return votes - correction(batch) if correction else votes

    def invert_decoders(self) -> None:
        """Bring the encoders of parts up to date. Call it whenever the decoders have moved."""
        for name in chain(*self.mixed.values()):
            decoder: Any = self.model.likelihoods[name]
            self.encoders[name].invert(decoder.logits.softmax(-1))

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

    def _from_modalities(self, batch: Batch) -> tuple[dict[str, Evidence], dict[str, Tensor]]:
        """What each concept's own modalities say, and how much that is beside a usual row."""
        visible, names = self._visible(batch), list(self.structure.widths)
        tokens = visible * self._tokens(batch)
        seen = dict(zip(names, _columns(visible), strict=True))
        votes = {name: self.votes(name, batch) * seen[name] for name in batch.values}

        def votes_for(concept: str, modality: str) -> Tensor:
            return self._votes_for(concept, modality, votes.get(modality), len(batch))

        def reading(concept: str, modality: str) -> Reading:
            own = tokens[:, names.index(modality), None]
            return self.encoders[modality].read(votes_for(concept, modality), own)

        columns, evidence = _columns(self.amounts(tokens, visible)), {}
        amounts = {concept: columns[n].detach() for n, concept in enumerate(self.voters)}
        of_voters = columns[len(amounts) :]
        for (concept, voters), amount in zip(self.voters.items(), of_voters, strict=True):
            found = None
            if voters:
                inputs = [votes_for(concept, m) for m in voters] + [seen[m] for m in voters]
                found = self.concepts[concept](torch.cat(inputs, 1), amount)
            if mixed := self.mixed[concept]:
                readings = [reading(concept, m) for m in mixed]
                found = self.parts[concept](
                    readings, [seen[m] for m in mixed], amounts[concept], found
                )
            assert found is not None
            evidence[concept] = found
        return evidence, amounts

    def _tokens(self, batch: Batch) -> Tensor:
        """(rows, modalities): the weighted totals."""
        absent = self.ownership.new_zeros(len(batch))
        totals = {name: batch.totals[name] * batch.weights[name] for name in batch.values}
        return torch.stack([totals.get(name, absent) for name in self.structure.widths], 1)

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
