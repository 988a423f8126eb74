"""The Pyro sites' names. A prefix gives the role, since a concept and a modality may share one."""

import pyro
from torch import Tensor

from pyro_mmlda.data.batch import Batch

ROWS = "rows"
PARAMETER_PRIOR = "parameter_prior"


def latent(concept: str | None = None) -> str:
    """The normal latent of a concept, or of the upper layer."""
    return "z" if concept is None else f"z_{concept}"


def proportions(concept: str | None = None) -> str:
    """A row's proportions of a concept's categories, or of the topics."""
    return "theta" if concept is None else f"theta_{concept}"


def observation(modality: str) -> str:
    return f"x_{modality}"


def links(concept: str) -> str:
    """Each topic's distribution over a concept's categories, where that is sampled."""
    return f"psi_{concept}"


def components(modality: str) -> str:
    """Each category's distribution over a modality's features, where that is sampled."""
    return f"phi_{modality}"


def topic_features(modality: str) -> str:
    """Each topic's distribution over a modality's features: psi times phi."""
    return f"psiphi_{modality}"


def record_proportions(concept: str | None, theta: Tensor) -> Tensor:
    return pyro.deterministic(proportions(concept), theta, event_dim=1)


def rows_plate(batch: Batch) -> pyro.plate:
    """The plate over rows, which scales a minibatch up to the whole data set."""
    if len(batch) == batch.n_total:
        return pyro.plate(ROWS, len(batch), dim=-1, device=str(batch.rows.device))
    return pyro.plate(ROWS, batch.n_total, subsample=batch.rows, dim=-1)
