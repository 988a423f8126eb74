"""How a Gibbs fit tells the categories of its labelled concepts."""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import nn

from pyro_mmlda.data.batch import Batch
from pyro_mmlda.data.schema import Schema
from pyro_mmlda.data.structure import Structure
from pyro_mmlda.engines import stages
from pyro_mmlda.guides.evidence import FIRST_VOTE_SHARE
from pyro_mmlda.models.categories import Categories
from pyro_mmlda.models.graph import Proportions
from pyro_mmlda.models.named import Named


class LabelClassifier(nn.Module):
    """The encoders that SVI would hold. A row's likelihood follows its loudest features instead."""

    def __init__(
        self,
        schema: Schema,
        structure: Structure,
        concepts: Collection[str],
        categories: Mapping[str, Categories],
    ) -> None:
        super().__init__()
        self.structure = structure
        self.concepts = [concept for concept in concepts if structure.members[concept]]
        names = [name for concept in self.concepts for name in structure.members[concept]]
        self.encoders: Named[Any] = Named(
            {m: stages.voting_encoder(m, schema, categories[m], is_gaussian=True) for m in names}
        )

    @torch.no_grad()
    def forward(self, batch: Batch, folded_in: Proportions) -> Proportions:
        """The proportions, with its own wherever a labelled concept has a modality in the row."""
        found = Proportions(folded_in)
        for concept in self.concepts:
            logits = torch.zeros_like(found[concept])
            has_votes = torch.zeros_like(logits, dtype=torch.bool)
            for name in (m for m in self.structure.members[concept] if m in batch.values):
                votes = self.encoders[name](batch)[:, self.structure.category_slice(concept, name)]
                logits += FIRST_VOTE_SHARE * votes * batch.observed[name][:, None]
                has_votes |= batch.observed[name][:, None]
            found[concept] = logits.softmax(1).where(has_votes, found[concept])
        return found
