"""The options that the benchmarks share, and their errors."""

import argparse
import dataclasses
import functools
import os
import re
import sys
from collections.abc import Callable, Collection
from typing import Any

from commlib.bench.candidates import UnavailableError
from commlib.bench.plan import Plan
from commlib.bench.worker.protocol import DEVICES
from commlib.bench.workers import WorkersError
from commlib.errors import CommError
from commlib.launch import Ssh
from commlib.rendezvous import is_one_of_several
from commlib.runtime.hosts import check_fillable, parse_hosts, read_hostfile
from commlib.settings import Settings

#: Runs a benchmark, and returns whether it passed. A `ValueError` is a usage error.
Handler = Callable[[argparse.Namespace], bool]


def set_handler(parser: argparse.ArgumentParser, handler: Handler) -> None:
    parser.set_defaults(handler=functools.partial(_exit_status, handler, parser))


def add_rank_options(parser: argparse.ArgumentParser, description: str | None = None) -> None:
    place = parser.add_argument_group("ranks", description)
    meaning = f"ranks (default: one for each slot of the hosts, or {Plan.ranks})"
    place.add_argument("-n", dest="ranks", type=int, metavar="N", help=meaning)
    where = place.add_mutually_exclusive_group().add_argument
    where("-H", "--hosts", action="append", metavar="HOST[:SLOTS],...", help="where ranks run")
    where("--hostfile", metavar="FILE", help="a file of lines like: node7 slots=4")
    place.add_argument("--ssh-command", metavar="COMMAND", help="ssh with its options")


def add_plan_options(
    parser: argparse.ArgumentParser, plan: Plan, rounds: str = "report the median of this many"
) -> None:
    """Add the options of `plan_from`, with `plan` as their defaults."""
    add_rank_options(parser, "Under a launcher, that decides these.")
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
        ("seconds", float, "how long one measurement lasts"),
        ("timeout", float, "give up on a measurement after this many seconds"),
    ]:
        default = getattr(plan, flag)
        add(f"--{flag}", type=kind, default=default, help=f"{meaning} (default: {default:g})")


def add_device_option(parser: argparse.ArgumentParser) -> None:
    meaning = "where the tensors are (default: %(default)s)"
    parser.add_argument("--device", choices=DEVICES, default=Plan.device, help=meaning)


def add_sharing_option(parser: argparse.ArgumentParser) -> None:
    meaning = "run NCCL between more ranks than this host has GPUs, over loopback"
    parser.add_argument("--share-gpus", action="store_true", default=None, help=meaning)


def add_output_options(parser: argparse.ArgumentParser, *, with_csv: bool = True) -> None:
    meaning = "also write every figure to FILE; with -, print that and no table"
    parser.add_argument("--json", metavar="FILE", help=meaning)
    if with_csv:
        parser.add_argument("--csv", metavar="FILE", help="the same as CSV")


def ranks_from(args: argparse.Namespace) -> Plan:
    """Return a plan that has the options of `add_rank_options`."""
    if args.hostfile is not None:
        hosts = read_hostfile(args.hostfile)
    else:
        hosts = parse_hosts(",".join(args.hosts)) if args.hosts else []
    if (ranks := args.ranks) is None:
        check_fillable(hosts, args.hostfile or "-H")
        ranks = sum(host.slots for host in hosts) or Plan.ranks
    login = Ssh(command=args.ssh_command).argv("") if hosts else ["--"]
    return Plan(ranks, tuple(hosts), tuple(login[: login.index("--")]))


def plan_from(args: argparse.Namespace, **more: Any) -> Plan:
    """Return a plan that has the options of `add_plan_options`, and the fields in `more`."""
    plan, launched = ranks_from(args), is_one_of_several()
    if launched and (plan.hosts or args.ranks is not None):
        raise ValueError("a launcher has started the ranks already: leave out -n and the hosts")
    if launched and more.get("share_gpus"):
        raise ValueError("--share-gpus does not go with a launcher: give the ranks with -n")
    transport = Settings.load(transport=args.transport).transport
    if args.ucx_tls and transport != "ucx":
        raise ValueError("--ucx-tls needs --transport ucx")
    return dataclasses.replace(
        plan,
        transport=transport,
        ucx_tls=args.ucx_tls or ("" if plan.hosts or launched else Plan.ucx_tls),
        rounds=args.rounds,
        seconds=args.seconds,
        timeout=args.timeout,
        **more,
    )


def parse_peers(texts: list[str], known: Collection[str]) -> dict[str, str]:
    """Return the environment of each peer that is given as NAME or NAME=ENV."""
    peers = {}
    for text in texts:
        name, _, location = text.partition("=")
        if name not in known and re.sub(r":\w+$", ":BACKEND", name) not in known:
            raise ValueError(f"unknown peer {name!r}: choose from {', '.join(known)}")
        if name in peers:
            raise ValueError(f"the peer {name!r} is given twice")
        peers[name] = os.path.expanduser(location) or sys.executable
    return peers


def _exit_status(
    handler: Handler, parser: argparse.ArgumentParser, args: argparse.Namespace
) -> int:
    try:
        return 0 if handler(args) else 1
    except ValueError as error:
        parser.error(str(error))
    except (UnavailableError, WorkersError, CommError, OSError) as error:
        print(f"commlib bench: {error}", file=sys.stderr)
        return 1
