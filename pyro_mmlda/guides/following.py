"""A guide that runs the model itself, and so meets every latent with the prior that it has."""

from collections.abc import Callable, Mapping
from typing import Any

from pyro.distributions import TorchDistribution
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from pyro_mmlda.guides.added import centre_of


class Following(Messenger):
    """Gives each latent the posterior that follows from its prior, and hides every other site.

    A latent without one is left to the user's own guide. If that has not yet drawn it, it stands
    at its centre for now, which only the guide's view of later priors depends on.
    """

    def __init__(
        self,
        posteriors: Mapping[str, Callable[[TorchDistribution], TorchDistribution]],
        drawn: Mapping[str, Tensor],
    ) -> None:
        super().__init__()
        self.posteriors, self.drawn = posteriors, drawn

    def _pyro_sample(self, msg: Any) -> None:
        name = msg["name"]
        if name in self.posteriors:
            msg["fn"] = self.posteriors[name](msg["fn"])
        elif not site_is_subsample(msg):
            msg["stop"] = True
            if msg["value"] is None:
                msg["value"] = self.drawn[name] if name in self.drawn else centre_of(msg["fn"])


class Noting(Messenger):
    """Notes the value of every latent that is drawn."""

    def __init__(self, drawn: dict[str, Tensor]) -> None:
        super().__init__()
        self.drawn = drawn

    def _pyro_post_sample(self, msg: Any) -> None:
        if not msg["is_observed"] and not site_is_subsample(msg):
            self.drawn[msg["name"]] = msg["value"]
