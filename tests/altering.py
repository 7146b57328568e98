"""A faulty link between the two hosts of a `tools.cluster.Cluster`, which changes some bytes."""

import contextlib
import subprocess
import sys

# It takes the place of the bridge. With the virtio header a frame keeps its segmentation offload,
# and its checksum is still left to a network card, so the receiver accepts the change.
_RELAY = """
import select, socket, sys
old, new = (word.encode() for word in sys.argv[1:])
ports = []
for name in ("port0", "port1"):
    ports.append(port := socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(3)))
    port.setsockopt(263, 15, 1)  # SOL_PACKET, PACKET_VNET_HDR
    port.setsockopt(263, 23, 1)  # PACKET_IGNORE_OUTGOING
    port.setsockopt(socket.SOL_SOCKET, 33, 1 << 26)  # SO_RCVBUFFORCE
    port.bind((name, 0))
print(flush=True)
while sys.stdin not in (ready := select.select([*ports, sys.stdin], [], [])[0]):
    for port in ready:
        ports[port is ports[0]].send(port.recv(1 << 20).replace(old, new))
"""


@contextlib.contextmanager
def altering(cluster, old: str, new: str):
    """Within the block, `new` arrives wherever a packet held `old`."""
    assert len(cluster.hosts) == 2
    assert len(old) == len(new)
    command = cluster.switch.command(sys.executable, "-IS", "-c", _RELAY, old, new)
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as relay:
        assert relay.stdout.readline(), "the relay did not start"
        for host in cluster.hosts:
            host.cut()
        yield
        for host in cluster.hosts:
            host.reconnect()
