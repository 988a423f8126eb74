"""Assign new rows to a saved model's categories, from any of its modalities."""

import argparse
from functools import partial
from pathlib import Path

from pyro_mmlda import load
from pyro_mmlda.cli.assignments import assignments_csv, write_assignments
from pyro_mmlda.cli.fit import MODEL
from pyro_mmlda.cli.inputs import Inputs, add_reading_options
from pyro_mmlda.cli.results import check_destination, write_results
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
        if arguments.overwrite:
            raise ValueError("--overwrite needs --out, since no file is written without it.")
        print(_assign(arguments), end="")
        return
    check_destination(out.parent, [out.name], arguments.overwrite)
    writers = {out.name: partial(write_assignments, _assign(arguments))}
    write_results(out.parent, writers, arguments.overwrite)


def _assign(arguments: argparse.Namespace) -> str:
    path = arguments.model / MODEL if arguments.model.is_dir() else arguments.model
    fit = load(path)
    if not isinstance(fit, TopicEstimator):
        raise ValueError(f"{path} holds a {type(fit).__name__}, which has no categories.")
    inputs = Inputs(arguments, fit.structure_.widths)
    inputs.add(arguments.files)
    return assignments_csv(fit, inputs.data())
