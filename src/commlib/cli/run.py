"""`commlib run`: start a command on several ranks."""

import argparse
import os
import re
import shutil
import sys
from collections.abc import Sequence
from functools import partial

from commlib._util.log import logger
from commlib.cli import doctor, run_elastic, run_flags
from commlib.launch import Ssh
from commlib.runtime.command import run_command
from commlib.runtime.hosts import Host, check_fillable, parse_hosts, read_hostfile
from commlib.runtime.job import DEFAULT_START_TIMEOUT, Job, Options


def add_parser(subparsers: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = subparsers.add_parser(
        "run",
        help="start a command on several ranks",
        description="Start a command on N ranks, of this host or of several over ssh, and exit "
        "with the status of the first rank to fail. Flags of horovodrun that mean nothing here "
        "are accepted.",
        usage="%(prog)s [-n N] [-H HOSTS | --hostfile FILE] [options] COMMAND [ARGUMENT ...]",
        epilog="example: commlib run -H node1:4,node2:4 python train.py --epochs 10",
        allow_abbrev=False,
    )
    run_flags.add_flags(parser)
    parser.set_defaults(handler=partial(run, parser))


def run(
    parser: argparse.ArgumentParser, arguments: argparse.Namespace, forward: Sequence[str] = ()
) -> int:
    """Act on the flags of `run_flags`. Other hosts also get the variables in `forward`."""
    if arguments.check_build:
        return _check_build()
    try:
        if arguments.config_file is not None:
            _apply_config(arguments)
        job = _job(parser.prog, arguments, forward)
        job.settings()  # One line now is better than a traceback from every rank.
    except ValueError as error:
        parser.error(str(error))
    if arguments.ignored:
        name = parser.prog.split()[0]
        print(f"{name}: no effect with commlib: {' '.join(arguments.ignored)}", file=sys.stderr)
    return run_command(job)


def _check_build() -> int:
    parser = argparse.ArgumentParser(prog="commlib")
    doctor.add_parser(parser.add_subparsers())
    arguments = parser.parse_args(["doctor"])
    return int(arguments.handler(arguments))


def _apply_config(arguments: argparse.Namespace) -> None:
    from commlib.cli.run_config import read_config

    config = read_config(arguments.config_file)
    if arguments.verbose:
        config.flags.pop("log_level", None)
    for name, value in config.flags.items():
        if getattr(arguments, name) is None:
            setattr(arguments, name, value)
    arguments.ignored = [*arguments.ignored, *config.ignored]


def _job(program: str, arguments: argparse.Namespace, forward: Sequence[str]) -> Job:
    hosts = _hosts(arguments)
    slots = sum(host.slots for host in hosts or ())
    if not (arguments.max_np or (arguments.n and not arguments.min_np)):
        check_fillable(hosts or (), arguments.hostfile or "-H")
    n = arguments.n or min(slots, arguments.max_np or slots) or arguments.min_np
    if arguments.host_discovery_script is not None:
        n = n or 1
    command = arguments.command[1:] if arguments.command[:1] == ["--"] else arguments.command
    example = f"as in: {program} -np 2 python train.py"
    if not n:
        raise ValueError(f"give a number of ranks and a command, or hosts for the ranks, {example}")
    if not (command and command[0]):
        raise ValueError(f"give the command to run, {example}")
    if hosts and re.fullmatch(r"[^/\s]+:\d+(,\S*)?", command[0]) and not shutil.which(command[0]):
        raise ValueError(
            f"{command[0]!r} stands where the command should; "
            "join hosts with commas and no spaces, as in: -H node1:4,node2:4"
        )
    names = [name for name in arguments.env if "=" not in name]
    if unset := [name for name in names if "*" not in name and name not in os.environ]:
        logger.warning("-x names what is not set: %s", " ".join(unset))
    assigned = dict(entry.split("=", 1) for entry in arguments.env if "=" in entry)
    options = Options(
        env=assigned | run_flags.variables(arguments),
        hosts=hosts,
        servers=arguments.servers,
        ssh=Ssh(
            command=arguments.ssh_command,
            port=arguments.ssh_port,
            identity_file=arguments.ssh_identity_file,
        ),
        forward=[*forward, *names],
        output_folder=arguments.output_filename,
        bind=arguments.bind,
        tag=arguments.tag,
        grace=arguments.grace,
        start_timeout=arguments.start_timeout or default_start_timeout(),
    )
    return Job.of(command, n, {**options, **run_elastic.options(arguments)})


def _hosts(arguments: argparse.Namespace) -> list[Host] | None:
    if arguments.hostfile is not None:
        return read_hostfile(arguments.hostfile)
    if arguments.hosts is None:
        return None
    if path := next((text for text in arguments.hosts if "/" in text), None):
        raise ValueError(f"-H takes the hosts' names; for a file of them, use --hostfile {path}")
    return parse_hosts(",".join(arguments.hosts))


def default_start_timeout() -> float:
    text = os.environ.get("HOROVOD_START_TIMEOUT")
    try:
        return run_flags.positive_seconds(text) if text else DEFAULT_START_TIMEOUT
    except argparse.ArgumentTypeError as error:
        raise ValueError(f"HOROVOD_START_TIMEOUT {error}") from None
