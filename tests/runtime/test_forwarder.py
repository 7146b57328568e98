"""The process that sends a Ray actor's output to the driver. tests/ray_jobs has it under Ray."""

import pickle
import socket
from contextlib import closing

from spawning import eventually, python

from commlib._rpc import Endpoint, Server
from commlib.runtime.addresses import JoinToken
from commlib.runtime.protocol import WINDOW, Output

_START = """
import pickle
from commlib.runtime.forwarder import OutputForwarder
forwarder = OutputForwarder(pickle.loads(Path("token").read_bytes()), 3)
"""


def start(spawn, server, code, secret=b"secret"):
    listener = socket.create_server(("127.0.0.1", 0))
    token = JoinToken([Endpoint(*listener.getsockname())], secret, None, None)
    server.listen(listener, b"secret")
    (spawn.folder / "token").write_bytes(pickle.dumps(token))
    return spawn.start(python(_START + code))


def test_a_worker_waits_for_a_slow_driver_and_goes_on_when_it_has_gone(spawn):
    messages = []

    def received():
        return sum(len(each.data) for each in messages if isinstance(each, Output))

    # It acknowledges nothing.
    with closing(Server(lambda _, message: messages.append(message))) as server:
        worker = start(spawn, server, f"print('x' * {4 * WINDOW})\nforwarder.close()")
        eventually(lambda: received() >= WINDOW)
        assert worker.poll() is None
    assert (worker.finish().out, worker.err) == ("", "")
    assert received() < 2 * WINDOW
    assert {each.worker for each in messages} == {3}


def test_a_forwarder_that_is_refused_says_why(spawn):
    with closing(Server()) as server:
        worker = start(spawn, server, "", secret=b"another").finish(1)
    assert "CommError: wrong secret" in worker.last_error_line
