"""Fit concepts to their files, and write the model, the assignments and a report."""

import argparse
import itertools
from collections.abc import Collection
from functools import partial
from pathlib import Path
from typing import Any

from pyro_mmlda import RSBMMLDA, Concept, DeepMMLDA, GibbsMMLDA, MultimodalData, write_report
from pyro_mmlda.cli.assignments import assignments_csv, label_column, write_assignments
from pyro_mmlda.cli.inputs import Inputs, add_reading_options
from pyro_mmlda.cli.interrupts import ctrl_c
from pyro_mmlda.cli.labels import read_labels
from pyro_mmlda.cli.results import check_destination, write_results

MODEL, ASSIGNMENTS, REPORT = RESULTS = "model.safetensors", "assignments.csv", "report.html"
_METHODS: dict[str, Any] = {"deep": DeepMMLDA, "gibbs": GibbsMMLDA, "rsb": RSBMMLDA}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--concept",
        action="append",
        nargs="+",
        required=True,
        metavar=("NAME CATEGORIES FILE", "FILE"),
        help="a concept, its number of categories and its modalities' files; repeat for each one",
    )
    parser.add_argument(
        "--topics", type=int, metavar="N", help="default: the largest number of categories"
    )
    parser.add_argument(
        "--method",
        choices=_METHODS,
        default="deep",
        help="rsb finds the topics' number, and takes auto for CATEGORIES (default: deep)",
    )
    parser.add_argument(
        "--gaussian",
        action="append",
        default=[],
        metavar="MODALITY",
        help="a modality of real values and not counts; repeat for each one",
    )
    parser.add_argument(
        "--labels",
        type=Path,
        metavar="FILE",
        help="a table with a column for each labelled concept, and empty cells where unknown",
    )
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="default: 0")
    parser.add_argument(
        "--out", type=Path, default="results", metavar="FOLDER", help="default: results"
    )
    parser.add_argument("--overwrite", action="store_true", help="replace earlier results")
    add_reading_options(parser)


def run(arguments: argparse.Namespace) -> None:
    check_destination(arguments.out, RESULTS, arguments.overwrite)
    inputs = Inputs(arguments, widths={})
    estimator = _estimator(arguments, _concepts(arguments, inputs))
    data = inputs.data()
    estimator.fit(data, labels=_labels(arguments, data, estimator.concepts))
    try:
        ctrl_c.raise_if_pressed()  # An estimator takes it to mean "stop training", and returns.
        with ctrl_c.heeded():
            writers = {
                MODEL: estimator.save,
                ASSIGNMENTS: partial(write_assignments, assignments_csv(estimator, data)),
                REPORT: partial(write_report, estimator, data),
            }
            write_results(arguments.out, writers, arguments.overwrite)
    except KeyboardInterrupt:
        raise KeyboardInterrupt(_keep_interrupted(estimator, arguments.out)) from None
    print(f"Fitted {len(data):,} rows. Wrote {', '.join(RESULTS)} in {arguments.out}.")


def _keep_interrupted(estimator: Any, folder: Path) -> str:
    """Save the work so far under a name of its own, and say where it is."""
    ctrl_c.ignore_from_now()
    names = (f"interrupted-{number}.safetensors" for number in itertools.count(1))
    name = next(name for name in names if not (folder / name).exists())
    write_results(folder, {name: estimator.save}, overwrite=False)
    return f"No results were written, but the model so far is in {folder / name}."


def _concepts(arguments: argparse.Namespace, inputs: Inputs) -> dict[str, Concept]:
    has_topics = len(arguments.concept) > 1 or arguments.topics is not None
    other_columns = ["row", "topic"] if has_topics else ["row"]
    concepts: dict[str, Concept] = {}
    for words in arguments.concept:
        if len(words) < 3 or not (words[1].isdecimal() or words[1] == "auto"):
            raise ValueError(
                f"--concept takes a name, a number of categories and files, not {words}."
            )
        name, size, *sources = words
        if name in concepts or name in other_columns:
            raise ValueError(f"{name!r} would head two columns of {ASSIGNMENTS}. Rename a concept.")
        if size == "auto" and arguments.method != "rsb":
            raise ValueError("Only --method rsb finds the number of categories by itself.")
        concepts[name] = Concept("auto" if size == "auto" else int(size), inputs.add(sources))
    return concepts


def _labels(
    arguments: argparse.Namespace, data: MultimodalData, concepts: Collection[str]
) -> dict[str, Any] | None:
    if arguments.labels is None:
        return None
    labels = read_labels(arguments.labels, data, concepts, arguments.encoding)
    for name in (name for name in map(label_column, labels) if name in concepts):
        raise ValueError(f"{name!r} would head two columns of {ASSIGNMENTS}. Rename a concept.")
    return labels


def _estimator(arguments: argparse.Namespace, concepts: dict[str, Concept]) -> Any:
    if arguments.seed < 0:
        raise ValueError(f"--seed must be 0 or more, not {arguments.seed}.")
    estimator = _METHODS[arguments.method](concepts, random_state=arguments.seed)
    for option, parameter, value in (
        ("--topics", "n_topics", arguments.topics),
        ("--gaussian", "likelihoods", dict.fromkeys(arguments.gaussian, "gaussian") or None),
    ):
        if value is None:
            continue
        if parameter not in estimator.get_params():
            raise ValueError(f"--method {arguments.method} does not take {option}.")
        estimator.set_params(**{parameter: value})
    return estimator
