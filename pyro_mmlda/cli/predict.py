"""Assign new rows to a saved model's categories, from any of its modalities."""

import argparse
from pathlib import Path

from pyro_mmlda import load
from pyro_mmlda.cli.fit import MODEL
from pyro_mmlda.cli.inputs import Inputs, add_reading_options
from pyro_mmlda.cli.outputs import CSV_ENCODING, assignments_csv, staged
from pyro_mmlda.estimators.topic_estimator import TopicEstimator


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, metavar="MODEL", help="a model, or the folder of a fit")
    parser.add_argument(
        "files", nargs="+", metavar="FILE", help="named after its modality, or MODALITY=FILE"
    )
    parser.add_argument("--out", type=Path, metavar="CSV", help="default: standard output")
    parser.add_argument("--overwrite", action="store_true", help="replace an existing file")
    add_reading_options(parser)


def run(arguments: argparse.Namespace) -> None:
    if (out := arguments.out) is None:
        print(_assign(arguments), end="")
        return
    with staged(out.parent, [out.name], arguments.overwrite) as stage:
        (stage / out.name).write_text(_assign(arguments), CSV_ENCODING)


def _assign(arguments: argparse.Namespace) -> str:
    path = arguments.model / MODEL if arguments.model.is_dir() else arguments.model
    fit = load(path)
    if not isinstance(fit, TopicEstimator):
        raise ValueError(f"{path} holds a {type(fit).__name__}, which has no categories.")
    inputs = Inputs(arguments, fit.structure_.widths)
    inputs.add(arguments.files)
    return assignments_csv(fit, inputs.data())
