"""The flags of `commlib run`, which are also those of `horovodrun`."""

import argparse
import math
import re
import sys
from collections.abc import Callable, Sequence
from typing import Any

from commlib.cli import run_elastic
from commlib.cli.values import count, whole_number
from commlib.runtime.job import DEFAULT_GRACE, DEFAULT_START_TIMEOUT

_LOG_LEVELS = ["TRACE", "DEBUG", "INFO", "WARNING", "ERROR", "FATAL"]

# What commlib decides for itself; by their number of values.
_WITHOUT_EFFECT = {
    0: """--gloo --mpi --tcp --disable-cache --hierarchical-allreduce --no-hierarchical-allreduce
        --hierarchical-allgather --no-hierarchical-allgather --torus-allreduce --no-torus-allreduce
        --mpi-threads-disable --no-mpi-threads-disable --log-with-timestamp
        --log-without-timestamp --log-hide-timestamp --no-log-hide-timestamp -prefix-timestamp
        --prefix-output-with-timestamp""",
    1: """--gloo-timeout-seconds --cycle-time-ms --cache-capacity --num-nccl-streams
        --thread-affinity --mpi-args --binding-args --autotune-log-file --autotune-warmup-samples
        --autotune-steps-per-sample --autotune-bayes-opt-max-samples
        --autotune-gaussian-process-noise""",
}
_REFUSED = {
    "commlib starts the ranks itself, over ssh": "--jsrun",
}


class _Ignore(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, values: Any, flag: str | None = None) -> None:
        namespace.ignored = [*namespace.ignored, flag]


class _Refuse(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, values: Any, flag: str | None = None) -> None:
        parser.error(f"{flag} is not supported: {self.const}")


def add_flags(parser: argparse.ArgumentParser) -> None:
    """A flag that a config file can stand in for is None unless it is given."""
    add = parser.add_argument
    add(
        "-n",
        "-np",
        "--num-proc",
        dest="n",
        type=count,
        metavar="N",
        help="the number of ranks (default: one for each slot of the hosts)",
    )
    add(
        "-x",
        "--env",
        action="append",
        default=[],
        type=_variable,
        metavar="NAME[=VALUE]",
        help="set a variable for the ranks, or send yours to other hosts; NAME may hold *",
    )
    add("--no-bind", dest="bind", action="store_false", help="let every rank use every core")
    add("--no-tag", dest="tag", action="store_false", help="do not start lines with their rank")
    add(
        "--output-filename",
        metavar="FOLDER",
        help="also write the output to FOLDER/rank.N/stdout and stderr",
    )
    add(
        "--grace",
        type=_seconds,
        default=DEFAULT_GRACE,
        metavar="SECONDS",
        help="how long a rank that is told to stop has to do so (default: %(default)g)",
    )
    add("--config-file", metavar="FILE", help="take flags from Horovod's YAML file")
    add("--verbose", action="store_true", help="the same as --log-level INFO")
    add("-cb", "--check-build", action="store_true", help="run `commlib doctor`, and no job")
    add("command", nargs=argparse.REMAINDER, metavar="COMMAND", help="what each rank runs")
    _add_host_flags(parser)
    run_elastic.add_flags(parser)
    _add_setting_flags(parser.add_argument_group("settings of the ranks").add_argument)

    hidden: dict[str, Any] = {"dest": "ignored", "default": (), "help": argparse.SUPPRESS}
    for values, flags in _WITHOUT_EFFECT.items():
        add(*flags.split(), action=_Ignore, nargs=values, **hidden)
    for reason, flags in _REFUSED.items():
        add(*flags.split(), action=_Refuse, nargs="?", const=reason, **hidden)


def parse(parser: argparse.ArgumentParser, argv: Sequence[str] | None) -> argparse.Namespace:
    """Parse no further than the command's first word.

    Before Python 3.12 argparse reads on, and refuses a word that could abbreviate two flags.
    """
    words = list(sys.argv[1:] if argv is None else argv)
    for end, word in enumerate(words, 1):
        # The first of the cooldown's two values cannot end the flags.
        if word.startswith("-") or (end > 1 and re.match("--(bl|coo)[^=]*$", words[end - 2])):
            continue
        if (arguments := parser.parse_args(words[:end])).command:
            arguments.command += words[end:]
            return arguments
    return parser.parse_args(words)


def _add_host_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("other hosts")
    where, add = group.add_mutually_exclusive_group().add_argument, group.add_argument
    where(
        "-H",
        "--hosts",
        "--host",
        action="append",
        metavar="HOST[:SLOTS],...",
        help="where ranks run",
    )
    where("-hostfile", "--hostfile", metavar="FILE", help="a file of lines like: node7 slots=4")
    add(
        "--servers",
        metavar="N|HOST[:COUNT],...",
        help="start parameter servers: on these hosts, among which `workers` stands for each host "
        "of the ranks, or N of them on the ranks' hosts",
    )
    add("-p", "--ssh-port", type=count, metavar="PORT", help="the port of the hosts' sshd")
    add("-i", "--ssh-identity-file", metavar="FILE", help="the private key for ssh")
    add("--ssh-command", metavar="COMMAND", help="ssh with its options, as in 'ssh -F FILE'")
    add(
        "--start-timeout",
        type=positive_seconds,
        metavar="SECONDS",
        help=f"how long hosts have to get ready (default: {DEFAULT_START_TIMEOUT:g})",
    )
    add(
        "--network-interface",
        "--network-interfaces",
        action="append",
        metavar="NAME,...",
        help="the interfaces that carry the job",
    )


def _add_setting_flags(add: Callable[..., object]) -> None:
    switch = argparse.BooleanOptionalAction
    add("--fusion-threshold-mb", type=mebibytes, metavar="MB", help="the size of a fusion buffer")
    add("--autotune", action=switch, help="choose the bucket size and streams in the first steps")
    add("--timeline-filename", metavar="FILE", help="where rank 0 writes a timeline")
    add("--timeline-mark-cycles", action=switch, help="mark each round in the timeline")
    add("--stall-check", action=switch, help="with --no-stall-check, calls wait without limit")
    add(
        "--stall-check-warning-time-seconds",
        type=whole_number,
        metavar="SECONDS",
        help="how long a call waits before a warning",
    )
    add(
        "--stall-check-shutdown-time-seconds",
        type=whole_number,
        metavar="SECONDS",
        help="how long a call waits before an error; 0 is for ever",
    )
    add("--log-level", type=log_level, metavar="LEVEL", help=", ".join(_LOG_LEVELS))


def variables(arguments: argparse.Namespace) -> dict[str, str]:
    """Return what the flags set: under commlib's names, and under Horovod's for its scripts."""
    level = arguments.log_level or ("INFO" if arguments.verbose else None)
    warning = arguments.stall_check_warning_time_seconds
    timeout = arguments.stall_check_shutdown_time_seconds
    unchecked = None if arguments.stall_check is None else not arguments.stall_check
    alike = {
        "FUSION_THRESHOLD": arguments.fusion_threshold_mb,
        "AUTOTUNE": arguments.autotune,
        "TIMELINE": arguments.timeline_filename,
        "TIMELINE_MARK_CYCLES": arguments.timeline_mark_cycles,
    }
    horovods = alike | {
        "LOG_LEVEL": level,
        "STALL_CHECK_DISABLE": unchecked,
        "STALL_CHECK_TIME_SECONDS": warning,
        "STALL_SHUTDOWN_TIME_SECONDS": timeout,
    }
    ours = alike | {
        "LOG_LEVEL": level and {"TRACE": "debug", "FATAL": "error"}.get(level, level.lower()),
        "STALL_WARNING": "inf" if unchecked else warning or None,
        "TIMEOUT": "inf" if unchecked or timeout == 0 else timeout,
        "INTERFACE": ",".join(arguments.network_interface or ()).replace(" ", "") or None,
    }
    return {
        f"{prefix}_{name}": str(int(value) if isinstance(value, bool) else value)
        for prefix, values in (("HOROVOD", horovods), ("COMMLIB", ours))
        for name, value in values.items()
        if value is not None
    }


def mebibytes(text: str) -> int:
    """Return the number of bytes."""
    if not 0 <= (number := _number(text)) < 1 << 40:
        raise argparse.ArgumentTypeError(f"must be zero or more megabytes, not {text!r}")
    return int(number * (1 << 20))


def log_level(text: str) -> str:
    if text.upper() not in _LOG_LEVELS:
        raise argparse.ArgumentTypeError(f"must be one of {', '.join(_LOG_LEVELS)}, not {text!r}")
    return text.upper()


def positive_seconds(text: str) -> float:
    if not _number(text) > 0:
        raise argparse.ArgumentTypeError(f"must be a positive number of seconds, not {text!r}")
    return float(text)


def _seconds(text: str) -> float:
    if not _number(text) >= 0:
        raise argparse.ArgumentTypeError(f"must be zero or more seconds, not {text!r}")
    return float(text)


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan


def _variable(text: str) -> str:
    if not re.match(r"[\w.-]+=|[\w.*-]+\Z", text):
        name = text.partition("=")[0]
        raise argparse.ArgumentTypeError(f"{name!r} is not the name of a variable")
    return text
