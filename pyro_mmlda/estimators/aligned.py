"""The two papers together: an example of a variant."""

import pyro
import torch

from pyro_mmlda.cca import gcca_objective
from pyro_mmlda.data.batch import Batch
from pyro_mmlda.estimators.mmlda import DeepMMLDA
from pyro_mmlda.guides.deep import DeepGuide
from pyro_mmlda.guides.evidence import Evidence


class AlignedGuide(DeepGuide):
    """Adds `strength * S` a row to the ELBO, with each concept's encoding as one view."""

    strength = 1.0

    def evidence(self, batch: Batch) -> dict[str, Evidence]:
        evidence = super().evidence(batch)
        # Only in training, since a prediction or a score must not depend on the other rows.
        if self.training:
            concepts = [evidence[name] for name in self.structure.members]
            views = [concept.mean for concept in concepts]
            seen = torch.stack([concept.precision.any(1) for concept in concepts], 1)
            n_components = min(len(batch) - 1, *(view.shape[1] for view in views))
            S = gcca_objective(views, n_components, ridge=1e-3, observed=seen)
            # A guide's factors are subtracted from the ELBO.
            pyro.factor("alignment", -self.strength * batch.n_total * S, has_rsample=True)
        return evidence


class AlignedMMLDA(DeepMMLDA):
    """Deep-mMLDA whose concepts' encoders are also trained to agree, by DGCCA's factor.

    The arguments are those of `DeepMMLDA`, and there must be at least two concepts.

    >>> from pyro_mmlda.datasets import make_planted
    >>> planted = make_planted(30, 2, 2, n_concepts=2)
    >>> AlignedMMLDA(planted.concepts, random_state=0).fit(planted.X).n_topics_
    2
    """

    guide_class = AlignedGuide
