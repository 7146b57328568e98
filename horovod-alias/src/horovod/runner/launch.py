"""The `horovodrun` command."""

import argparse
import signal
import sys
from collections.abc import Sequence

import commlib
import horovod
from commlib.cli import run, run_flags


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line `argv`, by default this process's, and return the exit status."""
    parser = argparse.ArgumentParser(
        prog="horovodrun",
        usage="%(prog)s -np N [-H HOSTS | --hostfile FILE] [options] COMMAND [ARGUMENT ...]",
        description="Start a command on N ranks, with commlib's launcher.",
        epilog="Horovod's flags for MPI, Gloo and tuning are accepted, and have no effect.",
    )
    version = f"{horovod.__version__} (commlib {commlib.__version__})"
    parser.add_argument("-v", "--version", action="version", version=version)
    run_flags.add_flags(parser)
    try:
        # Horovod's scripts count on having all of the launcher's variables on every host.
        return run.run(parser, run_flags.parse(parser, argv), forward=["*"])
    except KeyboardInterrupt:
        return 128 + signal.SIGINT


def run_commandline() -> None:
    sys.exit(main())


if __name__ == "__main__":
    run_commandline()
