"""A rank that the benchmark launched: it sleeps on a socket until its turn comes."""

import fcntl
import json
import os
import select
import signal
import socket
import sys
import threading

from .protocol import VARIABLE, ConnectInfo, WorkerSpec, encode
from .rank import RequestHandler, load_library

_SECONDS_TO_CONNECT = 3


def main(action: str, spec_as_json: str) -> None:
    spec = WorkerSpec(**json.loads(spec_as_json))
    if action == "version":
        print(load_library(spec))
        return
    link = _connect(ConnectInfo(**json.loads(os.environ[VARIABLE])))
    threading.Thread(target=_end_with_benchmark, args=[link], daemon=True).start()
    server = RequestHandler(spec)
    for line in filter(bytes.strip, link.makefile("rb")):
        request = json.loads(line)
        if request["method"] == "pause":
            _stop_until_asked(link)
            continue
        link.sendall(encode(server.answer(**request)))
    # A normal exit could wait in MPI_Finalize for ranks that are waiting for this one.
    os._exit(0)


def _connect(connect_info: ConnectInfo) -> socket.socket:
    reasons = []
    for address in connect_info.addresses or [connect_info.path]:
        try:
            if connect_info.path:
                link = socket.socket(socket.AF_UNIX)
                link.connect(address)
            else:
                link = socket.create_connection((address, connect_info.port), _SECONDS_TO_CONNECT)
                link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        except OSError as error:
            reasons.append(f"{address} ({error.strerror or error})")
            continue
        link.settimeout(None)
        link.sendall(connect_info.token.encode())
        return link
    sys.exit(f"{socket.gethostname()} cannot reach the benchmark at {', '.join(reasons)}")


def _end_with_benchmark(link: socket.socket) -> None:
    """End this rank when the benchmark hangs up, even if it is stuck in a collective."""
    watch = select.poll()
    watch.register(link, select.POLLRDHUP)
    watch.poll()
    os._exit(0)


def _stop_until_asked(link: socket.socket) -> None:
    """Stop the threads of a library that polls. The kernel continues them at the next input."""
    flags = fcntl.fcntl(link, fcntl.F_GETFL)
    fcntl.fcntl(link, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(link, fcntl.F_SETSIG, signal.SIGCONT)
    fcntl.fcntl(link, fcntl.F_SETFL, flags | os.O_ASYNC)
    # If the request has come already, the blank lines that follow it do that.
    os.kill(os.getpid(), signal.SIGSTOP)
    fcntl.fcntl(link, fcntl.F_SETFL, flags)
