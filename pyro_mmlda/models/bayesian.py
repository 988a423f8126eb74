"""Deep-mMLDA with its decoders, links and effects as sample sites."""

import pyro
import pyro.distributions as dist
from pyro.distributions import TorchDistribution
from torch import Tensor, nn

from pyro_mmlda.data.batch import Batch
from pyro_mmlda.models import sites
from pyro_mmlda.models.calls import calling
from pyro_mmlda.models.deep import DeepModel
from pyro_mmlda.models.graph import Proportions
from pyro_mmlda.models.likelihoods import BUILT_IN
from pyro_mmlda.models.likelihoods.base import BuiltIn


class BayesianModel(nn.Module):
    """It draws those sites, under the Dirichlet model's names, and then runs the model on them.

    The model alone is the same program under a point mass at `estimates`. Whatever the user's own
    code may read in its own way stays at its estimate.
    """

    def __init__(self, model: DeepModel) -> None:
        super().__init__()
        self.model, self.structure = model, model.structure
        self.decoders: dict[str, BuiltIn] = {
            name: likelihood
            for name, likelihood in model.likelihoods.items()
            if isinstance(likelihood, BuiltIn) and type(likelihood) in BUILT_IN.values()
        }
        hooks = "concept_priors", "child_priors"
        has_usual_links = all(getattr(type(model), h) is getattr(DeepModel, h) for h in hooks)
        self.parents = self.structure.parents if has_usual_links else {}

    def forward(self, batch: Batch) -> Proportions:
        with calling(batch):
            values = {name: self.model.sample_shared(name, x) for name, x in self.priors().items()}
            for name, value in self._derived(values).items():
                pyro.deterministic(name, value, event_dim=2)
            return self.model.forward(batch)

    def priors(self) -> dict[str, TorchDistribution]:
        model, sizes, found = self.model, self.structure.sizes, {}
        for child, parent in self.parents.items():
            alphas = (model.origin + model.priors.alpha_c[child]).expand(
                sizes[parent], sizes[child]
            )
            found[sites.links(child)] = dist.Dirichlet(alphas).to_event(1)
        for name, decoder in self.decoders.items():
            found |= decoder.site_priors(model.priors.beta[name])
        return found | {effects.site: effects.site_prior() for effects in model.effects().values()}

    def estimates(self) -> dict[str, Tensor]:
        found = {
            sites.links(child): self.model.nodes[parent].present_logits()[child].softmax(1)
            for child, parent in self.parents.items()
        }
        for decoder in self.decoders.values():
            found |= decoder.estimates()
        return found | {effects.site: effects.weight for effects in self.model.effects().values()}

    def has_users_parameters(self) -> bool:
        built_in = nn.ModuleList(
            [self.model.nodes, *self.decoders.values(), *self.model.effects().values()]
        )
        return bool(set(self.model.parameters()) - set(built_in.parameters()))

    def _derived(self, values: dict[str, Tensor]) -> dict[str, Tensor]:
        phi = {name: decoder.components(values) for name, decoder in self.decoders.items()}
        found = {
            sites.components(m): x for m, x in phi.items() if sites.components(m) not in values
        }
        if self.parents:
            products = self.model.from_top(phi, values)
            found |= {sites.top_features(name): x for name, x in products.items()}
        return found | {sites.effect(*key): x for key, x in self.model.effects_per_unit().items()}
