"""The mistakes that can be found without reading a file, and so before the slow imports."""

import math
from argparse import Namespace
from collections import Counter
from collections.abc import Iterable

from pyro_mmlda.cli.results import ASSIGNMENTS, RESULTS, check_destination

_KINDS = ["auto", "classes", "parts"]
_NEEDS = {
    "prevalence": "covariates",
    "content": "covariates",
    "categorical": "covariates",
    "top": "modality",
    "confusion": "truth",
}
"""Options that have no meaning without another."""


def check_usage(arguments: Namespace) -> None:
    given = {name for name, value in vars(arguments).items() if _is_given(value)}
    for option, needed in _NEEDS.items():
        if option in given and needed not in given:
            raise ValueError(f"--{option} needs --{needed}.")
    for option in given & {"children", "kind", "weight", "row_length", "vocabulary"}:
        for name in _repeats(name for name, *_ in getattr(arguments, option)):
            raise ValueError(f"--{option.replace('_', '-')} is given twice for {name!r}.")
    for option in given & {"topics", "top"}:
        if (number := getattr(arguments, option)) < 1:
            raise ValueError(f"--{option} must be 1 or more, not {number}.")
    if arguments.command == "fit":
        _check_concepts(arguments)
        _check_model(arguments)
        check_destination(arguments.out, RESULTS, arguments.overwrite)
    elif "out" in given:
        check_destination(arguments.out.parent, [arguments.out.name], arguments.overwrite)
    elif "overwrite" in given:
        raise ValueError("--overwrite needs --out, since no file is written without it.")


def level_names(arguments: Namespace) -> list[str]:
    """The levels of the model that the options of `fit` describe."""
    concepts = [name for name, *_ in arguments.concept]
    roots = set(concepts).difference(*(children for _, *children in arguments.children))
    return ["topic"] * (len(roots) > 1 or arguments.topics is not None) + concepts


def refuse_equal_headings(headings: Iterable[str]) -> None:
    for name in _repeats(headings):
        raise ValueError(f"{name!r} would head two columns of {ASSIGNMENTS}. Rename a concept.")


def _check_concepts(arguments: Namespace) -> None:
    names, parents = [name for name, *_ in arguments.concept], []
    for parent, *children in arguments.children:
        if not children:
            raise ValueError(f"--children takes a concept and its children, not only {parent!r}.")
        parents.append(parent)
    for words in arguments.concept:
        is_whole = len(words) >= (2 if words[0] in parents else 3)
        if not is_whole or not (words[1] == "auto" or (words[1].isdecimal() and int(words[1]))):
            raise ValueError(
                f"--concept takes a name, a number of categories and files, not {words}."
            )
        if words[1] == "auto" and arguments.method != "rsb":
            raise ValueError("Only --method rsb finds the number of categories by itself.")
    for option, mentioned in (
        ("--children", [name for family in arguments.children for name in family]),
        ("--kind", [name for name, _ in arguments.kind]),
    ):
        for name in (name for name in mentioned if name not in names):
            raise ValueError(f"{option} names {name!r}, but the concepts are {names}.")
    for kind in (kind for _, kind in arguments.kind if kind not in _KINDS):
        raise ValueError(f"--kind takes a concept and one of {_KINDS}, not {kind!r}.")
    refuse_equal_headings(["row", *level_names(arguments)])


def _check_model(arguments: Namespace) -> None:
    if arguments.seed < 0:
        raise ValueError(f"--seed must be 0 or more, not {arguments.seed}.")
    for method, option in ("rsb", "topics"), ("gibbs", "covariates"):
        if arguments.method == method and getattr(arguments, option) is not None:
            raise ValueError(f"--method {method} does not take --{option}.")
    for option, pairs in ("--weight", arguments.weight), ("--row-length", arguments.row_length):
        for word in (word for _, word in pairs if not _is_positive(word)):
            raise ValueError(f"{option} takes a modality and a positive number, not {word!r}.")


def _is_given(value: object) -> bool:
    return value is not None and value is not False and value != []


def _is_positive(word: str) -> bool:
    try:
        return 0 < float(word) < math.inf
    except ValueError:
        return False


def _repeats(names: Iterable[str]) -> list[str]:
    return [name for name, count in Counter(names).items() if count > 1]
