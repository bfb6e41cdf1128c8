"""Parse the command line, run a subcommand, and turn its failure into one line and an exit status."""

import argparse
import sys
from collections.abc import Sequence
from importlib.metadata import version
from typing import NoReturn, override

from . import fit_command
from .errors import CommandError, describe_error
from .notices import print_notices

_INPUT_ERROR_STATUS = 1
_USAGE_ERROR_STATUS = 2
_INTERRUPT_STATUS = 130  # 128 + SIGINT, as shells report it


class _UsageError(CommandError):
    """The arguments do not match the command's syntax."""


class _Parser(argparse.ArgumentParser):
    """A parser that raises on a usage error instead of exiting."""

    @override
    def error(self, message: str) -> NoReturn:
        """Raise `_UsageError` with `message` and a pointer to `--help`."""
        raise _UsageError(f"{message}. See `{self.prog} --help`.")


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line `argv`, by default the process's, and return the exit status."""
    try:
        arguments = _create_parser().parse_args(argv)
        with print_notices():
            arguments.run(arguments)
    except KeyboardInterrupt:
        print("umifit: interrupted", file=sys.stderr)
        return _INTERRUPT_STATUS
    except (CommandError, KeyError, MemoryError, OSError, TypeError, ValueError) as error:
        print(f"umifit: error: {describe_error(error)}", file=sys.stderr)
        return _USAGE_ERROR_STATUS if isinstance(error, _UsageError) else _INPUT_ERROR_STATUS
    return 0


def _create_parser() -> argparse.ArgumentParser:
    """Return the parser of the `umifit` command with its subcommands."""
    parser = _Parser(prog="umifit", description="Exact, fast count likelihoods.")
    parser.add_argument("--version", action="version", version=f"umifit {version('umifit')}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    fit_parser = subparsers.add_parser("fit", help=fit_command.SUMMARY, description=fit_command.DESCRIPTION)
    fit_parser.add_argument("--version", action="version", version=f"umifit {version('umifit')}")
    fit_command.configure_parser(fit_parser)
    return parser
