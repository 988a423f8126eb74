"""The entry point: running a command, and putting its failures and warnings on one line."""

import re
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module
from typing import Any

from pyro_mmlda.cli.interrupts import STATUS, ctrl_c
from pyro_mmlda.cli.options import PROGRAM, make_parser
from pyro_mmlda.cli.usage import check_usage

# The library's messages ask for keyword arguments. Here they are options.
_AS_OPTIONS = {
    r"(header|row_names|zero_based)=True": r"--\1",
    r"(header|row_names|zero_based)=False": r"--no-\1",
    r"(decimal|encoding|samples)=('[^']*')": r"--\1 \2",
    r"likelihoods=\{('[^']*'): 'gaussian'\}": r"--gaussian \1",
    r"(--(?:no-)?(?:row|zero))_": r"\1-",
}


def main(argv: Sequence[str] | None = None) -> int:
    with ctrl_c.watched(), warnings.catch_warnings():
        warnings.showwarning = _show_warning
        try:
            with ctrl_c.heeded():
                arguments = make_parser().parse_args(argv)
                check_usage(arguments)
                with ctrl_c.fatal(lambda: _say("error", "Interrupted.")):
                    command = import_module(f"pyro_mmlda.cli.{arguments.command}")
                command.run(arguments)
        except KeyboardInterrupt as interrupt:
            ctrl_c.ignore_from_now()
            _say("error", f"Interrupted. {interrupt}")
            return STATUS
        except Exception as error:
            _say("error", _explained(error))
            return 1
    return 0


def _explained(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}."
    if not isinstance(error, ValueError | TypeError | OSError | ImportError | FloatingPointError):
        return f"{type(error).__name__}: {error}"
    message = str(error)
    for keyword, option in _AS_OPTIONS.items():
        message = re.sub(keyword, option, message)
    return message


def _show_warning(message: Warning | str, *args: Any, **kwargs: Any) -> None:
    _say("warning", str(message))


def _say(kind: str, message: str) -> None:
    print(f"{PROGRAM}: {kind}: {' '.join(message.split())}", file=sys.stderr, flush=True)
