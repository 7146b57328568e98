"""Listening within a range of ports, and listing this host's addresses."""

import socket
from contextlib import ExitStack

import pytest

from commlib._rpc import Endpoint
from commlib.errors import CommError
from commlib.rendezvous import interfaces, network
from commlib.rendezvous.interfaces import Local
from commlib.settings import Settings


def test_a_listener_stays_within_the_ports():
    with ExitStack() as stack:
        # An address of its own, on which nobody else has ports.
        anywhere, ports = [Endpoint("127.77.0.9", 0)], range(20770, 20773)
        taken = [stack.enter_context(network.listen(anywhere, ports)) for _ in ports]
        assert [each.getsockname()[1] for each in taken] == list(ports)
        with pytest.raises(OSError, match=r"20770 to 20772 is in use \(COMMLIB_PORTS\)"):
            network.listen(anywhere, ports)


def test_loopback_is_a_candidate_only_by_name():
    assert interfaces.candidates("lo")[0].address == "127.0.0.1"
    assert not any(network.is_loopback(each.address) for each in interfaces.candidates(None))
    with pytest.raises(CommError, match=rf"'nope0', but {socket.gethostname()} has only .*\(lo\)"):
        interfaces.candidates("nope0")


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        (None, ["10.2.0.1", "fd02::1", "10.1.0.1"]),
        ("eno1, ib0", ["10.1.0.1", "10.2.0.1", "fd02::1"]),
        (["absent", "en*"], ["10.1.0.1"]),
        ("fd00::/8,10.1.9.9/16", ["fd02::1", "10.1.0.1"]),
        ("10.2.0.1,ib0", ["10.2.0.1", "fd02::1"]),
    ],
)
def test_the_setting_gives_the_order_and_else_the_speed(monkeypatch, setting, expected):
    cards = [
        Local("lo", "127.0.0.1", is_loopback=True),
        Local("eno1", "10.1.0.1", megabits=1000),
        Local("ib0", "fd02::1", megabits=200_000),
        Local("ib0", "10.2.0.1", megabits=200_000),
    ]
    monkeypatch.setattr(interfaces, "local_addresses", lambda: cards)
    found = interfaces.candidates(Settings.load(interface=setting).interface)
    assert [each.address for each in found] == expected


@pytest.mark.parametrize("setting", ["eth0,", "eth0 eth1", "10.0.0.0/33", "10.0/8", [], [0], 0])
def test_a_malformed_interface_is_refused(setting):
    with pytest.raises(ValueError, match="interface must be names or subnets"):
        Settings.load(interface=setting)
