"""The `commlib` command.

Each subcommand is a module whose `add_parser(subparsers)` sets a `handler` default: a function
from the parsed arguments to the exit status. Only the one that is named is imported, but `--help`
imports all, so each leaves its heavy imports to its handler.
"""

import argparse
import signal
import sys
from collections.abc import Sequence
from importlib import import_module

from commlib import __version__
from commlib.cli import run_flags

_SUBCOMMANDS = ("run", "server", "status", "bench", "doctor")


def parse(words: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="commlib", description="Fast collectives for distributed training.", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=f"commlib {__version__}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name in [word for word in words[:1] if word in _SUBCOMMANDS] or _SUBCOMMANDS:
        import_module(f"commlib.cli.{name}").add_parser(subparsers)
    return run_flags.parse(parser, words) if words[:1] == ["run"] else parser.parse_args(words)


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line `argv`, by default this process's, and return the exit status."""
    arguments = parse(list(sys.argv[1:] if argv is None else argv))
    try:
        code: int = arguments.handler(arguments)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except OSError as error:  # Such as no room for a report.
        print(f"commlib: {error}", file=sys.stderr)
        return 1
    return code
