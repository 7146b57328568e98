"""A packet capture on the bridge of a `tools.cluster.Cluster`.

with Capture(cluster) as capture:
    ...  # run a job
capture.assert_hidden(tensor=array.tobytes(), secret=secret)
assert capture.shows(b"what does travel in clear")
"""

import base64
import ipaddress
import socket
import struct
import subprocess
import sys
from typing import NamedTuple

_SO_RCVBUFFORCE = 33
_SOL_PACKET, _PACKET_STATISTICS, _PACKET_IGNORE_OUTGOING = 263, 6, 23
_IPV4, _IPV6 = 0x0800, 0x86DD
_SYN = 0x02
_SHORTEST_MARKER = 12
"""A shorter one could turn up in ciphertext by chance."""

# A socket stays in the namespace that it was made in. This one gets the packets of every port.
_MAKE_SOCKET = """
import socket
made = socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM, socket.htons(3))  # ETH_P_ALL
socket.send_fds(socket.socket(fileno=0), [b"!"], [made.fileno()])
"""


class Flow(NamedTuple):
    """One direction of a TCP connection."""

    source: str
    source_port: int
    destination: str
    destination_port: int


class Stream(NamedTuple):
    flow: Flow
    data: bytes


class Capture:
    """Records all that the hosts send each other while the `with` block runs.

    The kernel keeps the packets until the block ends, so a busy machine loses none.
    """

    def __init__(self, cluster, buffer_bytes=1 << 29):
        self._switch, self._buffer_bytes = cluster.switch, buffer_bytes
        self.streams = []
        """What each side of each TCP connection sent, in order."""
        self.other_packets = []
        """Those that are not TCP."""

    def __enter__(self):
        ours, theirs = socket.socketpair()
        with ours, theirs:
            command = self._switch.command(sys.executable, "-IS", "-c", _MAKE_SOCKET)
            subprocess.run(command, stdin=theirs, check=True, timeout=60)
            self._socket = socket.socket(fileno=socket.recv_fds(ours, 1, 1)[1][0])
        self._socket.setsockopt(socket.SOL_SOCKET, _SO_RCVBUFFORCE, self._buffer_bytes)
        # Each packet is seen as it enters the bridge, and not again as it leaves.
        self._socket.setsockopt(_SOL_PACKET, _PACKET_IGNORE_OUTGOING, 1)
        self._count_packets()  # What was dropped before the buffer grew does not count.
        return self

    def __exit__(self, error_type, *_):
        with self._socket:
            if error_type is None:
                self._read_packets()

    def shows(self, marker):
        """Return where `marker`, which is text or bytes, appears raw, in hex or in base64."""
        assert self.streams, "a capture can be searched only after its `with` block"
        places = [(str(stream.flow), stream.data) for stream in self.streams]
        places += [("a packet that is not TCP", packet) for packet in self.other_packets]
        forms = _forms(marker.encode() if isinstance(marker, str) else bytes(marker))
        found = (f"{name} in {at}" for name, form in forms for at, data in places if form in data)
        return list(dict.fromkeys(found))

    def assert_hidden(self, **markers):
        found = {name: where for name, marker in markers.items() if (where := self.shows(marker))}
        assert not found, f"the capture shows {found}"

    def bytes_between(self, source, destination):
        """Return how much data one host sent to another over TCP."""
        ends = (source.address, destination.address)
        return sum(len(d) for flow, d in self.streams if (flow.source, flow.destination) == ends)

    def _count_packets(self):
        """Return how many have arrived since the last call, and how many of them were dropped."""
        return struct.unpack("II", self._socket.getsockopt(_SOL_PACKET, _PACKET_STATISTICS, 8))

    def _read_packets(self):
        count, dropped = self._count_packets()
        assert not dropped, f"the kernel dropped {dropped} of {count} packets"
        segments = []
        buffer = memoryview(bytearray(1 << 20))
        for packet, protocol in self._queued(buffer, count):
            if segment := _parse_tcp(packet, protocol):
                segments.append(segment)
            else:
                self.other_packets.append(packet)
        self.streams = reassemble(segments)
        assert self.streams, "nothing was captured: no TCP data crossed the bridge"

    def _queued(self, buffer, count):
        # The hosts may still be sending, so the end of the queue need never come. The margin is for
        # packets from before the first count.
        for _ in range(count + 1000):
            try:
                size, (_, protocol, *_) = self._socket.recvfrom_into(buffer, 0, socket.MSG_DONTWAIT)
            except BlockingIOError:
                return
            yield bytes(buffer[:size]), protocol


class Segment(NamedTuple):
    flow: Flow
    sequence: int
    data: bytes
    is_syn: bool = False


def reassemble(segments):
    """Return the streams that have data. Segments may be repeated, and in any order."""
    connections, latest = [], {}
    for segment in segments:
        known = latest.get(segment.flow)
        # A port may be used again.
        if known is None or (segment.is_syn and segment.sequence != known[0].sequence):
            latest[segment.flow] = known = []
            connections.append(known)
        known.append(segment)
    return [Stream(each[0].flow, data) for each in connections if (data := _join(each))]


def _join(segments):
    def offset(segment):  # Sequence numbers wrap around.
        return (segment.sequence - segments[0].sequence + 2**31) % 2**32

    pieces, end = [], 0
    for segment in sorted(segments, key=offset):
        if segment.data:
            pieces.append(segment.data[max(0, end - offset(segment)) :])
            end = max(end, offset(segment) + len(segment.data))
    return b"".join(pieces)


def _parse_tcp(packet, protocol):
    if protocol == _IPV4 and packet[9] == socket.IPPROTO_TCP:
        addresses, tcp = (packet[12:16], packet[16:20]), packet[(packet[0] & 15) * 4 :]
    elif protocol == _IPV6 and packet[6] == socket.IPPROTO_TCP:
        addresses, tcp = (packet[8:24], packet[24:40]), packet[40:]
    else:
        return None
    source, destination = (str(ipaddress.ip_address(each)) for each in addresses)
    source_port, destination_port, sequence, words, flags = struct.unpack_from("!HHI4xBB", tcp)
    flow = Flow(source, source_port, destination, destination_port)
    return Segment(flow, sequence, tcp[(words >> 4) * 4 :], bool(flags & _SYN))


def _forms(marker):
    assert len(marker) >= _SHORTEST_MARKER, f"a marker needs at least {_SHORTEST_MARKER} bytes"
    forms = [
        ("raw", marker),
        ("hex", marker.hex().encode()),
        ("hex", marker.hex().upper().encode()),
    ]
    # Base64 encodes groups of three bytes, and the marker may start anywhere in one.
    for skipped in range(3):
        whole_groups = marker[skipped : len(marker) - (len(marker) - skipped) % 3]
        forms += [("base64", base64.b64encode(whole_groups))]
        forms += [("base64", base64.urlsafe_b64encode(whole_groups))]
    return forms
