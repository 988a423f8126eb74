"""`pyro-mmlda predict`."""

from argparse import Namespace
from functools import partial

import pandas as pd

from pyro_mmlda import MultimodalData, load
from pyro_mmlda.analysis.agreement import agreements
from pyro_mmlda.analysis.fit import levels
from pyro_mmlda.cli import tables
from pyro_mmlda.cli.covariates import add_fitted_covariates
from pyro_mmlda.cli.inputs import Inputs
from pyro_mmlda.cli.labels import read_truth
from pyro_mmlda.cli.results import MODEL, write_results
from pyro_mmlda.estimators.topic_estimator import TopicEstimator


def run(arguments: Namespace) -> None:
    path = arguments.model / MODEL if arguments.model.is_dir() else arguments.model
    fit = load(path)
    if not isinstance(fit, TopicEstimator):
        raise ValueError(f"{path} holds a {type(fit).__name__}, which has no categories.")
    table = _table(arguments, fit, _data(arguments, fit))
    if (out := arguments.out) is None:
        print(tables.as_csv(table), end="")
    else:
        write_results(out.parent, {out.name: partial(tables.write_csv, table)}, arguments.overwrite)


def _data(arguments: Namespace, fit: TopicEstimator) -> MultimodalData:
    inputs = Inputs(arguments, fit.structure_.widths)
    inputs.add(arguments.files)
    data = inputs.data()
    if arguments.covariates:
        add_fitted_covariates(arguments, data, fit.schema_.encodings)
    needed = fit.schema_.covariates.needed_for([*data.matrices, arguments.modality])
    if lacking := [name for name in needed if name not in data.tables]:
        raise ValueError(f"The model needs the covariates {lacking}. Give them with --covariates.")
    return data


def _table(arguments: Namespace, fit: TopicEstimator, data: MultimodalData) -> pd.DataFrame:
    if arguments.probabilities:
        return tables.probabilities(fit, data)
    if arguments.modality is not None:
        return tables.predicted_features(fit, data, arguments.modality, arguments.top)
    if arguments.truth:
        names = [name for name, _ in levels(fit)]
        scores = agreements(fit, data, read_truth(arguments.truth, data, names, arguments.encoding))
        return tables.confusions(scores) if arguments.confusion else tables.accuracies(scores)
    return tables.assignments(fit, data)
