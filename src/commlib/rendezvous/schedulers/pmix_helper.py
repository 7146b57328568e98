"""A program that speaks to a PMIx server: `pmix_helper.py DESCRIPTOR LIBRARY...`.

It uses the first library that loads, and sends its connection to the server through the Unix socket
with that descriptor, for the rank to keep open.

It prints `ready RANK SIZE`, and then reads requests. To `post WORD` it answers `posted`, and to
`get RANK` it answers `word RANK WORD` once that rank has posted. A failure is `error` and a cause.
An empty line ends it.

It runs by its path, and so uses only the standard library. The layouts and numbers are those of
the PMIx standard's ABI.
"""

import ctypes
import os
import re
import select
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

_KEY = b"commlib.bootstrap"
_JOB_SIZE = b"pmix.job.size"
_STRING, _UINT32 = 3, 14
_GLOBAL = 3
_WILDCARD = 2**32 - 2


class _Process(ctypes.Structure):
    _fields_ = (("namespace", ctypes.c_char * 256), ("rank", ctypes.c_uint32))


class _Data(ctypes.Union):
    _fields_ = (("string", ctypes.c_char_p), ("uint32", ctypes.c_uint32), ("_", ctypes.c_char * 64))


class _Value(ctypes.Structure):
    _fields_ = (("type", ctypes.c_uint16), ("data", _Data))


_NO_OPTIONS = (None, ctypes.c_size_t(0))


def main(sender: socket.socket, paths: list[str]) -> None:
    # Ctrl-C is the rank's to handle.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # Whatever the library prints must not pass for an answer.
    answers = os.dup(1)
    os.dup2(2, 1)

    def say(*words: object) -> None:
        os.write(answers, " ".join(" ".join(map(str, words)).split()).encode() + b"\n")

    def answer_get(owner: _Process) -> None:
        say("word", owner.rank, _await(library, owner))

    try:
        library, me = _load(paths), _Process()
        with _through_relay(sender):
            _check(library, "PMIx_Init", library.PMIx_Init(ctypes.byref(me), *_NO_OPTIONS))
    except OSError as error:
        return say("error", error)
    try:
        size = _get(library, _Process(me.namespace, _WILDCARD), _JOB_SIZE, _UINT32)
        say("ready", me.rank, size.uint32)
        while request := sys.stdin.buffer.readline().split():
            if request[0] == b"get":
                _in_background(answer_get, _Process(me.namespace, int(request[1])))
                continue
            value = _Value(_STRING, _Data(string=request[1]))
            _check(library, "PMIx_Put", library.PMIx_Put(_GLOBAL, _KEY, ctypes.byref(value)))
            _check(library, "PMIx_Commit", library.PMIx_Commit())
            say("posted")
    except OSError as error:
        say("error", error)
    finally:
        # Should that hang, the alarm's default action ends the process.
        signal.alarm(5)
        library.PMIx_Finalize(*_NO_OPTIONS)
        os._exit(0)


def _load(paths: list[str]) -> ctypes.CDLL:
    problems = []
    for path in paths:
        try:
            library = ctypes.CDLL(path, os.RTLD_GLOBAL)  # Its own plugins need its symbols.
            library.PMIx_Error_string.restype = ctypes.c_char_p
        except (OSError, AttributeError) as error:
            problems.append(str(error))
        else:
            return library
    raise OSError(f"no PMIx library loads ({'; '.join(problems)})")


@contextmanager
def _through_relay(sender: socket.socket) -> Iterator[None]:
    """Have the library dial a relay, since PMIx_Finalize shuts down the socket that it uses."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = None
        # Each version of the protocol has a variable, and all name the one server.
        for name, value in list(os.environ.items()):
            found = re.fullmatch(r"(.*;tcp4://)([\d.]+):(\d+)", value)
            if found and name.startswith("PMIX_SERVER_URI"):
                server = (found[2], int(found[3]))
                os.environ[name] = f"{found[1]}127.0.0.1:{listener.getsockname()[1]}"
        if server:
            _in_background(_accept, listener, server, sender)
        yield
        listener.shutdown(socket.SHUT_RDWR)  # A close alone would not end the accept.


def _accept(listener: socket.socket, server: tuple[str, int], sender: socket.socket) -> None:
    with suppress(OSError):
        while True:  # The library dials again if the server is busy.
            _in_background(_relay, listener.accept()[0], server, sender)


def _relay(inner: socket.socket, server: tuple[str, int], sender: socket.socket) -> None:
    # The library reports a failure, once `inner` is closed.
    with inner, suppress(OSError), socket.create_connection(server) as outer:
        socket.send_fds(sender, [b"\0"], [outer.fileno()])
        for end in (inner, outer):
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while True:
            for source in select.select([inner, outer], [], [])[0]:
                if not (data := source.recv(2**16)):
                    return
                (outer if source is inner else inner).sendall(data)


def _in_background(function: Callable[..., object], *arguments: object) -> None:
    threading.Thread(target=function, args=arguments, daemon=True).start()


def _await(library: ctypes.CDLL, owner: _Process) -> str:
    # A server holds the request until the value is there, but may give up on it first.
    while True:
        try:
            return str(_get(library, owner, _KEY, _STRING).string.decode())
        except OSError:
            time.sleep(0.1)


def _get(library: ctypes.CDLL, owner: _Process, key: bytes, kind: int) -> _Data:
    value = ctypes.POINTER(_Value)()
    status = library.PMIx_Get(ctypes.byref(owner), key, *_NO_OPTIONS, ctypes.byref(value))
    _check(library, "PMIx_Get", status)
    if value.contents.type != kind:
        raise OSError(f"{key.decode()} has the type {value.contents.type}")
    data: _Data = value.contents.data
    return data


def _check(library: ctypes.CDLL, call: str, status: int) -> None:
    if status:
        raise OSError(f"{call} of {library._name}: {library.PMIx_Error_string(status).decode()}")


if __name__ == "__main__":
    main(socket.socket(fileno=int(sys.argv[1])), sys.argv[2:])
