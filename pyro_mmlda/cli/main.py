"""The entry point: choosing a subcommand, and putting its failures and warnings on one line."""

import argparse
import sys
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

from pyro_mmlda.cli import demo, fit, predict
from pyro_mmlda.cli.inputs import in_option_terms
from pyro_mmlda.cli.interrupts import ctrl_c

_PROGRAM = "pyro-mmlda"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        _say("error", f"{message}. See {self.prog} --help.")
        self.exit(2)


def main(argv: Sequence[str] | None = None) -> int:
    with ctrl_c.watched(), warnings.catch_warnings():
        warnings.showwarning = _show_warning
        try:
            with ctrl_c.heeded():
                arguments = _parser().parse_args(argv)
                arguments.run(arguments)
        except KeyboardInterrupt as interrupt:
            ctrl_c.ignore_from_now()
            _say("error", f"Interrupted. {interrupt}")
            return 130
        except Exception as error:
            _say("error", _explained(error))
            return 1
    return 0


def _parser() -> _Parser:
    parser = _Parser(prog=_PROGRAM, description="Find categories in multimodal counts.")
    commands = parser.add_subparsers(required=True)
    for name, module in {"demo": demo, "fit": fit, "predict": predict}.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        command.set_defaults(run=module.run)
        if module is not demo:
            module.add_arguments(command)
    return parser


def _explained(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}."
    if isinstance(error, ValueError | TypeError | OSError | FloatingPointError):
        return in_option_terms(str(error))
    return f"{type(error).__name__}: {error}"


def _show_warning(message: Warning | str, *args: Any, **kwargs: Any) -> None:
    _say("warning", str(message))


def _say(kind: str, message: str) -> None:
    print(f"{_PROGRAM}: {kind}: {' '.join(message.split())}", file=sys.stderr)
