"""The entry point: choosing a subcommand, and turning its failures into one line."""

import argparse
from collections.abc import Sequence

from pyro_mmlda.cli import demo


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="pyro-mmlda", description="Find categories in multimodal counts."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    commands.add_parser("demo", help=demo.__doc__).set_defaults(run=demo.run)
    arguments = parser.parse_args(argv)
    arguments.run(arguments)
    return 0
