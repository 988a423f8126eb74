"""What follows for SVI from each concept's kind: its guide's freedom, and its priors."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from pyro_mmlda.data.structure import Structure
from pyro_mmlda.models.likelihoods import Blend, Gaussian, Likelihood
from pyro_mmlda.models.priors import Concentrations, Priors
from pyro_mmlda.start.choices import Choice, stated_kinds
from pyro_mmlda.start.memberships import Start
from pyro_mmlda.start.parts import thinning

_CLASSES_ANCHOR = 0.2
"""Under a free guide, the likelihood would turn classes into parts."""
_PARTS_ANCHOR = 1.0
"""An encoder's rough proportions would blur the parts, so the tokens behind them count in full."""
_SHARP_ALPHA = 0.03
"""A real vector is one token, too few to make a row one class against the usual prior."""
_LEAST_SAY = 0.05


@dataclass(frozen=True)
class Settings:
    likelihoods: Mapping[str, Likelihood]
    stated: Priors
    users_own: Collection[str]
    """The modalities that the user's code reads, which may know more than the start does."""

    def kinds(self, structure: Structure) -> dict[str, Choice]:
        """Those that the data is not to decide."""
        kinds = {}
        for concept, names in structure.members.items():
            if self.stated.anchor is not None:
                kinds[concept] = Choice("classes", "An anchor is stated.")
            elif names and all(isinstance(self.likelihoods[name], Blend) for name in names):
                kinds[concept] = Choice("parts", "Its modalities are blends.")
        return kinds | stated_kinds(structure)

    def guide(self, concept: str, start: Start) -> Choice:
        """Whether training may change which category a concept's modalities vote for."""
        if start.kind(concept) == "parts":
            return Choice("free", "The likelihood knows a row's parts best.")
        if concept in start.labels:
            return Choice("held", "The likelihood knows nothing of the labels.")
        if any(name in self.users_own for name in start.structure.members[concept]):
            return Choice("free", "The variant may know more than the start.")
        if self.stated.anchor is not None:
            return Choice("free", "An anchor is stated.")
        return Choice("held", "The likelihood alone would turn classes into parts.")

    def priors(self, usual: Concentrations, start: Start) -> Concentrations:
        """With new values for what the user has left open."""
        structure, stated = start.structure, self.stated
        sharp = {c: _SHARP_ALPHA for c in structure.members if self._has_normal_classes(c, start)}
        if stated.alpha is None:
            usual = replace(usual, alpha=sharp.get(structure.top, usual.alpha))
        if stated.alpha_c is None or isinstance(stated.alpha_c, Mapping):
            alphas = usual.alpha_c | sharp | dict(stated.alpha_c or {})
            usual = replace(usual, alpha_c={name: float(alphas[name]) for name in usual.alpha_c})
        if stated.beta is None:
            thinned = {
                m: thinning(len(x.T)) for p in start.parts.values() for m, x in p.counts.items()
            }
            usual = replace(usual, beta={m: x * thinned.get(m, 1) for m, x in usual.beta.items()})
        if stated.anchor is None:
            usual = usual.with_anchors({m: self._anchor(m, start) for m in structure.widths})
        return usual

    def _has_normal_classes(self, concept: str, start: Start) -> bool:
        says, names = start.choices[concept]["says"].value, start.structure.members[concept]
        say = sum(says[name] for name in names if isinstance(self.likelihoods[name], Gaussian))
        return start.kind(concept) == "classes" and say > _LEAST_SAY

    def _anchor(self, modality: str, start: Start) -> float:
        """The share of all rows' tokens, as the start assigns them, that counts in the prior."""
        owners = start.structure.owners(modality)
        if any(modality in start.parts[c].counts for c in owners if c in start.parts):
            return max(_PARTS_ANCHOR * float(start.coverage[modality]), _CLASSES_ANCHOR)
        classes = [concept for concept in owners if start.kind(concept) == "classes"]
        return _CLASSES_ANCHOR * any(self.guide(c, start).value == "free" for c in classes)
