"""The upper layer of Deep-mMLDA."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from pyro_mmlda.data.structure import Structure
from pyro_mmlda.models.priors import Concentrations, normal_scale

WINNING_LOGIT = 7.0


class Topics(nn.Module):
    """From a normal latent to topic proportions, and from those to each concept's logits."""

    n_latents: int
    prior_scale: float

    def __init__(self, structure: Structure, priors: Concentrations) -> None:
        super().__init__()
        self.sizes = structure.n_categories
        scales = [normal_scale(priors.alpha_c[name], size) for name, size in self.sizes.items()]
        self.log_scales = nn.Parameter(torch.tensor(scales).log())

    def proportions(self, z: Tensor) -> Tensor:
        raise NotImplementedError

    def link_logits(self) -> list[Tensor]:
        """B: for each concept, (topics, categories)."""
        raise NotImplementedError

    def start_at(self, link_logits: Mapping[str, Tensor]) -> Tensor:
        """Set B. Returns, for each topic, a latent at which that topic has nearly everything."""
        raise NotImplementedError

    def below(self, theta: Tensor) -> dict[str, tuple[Tensor, Tensor]]:
        """The mean and the scale of each concept's logits."""
        layers = zip(self.sizes, self.link_logits(), self.log_scales.exp(), strict=True)
        return {concept: (theta @ logits, scale) for concept, logits, scale in layers}


class SoftmaxTopics(Topics):
    """A set number of topics, with `theta = softmax(z)`."""

    def __init__(self, n_topics: int, structure: Structure, priors: Concentrations) -> None:
        super().__init__(structure, priors)
        self.n_latents, self.prior_scale = n_topics, normal_scale(priors.alpha, n_topics)
        self.links = nn.ParameterList(torch.zeros(n_topics, n) for n in self.sizes.values())

    def proportions(self, z: Tensor) -> Tensor:
        return z.softmax(-1)

    def link_logits(self) -> list[Tensor]:
        return list(self.links)

    @torch.no_grad()
    def start_at(self, link_logits: Mapping[str, Tensor]) -> Tensor:
        for concept, link in zip(self.sizes, self.links, strict=True):
            link.copy_(link_logits[concept])
        return WINNING_LOGIT * torch.eye(self.n_latents)
