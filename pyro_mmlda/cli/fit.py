"""`pyro-mmlda fit`."""

import itertools
import warnings
from argparse import Namespace
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import pyro_mmlda
from pyro_mmlda import Concept, MultimodalData, TokensPerRow, write_report
from pyro_mmlda.analysis.agreement import Agreement, agreements
from pyro_mmlda.cli import results, tables
from pyro_mmlda.cli.covariates import add_stated_covariates
from pyro_mmlda.cli.inputs import Inputs
from pyro_mmlda.cli.interrupts import ctrl_c
from pyro_mmlda.cli.labels import Classes, read_labels, read_truth
from pyro_mmlda.cli.options import METHODS
from pyro_mmlda.cli.usage import level_names, refuse_equal_headings


def run(arguments: Namespace) -> None:
    inputs = Inputs(arguments, widths={})
    estimator = _estimator(arguments, _concepts(arguments, inputs))
    data = inputs.data()
    if arguments.covariates:
        estimator.set_params(covariates=add_stated_covariates(arguments, data))
    labels = _labels(arguments, data)
    # Read now so that a mistake in the file costs no fit.
    truth = read_truth(arguments.truth, data, level_names(arguments), arguments.encoding)
    _warn_of_taught_rows(labels, truth)
    estimator.fit(data, labels=labels or None)
    try:
        ctrl_c.raise_if_pressed()  # An estimator takes it to mean "stop training", and returns.
        with ctrl_c.heeded():
            scores = agreements(estimator, data, truth)
            writers = _writers(estimator, data, scores, arguments.probabilities)
            writers[results.REPORT] = partial(write_report, estimator, data, labels=truth)
            results.write_results(arguments.out, writers, arguments.overwrite, results.RESULTS)
    except KeyboardInterrupt:
        raise KeyboardInterrupt(_keep_interrupted(estimator, arguments.out)) from None
    print(f"Fitted {len(data):,} rows. Wrote {', '.join(writers)} in {arguments.out}.")
    if scores:
        table = tables.accuracies(scores)
        print(table.to_string(index=False, na_rep="", float_format="{:.3f}".format))


def _writers(
    estimator: Any, data: MultimodalData, scores: Mapping[str, Agreement], probabilities: bool
) -> dict[str, results.Writer]:
    found = {results.ASSIGNMENTS: tables.assignments(estimator, data)}
    if probabilities:
        found[results.PROBABILITIES] = tables.probabilities(estimator, data)
    if scores:
        found[results.ACCURACY] = tables.accuracies(scores)
        found[results.CONFUSION] = tables.confusions(scores)
    of_tables = {name: partial(tables.write_csv, table) for name, table in found.items()}
    return {results.MODEL: estimator.save, **of_tables}


def _keep_interrupted(estimator: Any, folder: Path) -> str:
    """Save the work so far under a name of its own, and say where it is."""
    ctrl_c.ignore_from_now()
    names = (f"interrupted-{number}.safetensors" for number in itertools.count(1))
    name = next(name for name in names if not (folder / name).exists())
    results.write_results(folder, {name: estimator.save}, overwrite=False)
    return f"No results were written, but the model so far is in {folder / name}."


def _concepts(arguments: Namespace, inputs: Inputs) -> dict[str, Concept]:
    children, kinds = {name: below for name, *below in arguments.children}, dict(arguments.kind)
    return {
        name: Concept(
            "auto" if size == "auto" else int(size),
            inputs.add(sources),
            children=children.get(name, ()),
            kind=kinds.get(name, "auto"),
        )
        for name, size, *sources in arguments.concept
    }


def _estimator(arguments: Namespace, concepts: dict[str, Concept]) -> Any:
    weights = {name: float(word) for name, word in arguments.weight + arguments.row_length}
    stated = {
        "n_topics": arguments.topics,
        "likelihoods": dict.fromkeys(arguments.gaussian, "gaussian"),
        "weights": TokensPerRow(weights) if arguments.row_length else weights,
    }
    options = {name: value for name, value in stated.items() if value}
    method = getattr(pyro_mmlda, METHODS[arguments.method])
    return method(concepts, random_state=arguments.seed, **options)


def _labels(arguments: Namespace, data: MultimodalData) -> Classes:
    if arguments.labels is None:
        return {}
    concepts = [name for name, *_ in arguments.concept]
    labels = read_labels(arguments.labels, data, concepts, arguments.encoding)
    refuse_equal_headings([*concepts, *map(tables.label_column, labels)])
    return labels


def _warn_of_taught_rows(labels: Classes, truth: Classes) -> None:
    for concept in (concept for concept in truth if concept in labels):
        pairs = zip(labels[concept], truth[concept], strict=True)
        if n_both := sum(None not in pair for pair in pairs):
            warnings.warn(
                f"{n_both} of the rows that score {concept!r} also teach it, which flatters its "
                "accuracy. Leave them empty in --truth.",
                stacklevel=1,
            )
