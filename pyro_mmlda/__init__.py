"""Learning from multimodal data with Pyro."""

from pyro_mmlda.analysis.metrics import matched_accuracy
from pyro_mmlda.data.multimodal import MultimodalData
from pyro_mmlda.data.structure import Concept
from pyro_mmlda.data.weights import TokensPerRow
from pyro_mmlda.estimators.deep import DeepMMLDA
from pyro_mmlda.estimators.loading import load
from pyro_mmlda.inference.training import Training
from pyro_mmlda.models.likelihoods import Likelihood
from pyro_mmlda.models.priors import Priors

__all__ = [
    "Concept",
    "DeepMMLDA",
    "Likelihood",
    "MultimodalData",
    "Priors",
    "TokensPerRow",
    "Training",
    "load",
    "matched_accuracy",
]
