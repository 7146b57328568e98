"""Finding the addresses that reach, on hosts in network namespaces whose networks mislead."""

import collections
import contextlib
import importlib.util
import math
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
from harness import DEADLINE, Job, wait_until
from misleading import BRIDGE, misleading_cluster
from spawning import python

import commlib
from commlib._rpc import Endpoint, Server, handshake
from commlib.rendezvous import join, network, routes
from commlib.settings import Settings


@pytest.fixture(scope="module")
def hosts():
    with misleading_cluster() as cluster:
        yield cluster.hosts


@pytest.fixture(scope="module")
def job(hosts, tmp_path_factory):
    """Ranks 0 and 3 share a host."""
    job = Job(4, tmp_path_factory.mktemp("ranks"), hosts=[*hosts, hosts[0]])
    yield job
    job.stop()


def addresses(job, *, prefer_master=False, **settings):
    """Return what each rank would give the core, or its error."""

    def choose(rank):
        # MASTER_ADDR would give the answer away, and under mpirun or srun there is none.
        hint = contextlib.nullcontext()
        if not prefer_master:
            hint = mock.patch("commlib.rendezvous.master.route", return_value=None)
        try:
            with hint, join(Settings.load(**settings)) as group:
                return group.address
        except commlib.CommError as error:
            return str(error)

    return job.run(choose, connect=False)


def real(hosts):
    return [host.address for host in [*hosts, hosts[0]]]


@contextlib.contextmanager
def also(hosts, network, only=None):
    """Put hosts on a second network, whose addresses come before their real ones."""
    chosen = [(host, f"{network}.{n + 1}/32") for n, host in enumerate(hosts)][:only]
    for host, address in chosen:
        host.ip(f"address add {address} dev lo")
        for other, elsewhere in chosen:
            if other is not host:
                host.ip(f"route add {elsewhere[:-3]} via {other.address}")
    yield
    for host, address in chosen:
        host.ip(f"address del {address} dev lo", f"route flush root {network}.0/24")


def test_a_bridge_that_every_host_has_is_passed_over(job, hosts):
    assert addresses(job) == real(hosts)


@pytest.mark.parametrize("interface", ["bond0,enp*,ib0", "10.77.0.0/16", "docker0,10.0.0.0/8"])
def test_one_setting_serves_interfaces_of_different_names(job, hosts, interface):
    assert addresses(job, interface=interface) == real(hosts)


def test_a_host_without_the_interface_is_named_on_every_rank(job):
    (error,) = set(addresses(job, interface="bond0,ib0"))
    assert error.startswith("on rank 1, the interface setting")
    assert "host1 has only" in error
    assert "10.77.0.2 (enp5s0)" in error


def test_with_no_route_every_rank_lists_what_was_tried(job):
    # On one port, a rank that dials the bridge's address reaches a listener: its own.
    (error,) = set(addresses(job, interface="docker0", ports="21000-21000"))
    assert error.splitlines()[:2] == [
        "no address of host0 (rank 0) is reached by the other hosts",
        f"  {BRIDGE}:21000 (docker0)  from host1: another host; from host2: another host",
    ]


def test_of_two_networks_that_of_master_addr_or_the_setting_is_taken(job, hosts):
    second = ["10.88.0.1", "10.88.0.2", "10.88.0.3", "10.88.0.1"]
    with also(hosts, "10.88.0"):
        assert addresses(job) == second
        assert addresses(job, prefer_master=True) == real(hosts)
        assert addresses(job, prefer_master=True, interface="10.88.0.0/24,10.77.0.0/24") == second


def offer_of(port, *addresses):
    return SimpleNamespace(port=port, addresses=[SimpleNamespace(address=a) for a in addresses])


def test_a_slow_answer_does_not_lose_the_better_address():
    with contextlib.ExitStack() as stack, ThreadPoolExecutor(1) as pool:
        slow = network.listen([Endpoint("127.0.0.2", 0)])
        port = slow.getsockname()[1]
        key, server = routes._key(b"secret", 0), stack.enter_context(contextlib.closing(Server()))
        quick = stack.enter_context(contextlib.closing(Server()))
        quick.listen(network.listen([Endpoint("127.0.0.3", port)]), key)
        offer = offer_of(port, "127.0.0.2", "127.0.0.3")
        outcomes = pool.submit(routes._try_peers, b"secret", [offer], [0], 0, DEADLINE)
        with pytest.raises(TimeoutError):
            outcomes.result(0.3)
        server.listen(slow, key)
        assert outcomes.result(DEADLINE) == {0: ["reached", "reached"]}


def test_a_network_that_only_some_hosts_have_is_passed_over(job, hosts):
    with also(hosts, "10.88.0", only=2):
        # The third host's packets for it vanish, as behind a firewall.
        hosts[2].ip("route add 10.88.0.0/24 via 10.77.0.99")
        assert addresses(job) == real(hosts)
    hosts[2].ip("route del 10.88.0.0/24")


def test_a_frozen_host_is_tried_no_longer_than_the_timeout_allows(monkeypatch):
    monkeypatch.setattr(handshake, "TIME_LIMIT", math.inf)
    with network.listen([Endpoint("127.0.0.1", 0)]) as frozen:
        offer = offer_of(frozen.getsockname()[1], "127.0.0.1")
        assert routes._try_peers(b"secret", [offer], [0], 0, 0.05) == {0: ["no answer"]}


def test_every_listener_keeps_to_the_ports(job):
    def listen(rank):
        ports = []
        sys.addaudithook(lambda event, args: event == "socket.bind" and ports.append(args[1][1]))
        with commlib.init(ports="21000-21001") as comm:
            assert comm.allreduce(rank) == 6
        return set(ports) - {int(os.environ["MASTER_PORT"])}

    assert job.run(listen, connect=False) == [{21000}, {21000}, {21000}, set()]


def test_strangers_and_another_job_do_not_disturb_the_meeting(job, hosts, spawn):
    def total(rank):
        with commlib.init() as comm:
            return int(comm.allreduce(rank))

    def master_port(rank):
        return int(os.environ["MASTER_PORT"])

    port = job.run(master_port, connect=False)[0]
    job.start(total, [0, 1], connect=False)
    wait_until(lambda: f":{port} " in hosts[0].run("ss", "-ltn"))
    code = f"""
    import socket
    strangers = [socket.create_connection(("host0", {port}), 30) for _ in range(3)]
    strangers[0].close()
    strangers[1].sendall(b"GET / HTTP/1.1\\r\\n" * 20)
    try:
        join(Settings.load())
    except CommError as error:
        print(error, flush=True)
    wait_for("done")
    """
    place = {"RANK": 2, "WORLD_SIZE": 4, "MASTER_ADDR": "host0", "MASTER_PORT": port}
    other = spawn.start(hosts[2].command(*python(code)), place)
    wait_until(lambda: other.out or other.poll())
    assert other.out.startswith("wrong secret")
    job.start(total, [2, 3], connect=False)
    assert job.results() == [6] * 4


SUM = """
import commlib
with commlib.init() as comm:
    print(comm.size, comm.local_size, comm.allreduce(comm.rank))
"""


def by_name(spawn, hosts, **env):
    place = {"WORLD_SIZE": len(hosts), "MASTER_ADDR": "host0", "MASTER_PORT": 29400} | env
    command = python(SUM)
    return [spawn.start(h.command(*command), place | {"RANK": r}) for r, h in enumerate(hosts)]


def test_a_name_that_its_own_host_knows_as_loopback(spawn, hosts):
    for process in by_name(spawn, [hosts[0], hosts[1], hosts[0]]):
        assert process.finish().out in ("3 2 3\n", "3 1 3\n")


def test_ipv6_only(spawn):
    with misleading_cluster(2, ipv6=True) as cluster:
        for process in by_name(spawn, cluster.hosts):
            assert process.finish().out == "2 1 1\n"


def test_on_kubernetes_rank_0_may_get_its_name_late(spawn, new_cluster):
    cluster = new_cluster(2)
    pod = {"KUBERNETES_SERVICE_HOST": "unused", "MASTER_ADDR": "train-0.train"}
    processes = by_name(spawn, cluster.hosts, **pod, COMMLIB_STALL_WARNING=0.01)
    wait_until(lambda: all("which is no known host" in process.err for process in processes))
    for host in cluster.hosts:
        cluster.hosts_file(host).write_text(f"{cluster.hosts[0].address} train-0.train\n")
    for process in processes:
        assert process.finish().out == "2 1 1\n"


@pytest.mark.thorough
def test_torchrun_on_two_hosts(spawn, hosts):
    if importlib.util.find_spec("torch") is None:
        pytest.skip("PyTorch is not installed")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--master-addr=host0"]
    agents = [
        spawn.start(host.command(*torchrun, f"--node-rank={n}", "--no-python", *python(SUM)))
        for n, host in enumerate(hosts[:2])
    ]
    for agent in agents:
        assert agent.wait(DEADLINE) == 0, agent.err
        assert agent.out == "2 1 1\n"


@pytest.mark.parametrize("count", [2, 3, 16, 17, 1024])
def test_each_host_tries_and_is_tried_by_a_logarithm_of_the_hosts(count):
    leaders = list(range(0, 8 * count, 8))
    tried = [peer for own in leaders for peer in set(routes.neighbours(leaders, own)) - {own}]
    assert collections.Counter(tried) == dict.fromkeys(leaders, math.ceil(math.log2(count)))


def test_meeting_takes_far_fewer_connections_than_there_are_pairs(new_cluster, new_job):
    hosts = new_cluster(16).hosts

    def address_of(rank):
        with join(Settings.load()) as group:
            return group.address

    def accepted(host):
        rows = Path(f"/proc/{host.pid}/net/snmp").read_text().splitlines()
        names, counts = (row.split() for row in rows if row.startswith("Tcp:"))
        return int(counts[names.index("PassiveOpens")])

    assert new_job(16, hosts=hosts).run(address_of, connect=False) == [
        host.address for host in hosts
    ]
    # A rank that is too slow connects again. Every host trying every other would make 240.
    needed = 15 + 16 * 4
    assert needed <= sum(map(accepted, hosts)) <= 2 * needed
