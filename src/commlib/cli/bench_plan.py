"""The options that say where and how a benchmark of `commlib.bench.plan` runs."""

import argparse
import functools
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from commlib.bench.plan import Plan
from commlib.bench.processes import UnavailableError
from commlib.bench.worker.protocol import DEVICES
from commlib.cli import bench_shared
from commlib.errors import CommError
from commlib.launch import Ssh
from commlib.rendezvous import is_one_of_several
from commlib.runtime.hosts import Host, check_fillable, parse_hosts, read_hostfile
from commlib.settings import Settings

Handler = Callable[[argparse.Namespace], int]


def add_options(
    parser: argparse.ArgumentParser,
    handler: Handler,
    plan: Plan,
    rounds: str = "report the median of this many",
) -> None:
    """Add the options, with `plan` as defaults. A `ValueError` of `handler` is a usage error."""
    parser.set_defaults(handler=functools.partial(_explaining, handler, parser))
    place = parser.add_argument_group("ranks", "Under a launcher, that decides these.")
    place.add_argument(
        "-n",
        dest="ranks",
        type=int,
        metavar="N",
        help=f"ranks (default: one for each slot of the hosts, or {plan.ranks})",
    )
    where = place.add_mutually_exclusive_group().add_argument
    where("-H", "--hosts", action="append", metavar="HOST[:SLOTS],...", help="where ranks run")
    where("--hostfile", metavar="FILE", help="a file of lines like: node7 slots=4")
    place.add_argument("--ssh-command", metavar="COMMAND", help="ssh with its options")

    add = parser.add_argument_group("measuring").add_argument
    add(
        "--transport",
        choices=["auto", "shm", "tcp", "ucx"],
        help="with tcp or ucx, the peers use it too (default: COMMLIB_TRANSPORT, or auto)",
    )
    add(
        "--ucx-tls",
        metavar="NAMES",
        help=f"with ucx: the transports that UCX may use, such as tcp (default: {plan.ucx_tls}; "
        "with hosts or a launcher, any)",
    )
    for flag, kind, meaning in [
        ("rounds", int, rounds),
        ("seconds", float, "how long a turn in a round lasts"),
        ("timeout", float, "give up on a turn after this many seconds"),
    ]:
        default = getattr(plan, flag)
        add(f"--{flag}", type=kind, default=default, help=f"{meaning} (default: {default:g})")


def add_device_option(parser: argparse.ArgumentParser) -> None:
    meaning = "where the tensors are (default: %(default)s)"
    parser.add_argument("--device", choices=DEVICES, default=Plan.device, help=meaning)


def add_output_options(parser: argparse.ArgumentParser) -> None:
    bench_shared.add_json_option(parser)
    parser.add_argument("--csv", metavar="FILE", help="the same as CSV")


def plan_from(args: argparse.Namespace, **more: Any) -> Plan:
    """Raise `ValueError` for options that make no plan."""
    hosts, launched = _hosts(args), is_one_of_several()
    if launched and (hosts or args.ranks is not None):
        raise ValueError("a launcher has started the ranks already: leave out -n and the hosts")
    if launched and more.get("share_gpus"):
        raise ValueError("--share-gpus does not go with a launcher: give the ranks with -n")
    transport = Settings.load(transport=args.transport).transport
    if args.ucx_tls and transport != "ucx":
        raise ValueError("--ucx-tls needs --transport ucx")
    login = Ssh(command=args.ssh_command).argv("") if hosts else ["--"]
    if args.ranks is None:
        check_fillable(hosts, args.hostfile or "-H")
    slots = sum(host.slots for host in hosts)
    return Plan(
        ranks=(slots or Plan.ranks) if args.ranks is None else args.ranks,
        transport=transport,
        ucx_tls=args.ucx_tls or ("" if hosts or launched else Plan.ucx_tls),
        rounds=args.rounds,
        seconds=args.seconds,
        timeout=args.timeout,
        hosts=tuple(hosts),
        ssh=tuple(login[: login.index("--")]),
        **more,
    )


def distinct(*paths: str | None) -> list[str]:
    """Return the outputs that were asked for."""
    given = [path for path in paths if path is not None]
    if len({path if path == "-" else Path(path).resolve() for path in given}) < len(given):
        raise ValueError("the outputs each need a place of their own")
    return given


def write(path: str | None, text: str) -> None:
    if path == "-":
        sys.stdout.write(text)
    elif path is not None:
        Path(path).write_text(text)


def _hosts(args: argparse.Namespace) -> list[Host]:
    if args.hostfile is not None:
        return read_hostfile(args.hostfile)
    return parse_hosts(",".join(args.hosts)) if args.hosts else []


def _explaining(handler: Handler, parser: argparse.ArgumentParser, args: argparse.Namespace) -> int:
    try:
        return handler(args)
    except ValueError as error:
        parser.error(str(error))
    except (UnavailableError, CommError, OSError) as error:
        print(f"commlib bench: {error}", file=sys.stderr)
        return 1
