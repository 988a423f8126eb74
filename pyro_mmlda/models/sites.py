"""The Pyro sites' names. A prefix gives the role, since a concept and a modality may share one."""

from pyro_mmlda.data.structure import TOPICS

ROWS = "rows"
PARAMETER_PRIOR = "parameter_prior"


def latent(node: str) -> str:
    """A node's normal latent."""
    return "z" if node == TOPICS else f"z_{node}"


def proportions(node: str) -> str:
    """A row's proportions of a node's categories or topics."""
    return "theta" if node == TOPICS else f"theta_{node}"


def observation(modality: str) -> str:
    return f"x_{modality}"


def links(concept: str) -> str:
    """The parent's distributions over a concept's categories, where those are sampled."""
    return f"psi_{concept}"


def components(modality: str) -> str:
    """Each category's distribution over a modality's features, or its centre among real values."""
    return f"phi_{modality}"


def means(modality: str) -> str:
    """Each category's mean of a real modality in standard units, where that is sampled."""
    return f"mu_{modality}"


def scales(modality: str) -> str:
    """The Cholesky factors of the covariances about those means; deviations, if diagonal."""
    return f"scale_{modality}"


def weights(modality: str | None) -> str:
    """The effects of standardised covariates on a modality or, for None, on prevalence."""
    return "prevalence_weights" if modality is None else f"content_weights_{modality}"


def effect(covariate: str, modality: str | None) -> str:
    """One covariate's part of those, in its own units."""
    return f"effect_{covariate}" if modality is None else f"effect_{covariate}_on_{modality}"


def top_features(modality: str) -> str:
    """The top node's distributions over a modality's features: every psi on the way, times phi."""
    return f"psiphi_{modality}"
