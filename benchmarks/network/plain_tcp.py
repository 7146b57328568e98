"""Run on each host: sends to the next while it receives from the last, and prints bytes a second.

Its arguments are the number of bytes, and then every host's address.
"""

import os
import socket
import statistics
import sys
import threading
import time

_PORT = 29400
_SECONDS = 60
_PARTS = 4


def _connect(address: str) -> socket.socket:
    deadline = time.monotonic() + _SECONDS
    while True:
        try:
            return socket.create_connection((address, _PORT), _SECONDS)
        except ConnectionRefusedError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.01)


def main(size: int, addresses: list[str]) -> None:
    rank = int(os.environ["RANK"])
    socket.setdefaulttimeout(_SECONDS)
    with socket.create_server((addresses[rank], _PORT)) as listener:
        outgoing = _connect(addresses[(rank + 1) % len(addresses)])
        incoming = listener.accept()[0]
    # One unbroken stream, of which the first and the last part are not timed.
    sender = threading.Thread(target=outgoing.sendall, args=[bytes(size * (_PARTS + 1))])
    sender.start()
    buffer = memoryview(bytearray(1 << 20))
    ends = []
    for _ in range(_PARTS + 1):
        left = size
        while left:
            if not (got := incoming.recv_into(buffer[:left])):
                raise ConnectionError("the other host hung up")
            left -= got
        ends.append(time.perf_counter())
    sender.join()
    seconds = statistics.median(ends[part] - ends[part - 1] for part in range(1, _PARTS))
    os.write(1, f"{size / seconds}\n".encode())


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])
