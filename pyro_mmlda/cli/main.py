"""The entry point: choosing a subcommand, and putting its failures and warnings on one line."""

import argparse
import sys
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

from pyro_mmlda.cli import demo, fit, predict
from pyro_mmlda.cli.inputs import in_option_terms

_PROGRAM = "pyro-mmlda"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        _say("error", f"{message}. See {self.prog} --help.")
        self.exit(2)


def main(argv: Sequence[str] | None = None) -> int:
    parser = _Parser(prog=_PROGRAM, description="Find categories in multimodal counts.")
    commands = parser.add_subparsers(required=True)
    for name, module in {"demo": demo, "fit": fit, "predict": predict}.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        command.set_defaults(run=module.run)
        if module is not demo:
            module.add_arguments(command)
    arguments = parser.parse_args(argv)
    with warnings.catch_warnings():
        warnings.showwarning = _show_warning
        try:
            arguments.run(arguments)
        except (ValueError, OSError, FloatingPointError, MemoryError) as error:
            _say("error", in_option_terms(str(error)) or type(error).__name__)
            return 1
        except KeyboardInterrupt:
            _say("error", "Interrupted.")
            return 130
    return 0


def _show_warning(message: Warning | str, *args: Any, **kwargs: Any) -> None:
    _say("warning", str(message))


def _say(kind: str, message: str) -> None:
    print(f"{_PROGRAM}: {kind}: {' '.join(message.split())}", file=sys.stderr)
