"""The commands and their options. Nothing slow is imported here, so that help comes at once."""

import argparse
from pathlib import Path
from typing import Any, NoReturn

from pyro_mmlda.version import __version__

PROGRAM = "pyro-mmlda"
METHODS = {"deep": "DeepMMLDA", "gibbs": "GibbsMMLDA", "rsb": "RSBMMLDA"}


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        line = " ".join(f"{PROGRAM}: error: {message}. See {self.prog} --help.".split())
        self.exit(2, f"{line}\n")


def make_parser() -> Parser:
    parser = Parser(prog=PROGRAM, description="Find categories in multimodal data.")
    parser.add_argument("--version", action="version", version=f"{PROGRAM} {__version__}")
    commands = parser.add_subparsers(required=True)

    def command(name: str, purpose: str) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=purpose, description=purpose)
        added.set_defaults(command=name)
        return added

    command("demo", "Fit a simulated smart house, and name what happens in a new scene.")
    _fit(command("fit", "Fit concepts to files, and write the model, assignments and a report."))
    _predict(command("predict", "Apply a saved model to new rows, from any of its modalities."))
    return parser


def _fit(parser: argparse.ArgumentParser) -> None:
    graph = parser.add_argument_group("concepts (repeat an option for each concept)")
    graph.add_argument(
        "--concept",
        action="append",
        nargs="+",
        required=True,
        metavar=("NAME CATEGORIES", "FILE"),
        help="a concept, its number of categories and its modalities' files",
    )
    _repeated(graph, "--children", ("CONCEPT CHILD", "CHILD"), "the concepts below it", nargs="+")
    _repeated(graph, "--kind", ("CONCEPT", "KIND"), "classes or parts (default: the data decides)")

    model = parser.add_argument_group("the model")
    model.add_argument(
        "--topics", type=int, metavar="N", help="default: the largest number of categories"
    )
    model.add_argument(
        "--method",
        choices=METHODS,
        default="deep",
        help="rsb finds the topics' number, and takes auto for CATEGORIES (default: deep)",
    )
    model.add_argument("--seed", type=int, default=0, metavar="N", help="default: 0")

    senses = parser.add_argument_group("modalities (repeat an option for each modality)")
    _repeated(senses, "--gaussian", "MODALITY", "it holds real values and not counts")
    weights = senses.add_mutually_exclusive_group()
    _repeated(weights, "--weight", ("MODALITY", "NUMBER"), "multiply its log-likelihood by this")
    _repeated(
        weights,
        "--row-length",
        ("MODALITY", "TOKENS"),
        "scale each of its rows to this total, as Serket's weights do",
    )

    known = parser.add_argument_group("known classes")
    known.add_argument(
        "--labels",
        type=Path,
        metavar="FILE",
        help="classes to learn from: a column for each labelled concept, empty where unknown",
    )
    _truth(known, "classes to score the result against, which the fit never sees")

    covariates = parser.add_argument_group("covariates")
    _covariates(covariates, "by default each one shifts the top level's proportions")
    _repeated(covariates, "--prevalence", "COLUMN", "use this column to shift those proportions")
    _repeated(covariates, "--content", ("MODALITY", "COLUMN"), "use it to shift these features")
    _repeated(covariates, "--categorical", "COLUMN", "its numbers name groups, such as donors")

    results = parser.add_argument_group("results")
    results.add_argument(
        "--probabilities", action="store_true", help="also write those of every level's categories"
    )
    results.add_argument(
        "--out", type=Path, default="results", metavar="FOLDER", help="default: results"
    )
    results.add_argument("--overwrite", action="store_true", help="replace earlier results")
    _reading(parser)


def _predict(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, metavar="MODEL", help="a model, or the folder of a fit")
    parser.add_argument(
        "files", nargs="+", metavar="FILE", help="named after its modality, or MODALITY=FILE"
    )
    _covariates(parser, "needed if the model was fitted with them")
    table = parser.add_argument_group("the table to write (default: each row's categories)")
    choice = table.add_mutually_exclusive_group()
    choice.add_argument(
        "--probabilities", action="store_true", help="those of every level's categories"
    )
    choice.add_argument("--modality", help="its features, as predicted from the other modalities")
    _truth(choice, "the accuracy against these known classes")
    table.add_argument(
        "--top", type=int, metavar="N", help="with --modality: name only the N likeliest features"
    )
    table.add_argument(
        "--confusion", action="store_true", help="with --truth: the confusion matrices instead"
    )
    table.add_argument("--out", type=Path, metavar="CSV", help="default: standard output")
    table.add_argument("--overwrite", action="store_true", help="replace an existing file")
    _reading(parser)


def _truth(group: Any, purpose: str) -> None:
    layouts = "a table with a column for each level, or one level's list"
    _repeated(group, "--truth", "[LEVEL=]FILE", f"{purpose}: {layouts}")


def _covariates(group: Any, remark: str) -> None:
    text = f"a table with a named column for each covariate; {remark}"
    group.add_argument("--covariates", type=Path, metavar="FILE", help=text)


def _reading(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("reading (each applies to every file whose format takes it)")
    switch = argparse.BooleanOptionalAction
    group.add_argument("--header", action=switch, help="whether the first row names the columns")
    group.add_argument("--row-names", action=switch, help="whether the first column names the rows")
    group.add_argument("--decimal", choices=(".", ","), metavar="MARK", help="'.' or ','")
    group.add_argument("--encoding", help="of text files (default: UTF-8)")
    group.add_argument(
        "--samples", choices=("rows", "columns"), help="where the files keep their samples"
    )
    group.add_argument("--zero-based", action=switch, help="whether svmlight features count from 0")
    _repeated(group, "--vocabulary", ("MODALITY", "FILE"), "its features' names, one on each line")


def _repeated(
    group: Any, option: str, words: str | tuple[str, str], purpose: str, nargs: int | str = 2
) -> None:
    """An option that may be given several times, each with one word or with several."""
    count = None if isinstance(words, str) else nargs
    group.add_argument(
        option, action="append", default=[], nargs=count, metavar=words, help=purpose
    )
