"""What `auto` takes between hosts, and what it says."""

from pathlib import Path

import pytest
from harness import assert_works
from ucx.machine import Card
from ucx.scenarios import every_collective, kill_in_mid_call

import commlib
from commlib import CommError


@pytest.fixture
def with_rdma(new_job, machine):
    """Start a job on two hosts whose "RDMA card" is loopback, where UCX finds its TCP."""

    def start(size):
        job = new_job(size, "shm+ucx")
        machine.install(job, [Card("lo")], UCX_NET_DEVICES="lo")
        return job

    return start


def said(job):
    return "".join(job.stderr(rank) for rank in range(job.size))


def test_ucx_between_hosts_and_shared_memory_within(with_rdma):
    job = with_rdma(5)

    @job.run
    def names(comm):
        for count in (0, 1, 3000, 400_000):
            every_collective(comm, count)
        with comm.split(comm.rank in (0, 2)) as group:
            every_collective(group, 40_000)
            # UCX's own shared memory would join ranks with different host ids.
            assert "SYSV" not in "".join(mappings_of_others())
            return comm.transport, group.transport

    assert [whole for whole, _ in names] == ["shm+ucx"] * 5
    assert [part for _, part in names] == ["shm", "shm+ucx", "shm", "ucx", "shm+ucx"]
    assert said(job) == ""


def mappings_of_others():
    """Return the System V segments here that a second process has attached too."""
    rows = [line.split() for line in Path("/proc/sysvipc/shm").read_text().splitlines()[1:]]
    shared = {row[1] for row in rows if int(row[6]) > 1}
    lines = Path("/proc/self/maps").read_text().splitlines()
    return [line for line in lines if line.split()[4] in shared]


@pytest.mark.parametrize("victim", [0, 1])
def test_a_killed_rank_is_named_within_a_second(with_rdma, victim):
    assert kill_in_mid_call(with_rdma(4), victim) < 1


def test_one_host_never_loads_the_plugin(new_job, machine):
    job = new_job(2, "auto")
    machine.install(job, [Card("a")])
    for transport, maps in job.run(lambda c: (c.transport, Path("/proc/self/maps").read_text())):
        assert transport == "shm"
        assert "libcommlib.so" in maps
        assert "libcommlib-ucx" not in maps
        assert "libucp" not in maps


# The cards of the hosts of ranks 0 and 2, and of rank 1.
FALLBACKS = {
    "rank 1: there is no RDMA device": ([Card("a")], []),
    "ranks 0, 2: no RDMA port is active (a:1 is init)": ([Card("a", state="init")], [Card("a")]),
    "rank 1: cannot open b: Permission denied": ([Card("a")], [Card("b", state="forbidden")]),
    "differ: rank 1: Ethernet; ranks 0, 2: InfiniBand": ([Card("a")], [Card("b", link="Ethernet")]),
    "differ: ranks 0, 2: Ethernet; rank 1: iWARP": (
        [Card("a", link="Ethernet")],
        [Card("a", link="iWARP")],
    ),
    # The ports are active, and lead nowhere.
    "ranks 0-2: a trial message did not get through": ([Card("a")], [Card("a")]),
}


@pytest.mark.parametrize("reason", FALLBACKS)
def test_a_fallback_to_tcp_is_explained_once(new_job, machine, reason):
    job = new_job(3, "shm+ucx")
    for ranks, cards in zip([[0, 2], [1]], FALLBACKS[reason], strict=True):
        machine.install(job, cards, ranks)

    @job.run
    def names(comm):
        with comm.split(0) as group:
            assert_works(group)
        return comm.transport

    assert names == ["shm+tcp", "tcp", "shm+tcp"]
    (line,) = (line for line in said(job).splitlines() if "using TCP" in line)
    assert reason in line


@pytest.mark.parametrize(
    ("cards", "variables", "reason"),
    [([], {}, "there is no RDMA device"), ([Card("a")], {"UCX_NET_DEVICES": "lo"}, "names no")],
)
def test_tcp_needs_no_warning_where_there_is_no_rdma_device(
    new_job, machine, cards, variables, reason
):
    job = new_job(2, "shm+ucx")
    machine.install(job, cards, **variables)
    assert job.run(lambda comm: comm.transport) == ["tcp"] * 2
    assert said(job) == ""
    job.run(assert_works, log_level="info")
    assert said(job).count(reason) == 1


@pytest.mark.parametrize("devices", ["all", "a:1,eth0", "^b:1"])
def test_auto_never_takes_ucxs_own_tcp(new_job, new_cluster, machine, devices):
    """The card leads nowhere, so UCX could reach the other host only through eth0."""
    job = new_job(2, hosts=new_cluster(2).hosts)
    machine.install(job, [Card("a")], UCX_NET_DEVICES=devices, UCX_TLS="all")

    def body(comm):
        assert_works(comm)
        return comm.transport

    assert job.run(body) == ["tcp"] * 2
    assert "using TCP between hosts, not RDMA" in said(job)
    assert job.run(body, transport="ucx") == ["ucx"] * 2


def test_ucx_by_name_fails_on_every_rank_if_it_fails_on_one(new_job, machine):
    def start(rank):
        with pytest.raises(CommError, match=r"(?s)rank 1: UCX could not start .*nonsense"):
            commlib.init()

    job = new_job(3, "ucx")
    machine.install(job, [], [1], UCX_TLS="nonsense")
    job.run(start, connect=False)
