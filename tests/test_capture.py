"""The packet capture sees what is sent in clear, or the tests that use it could not fail."""

import base64
import os

import pytest
from capture import Capture, Flow, Segment, Stream, reassemble
from spawning import eventually, python

_RECEIVE = """
import socket
listener = socket.create_server(("::", 7000), family=socket.AF_INET6, dualstack_ipv6=True)
print("listening", flush=True)
connection = listener.accept()[0]
while connection.recv(1 << 16):
    connection.send(b"!")
"""
# It waits for an answer to each piece, so no two share a packet.
_SEND = """
import socket, sys
connection = socket.create_connection(("host1", 7000))
for piece in sys.argv[1:]:
    connection.sendall(bytes.fromhex(piece))
    connection.recv(1)
"""


def send(spawn, cluster, *pieces):
    receiver = spawn.start(cluster.hosts[1].command(*python(_RECEIVE)))
    eventually(lambda: receiver.out)
    cluster.hosts[0].run(*python(_SEND), *(piece.hex() for piece in pieces))


@pytest.mark.parametrize("ipv6", [False, True])
def test_a_marker_is_found_in_each_form_and_across_packets(new_cluster, spawn, ipv6):
    cluster = new_cluster(2, ipv6=ipv6)
    split, in_hex, absent, *in_base64 = (os.urandom(16) for _ in range(6))
    pieces = [split[:7], split[7:], in_hex.hex().encode()]
    pieces += [base64.b64encode(b"." * n + each + b"..") for n, each in enumerate(in_base64)]
    with Capture(cluster) as capture:
        send(spawn, cluster, *pieces)

    found = [capture.shows(marker) for marker in (split, in_hex, *in_base64)]
    assert [where.split()[0] for (where,) in found] == ["raw", "hex", *["base64"] * 3]
    assert capture.bytes_between(*cluster.hosts) == sum(map(len, pieces))
    capture.assert_hidden(absent=absent)
    with pytest.raises(AssertionError, match=r"shows \{'split': .*destination_port=7000"):
        capture.assert_hidden(absent=absent, split=split)


def test_a_capture_that_is_empty_or_incomplete_fails(new_cluster, spawn):
    cluster = new_cluster(2)
    with pytest.raises(AssertionError, match="nothing was captured"), Capture(cluster):
        pass
    with pytest.raises(AssertionError, match="the kernel dropped"), Capture(cluster, 4096):
        send(spawn, cluster, *[bytes(1000)] * 50)


def test_segments_are_put_in_order():
    flow, last = Flow("a", 1, "b", 2), 2**32 - 1
    segments = [
        Segment(flow, last - 3, b"", is_syn=True),
        Segment(flow, 1, b"efg"),
        Segment(flow, last - 2, b"ab"),
        Segment(flow, last - 2, b"abcd"),
        Segment(flow, 0, b"de"),
        Segment(flow, 500, b"", is_syn=True),
        Segment(flow, 501, b"again"),
    ]
    assert reassemble(segments) == [Stream(flow, b"abcdefg"), Stream(flow, b"again")]
