"""The names that `pyro_mmlda` offers. The package imports them when one is first used."""

from pyro_mmlda.analysis import plots
from pyro_mmlda.analysis.comparison import compare
from pyro_mmlda.analysis.export import to_arviz
from pyro_mmlda.analysis.features import distinctive_features
from pyro_mmlda.analysis.grounding import ground_words
from pyro_mmlda.analysis.metrics import matched_accuracy, nmi, topic_coherence, topic_diversity
from pyro_mmlda.analysis.report import write_report
from pyro_mmlda.analysis.retrieval_metrics import (
    component_correlations,
    mean_average_precision,
    recall_at_k,
)
from pyro_mmlda.data.bag_of_features import BagOfFeatures
from pyro_mmlda.data.covariates import Covariates
from pyro_mmlda.data.multimodal import MultimodalData
from pyro_mmlda.data.structure import Concept
from pyro_mmlda.data.weights import TokensPerRow
from pyro_mmlda.distributions import MixtureMultinomial
from pyro_mmlda.estimators.dgcca import DCCA, DGCCA
from pyro_mmlda.estimators.gcca import GCCA
from pyro_mmlda.estimators.loading import load
from pyro_mmlda.estimators.mmlda import RSBMMLDA, DeepMMLDA, GibbsMMLDA
from pyro_mmlda.growth.controller import Growth
from pyro_mmlda.guides.deep import DeepGuide
from pyro_mmlda.io.mapped import open_mapped, save_mapped
from pyro_mmlda.io.readers import read_matrix, read_modalities
from pyro_mmlda.mcmc.kernel import GibbsKernel
from pyro_mmlda.mcmc.nuts import run_nuts
from pyro_mmlda.mcmc.sampling import Sampling
from pyro_mmlda.models.deep import DeepModel
from pyro_mmlda.models.likelihoods import Likelihood
from pyro_mmlda.models.priors import Priors
from pyro_mmlda.posterior.guide_draws import draw_from_guide
from pyro_mmlda.svi.programs import as_batch, fit_svi
from pyro_mmlda.svi.training import Training

__all__ = [
    "DCCA",
    "DGCCA",
    "GCCA",
    "RSBMMLDA",
    "BagOfFeatures",
    "Concept",
    "Covariates",
    "DeepGuide",
    "DeepMMLDA",
    "DeepModel",
    "GibbsKernel",
    "GibbsMMLDA",
    "Growth",
    "Likelihood",
    "MixtureMultinomial",
    "MultimodalData",
    "Priors",
    "Sampling",
    "TokensPerRow",
    "Training",
    "as_batch",
    "compare",
    "component_correlations",
    "distinctive_features",
    "draw_from_guide",
    "fit_svi",
    "ground_words",
    "load",
    "matched_accuracy",
    "mean_average_precision",
    "nmi",
    "open_mapped",
    "plots",
    "read_matrix",
    "read_modalities",
    "recall_at_k",
    "run_nuts",
    "save_mapped",
    "to_arviz",
    "topic_coherence",
    "topic_diversity",
    "write_report",
]
