"""Carries one worker's messages to and from the harness, in TLS. Its stdin is the worker's socket.

It is a process of its own, in the harness's Python. In the worker, libcommlib and its OpenSSL could
displace the copies that the library under test needs.

Others may read the launcher's channels, so no secret passes there. The harness's public key comes
in a variable, and the relay's goes back as a line of output.
"""

import os
import re
import socket
import sys
from contextlib import suppress
from pathlib import Path

from commlib._rpc import Channel, dial
from commlib._rpc.channel import poll
from commlib._rpc.handshake import NamedKey
from commlib._rpc.keys import KeyPair
from commlib._util.deadline import Deadline
from commlib.bench.worker.protocol import VARIABLE, ConnectInfo
from commlib.errors import CommError

ANNOUNCEMENT = "commlib bench: a worker's public key is "

_SECONDS_TO_DELIVER = 5.0


def find_key(pair: KeyPair, output: Path, name: str) -> bytes | None:
    """The harness's `KeyLookup`. A name is a public key, which counts once a worker prints it."""
    if not re.fullmatch(r"[0-9a-f]{64}", name):
        raise ConnectionError("not a worker")
    is_announced = (ANNOUNCEMENT + name).encode() in output.read_bytes()
    return pair.shared_key(bytes.fromhex(name)) if is_announced else None


def main() -> None:
    info, pair = ConnectInfo.from_text(os.environ[VARIABLE]), KeyPair()
    os.write(1, f"{ANNOUNCEMENT}{pair.public.hex()}\n".encode())
    key = NamedKey(pair.shared_key(bytes.fromhex(info.public_key)), pair.public.hex())
    try:
        harness = dial(info.endpoints, key)
    except (OSError, CommError) as error:
        print(f"{socket.gethostname()} cannot reach the benchmark: {error}", file=sys.stderr)
        sys.exit(1)
    harness.socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    with suppress(OSError):  # The harness reports why either side has ended.
        _forward(Channel(socket.socket(fileno=os.dup(0))), harness)
    harness.drain(Deadline(_SECONDS_TO_DELIVER))


def _forward(worker: Channel, harness: Channel) -> None:
    while True:
        poll(worker.events | harness.events, None, harness.flush_at)
        for source, target in ((worker, harness), (harness, worker)):
            target.flush()
            for message in iter(source.receive, None):
                target.send(message)


if __name__ == "__main__":
    main()
