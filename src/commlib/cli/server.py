"""`commlib server` is a parameter server, and `commlib bpslaunch` replaces BytePS's launcher."""

import argparse
import os
import sys
from functools import partial

from commlib.errors import CommError
from commlib.launch import launch
from commlib.rendezvous import roles, variables
from commlib.rendezvous.secret import job_key
from commlib.settings import Settings

# Our launcher starts a host's ranks, and they then find the other hosts' by BytePS's variables.
_AS_BYTEPS_RANK = """
export BYTEPS_LOCAL_RANK=$LOCAL_RANK BYTEPS_LOCAL_SIZE=$LOCAL_WORLD_SIZE
unset COMMLIB_LAUNCHER RANK WORLD_SIZE MASTER_ADDR MASTER_PORT GROUP_RANK GROUP_WORLD_SIZE
unset HOROVOD_RANK HOROVOD_SIZE HOROVOD_CROSS_RANK HOROVOD_CROSS_SIZE
exec "$@"
"""


def add_parser(subparsers: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = subparsers.add_parser(
        "server",
        help="sum tensors for the workers of a job",
        description="Be a parameter server until the job ends. `commlib run --servers` starts "
        "these itself. With DMLC_ROLE=scheduler, be the rendezvous server of the others.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "address",
        nargs="?",
        metavar="HOST:PORT",
        help=f"where rank 0 listens for its servers (default: {roles.ADDRESS}, or by DMLC_*)",
    )
    parser.set_defaults(handler=partial(_server, parser))

    parser = subparsers.add_parser(
        "bpslaunch",
        help="start this host's part of a job that DMLC_* variables describe",
        description="As a worker, run the command once for each GPU in NVIDIA_VISIBLE_DEVICES, "
        "or else once. In another DMLC_ROLE, do what `commlib server` does.",
        allow_abbrev=False,
    )
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="COMMAND")
    parser.set_defaults(handler=partial(_bpslaunch, parser), address=None)


def _server(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> int:
    from commlib.training.servers.server import serve

    if arguments.address:
        os.environ[roles.ADDRESS] = arguments.address
    try:
        if roles.dmlc_role() == "scheduler":
            role_server = roles.serve(roles.find(), job_key(Settings.load()), os.getpid())
            # In short waits, so that Ctrl-C is never missed.
            while not role_server.abandoned.wait(0.5):
                pass
        else:
            serve()
    except ValueError as error:
        parser.error(str(error))
    except CommError as error:
        sys.last_value = error  # for the exit report, which tells a cause from a consequence
        print(f"commlib server: {type(error).__name__}: {error}", file=sys.stderr)
        return 1
    return 0


def _bpslaunch(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> int:
    try:
        if (role := roles.dmlc_role()) is None:
            raise ValueError("DMLC_ROLE must be worker, server or scheduler, but is not set")
        if role != "worker":
            return _server(parser, arguments)
        if not arguments.command:
            raise ValueError("give a worker's command, as in: commlib bpslaunch python train.py")
        ranks = len((variables.text("NVIDIA_VISIBLE_DEVICES") or "").split(","))
        if not roles.dmlc_is_distributed():
            return launch(arguments.command, ranks)
        settings = Settings.load()
        # The launcher would make up a secret, which the other hosts could not know.
        secret = {"COMMLIB_SECRET": os.fsdecode(job_key(settings))}
    except (ValueError, CommError) as error:
        parser.error(str(error))
    return launch(["sh", "-c", _AS_BYTEPS_RANK, "sh", *arguments.command], ranks, env=secret)
