"""Parameter servers for ranks that are running already, so that tests can share those ranks."""

import contextlib
import os
import subprocess
from unittest import mock

from spawning import COMMLIB, free_port

from commlib.training import basics
from commlib.training.servers.client import ServerClient

# On rank 0. They end by themselves when it does.
_kept = {}


@contextlib.contextmanager
def servers(hosts=("", ""), asynchronous=False):
    """All ranks enter it, and have a session with a server on each of `hosts`. "" is rank 0's.

    It gives the servers' process ids.
    """
    was_initialized = basics.is_initialized()
    basics.init()
    address, pids = basics.broadcast_object(None if basics.rank() else _start(hosts))
    basics.shutdown()
    variables = {
        "COMMLIB_SERVERS": str(len(hosts)),
        "COMMLIB_SERVER_ADDRESS": address,
        "BYTEPS_ENABLE_ASYNC": str(int(asynchronous)),
    }
    with mock.patch.dict(os.environ, variables):
        basics.init()
        try:
            yield pids
        finally:
            basics.shutdown()
    if was_initialized:
        basics.init()


def _start(hosts):
    key = hosts, os.environ["COMMLIB_TRANSPORT"], os.environ.get("UCX_NET_DEVICES")
    if key not in _kept:
        address = f"127.0.0.1:{free_port()}"
        places = [{"COMMLIB_HOST_ID": host} if host else {} for host in hosts]
        command = [*COMMLIB, "server", address]
        _kept[key] = address, [subprocess.Popen(command, env=os.environ | each) for each in places]
    address, processes = _kept[key]
    return address, [process.pid for process in processes]


def statuses():
    """On rank 0, wait for its servers to end."""
    return [process.wait(60) for _, processes in _kept.values() for process in processes]


def count_pieces():
    """Return a list that gets the size of each piece that this rank sends from now on."""
    client, sent = basics.global_process_set.negotiator().servers, []

    def stream(tag, chunks):
        ServerClient.stream(
            client, tag, (sent.append(each.message.nbytes) or each for each in chunks)
        )

    client.stream = stream
    return sent


def in_rank_order(rank, size, action):
    """Call `action` on one rank after the other, and return this rank's result."""
    result = None
    for turn in range(size):
        if turn == rank:
            result = action()
        basics.barrier()
    return result
