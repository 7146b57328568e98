"""Collectives between hosts: any layout gives NumPy's result, and few bytes cross the links."""

import os
import re
from pathlib import Path

import numpy as np
import pytest
from harness import assert_same, assert_works, check_every_collective, reduced, samples, wait_until

import commlib
from commlib import _core

MIB = 2**20
LIMITS = _core.thresholds()

# Each rank's host.
LAYOUTS = ["aabb", "abab", "abbbb", "abcde", "aabbcc", "abacdb", "aaabbcde"]


def join(rank, layout, **settings):
    return commlib.init(host_id=layout[rank], **settings)


def cells(layout):
    return len(set(layout)) * max(map(layout.count, layout))


def spaced(x):
    wide = np.zeros(2 * x.size, x.dtype)
    wide[::2] = x
    return wide[::2]


def tcp_connections():
    """Return the rows of the kernel's table for this process's established connections."""
    links = (os.path.realpath(fd) for fd in Path("/proc/self/fd").iterdir())
    inodes = {found[1] for link in links if (found := re.search(r"socket:\[(\d+)", link))}
    tables = (Path("/proc/self/net", name).read_text() for name in ("tcp", "tcp6"))
    rows = [line.split() for table in tables for line in table.splitlines()[1:]]
    return [row for row in rows if row[9] in inodes and row[3] == "01"]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_collective_on_any_layout(pool, layout):
    @pool.on_ranks("mixed", len(layout), connect=False)
    def _(rank):
        cell = LIMITS["ring_cell"] // 4
        with join(rank, layout) as comm:
            # Inline with the agreement; halving, for a reduction or an allgather too; a ring.
            for count in (1, 5_001, cell + 3, cell * cells(layout) + 17):
                check_every_collective(comm, count, "int32", blocking=count != 5_001)
            check_every_collective(comm, 40_003, "float16")


@pytest.mark.parametrize(("layout", "streams"), [("aabb", 3), ("abcb", 1), ("abcde", 1)])
def test_many_waves_of_strided_tensors(pool, layout, streams):
    @pool.on_ranks("mixed", len(layout), connect=False)
    def _(rank):
        with join(rank, layout, streams=streams) as comm:
            # Halving, and a ring of more waves than it has strands.
            for count in (20_011, (LIMITS["ring_piece"] + 99) * cells(layout)):
                inputs = samples(comm.size, count, "float32")
                mean = reduced(inputs, "mean")
                x = spaced(inputs[rank])
                mine = np.array_split(mean, comm.size)[rank]
                assert_same(comm.reduce_scatter(x, "mean", out=spaced(0 * mine)), mine)
                assert_same(comm.allgather(spaced(mine), out=spaced(0 * mean)), mean)
                for root in (1, comm.size - 1):
                    result = comm.reduce(x, "mean", root=root, out=spaced(0 * mean))
                    assert result is None if rank != root else np.array_equal(result, mean)
                    assert_same(comm.broadcast(spaced(x), root=root), inputs[root])
                assert_same(comm.allreduce(x, "mean", out=x), mean)


def test_an_allgather_in_which_some_ranks_have_nothing(pool):
    @pool.on_ranks("mixed", 6, connect=False)
    def _(rank):
        with join(rank, "abacdb") as comm:
            for longest in (9_000, 400_000):
                parts = [np.arange(longest * (r % 3) // 2, dtype="int32") + r for r in range(6)]
                assert_same(comm.allgather(parts[rank]), np.concatenate(parts))


def test_halving_in_several_waves_gives_all_ranks_the_same_bits(new_job):
    layout = "a" * 12 + "bcdefghijkl"

    def run(rank):
        count = (LIMITS["ring_cell"] - 64) // 4 * cells(layout)
        assert 4 * count > 8 * MIB
        base = np.random.default_rng(0).standard_normal(count, np.float32)
        with join(rank, layout) as comm:
            total = comm.allreduce(base * (rank + 1))
        np.testing.assert_allclose(total, base * sum(range(len(layout) + 1)), rtol=1e-5)
        return hash(tuple(total.view(np.uint64)[::97].tolist()))

    assert len(set(new_job(len(layout), "mixed").run(run, connect=False))) == 1


def test_a_sum_of_halves_is_rounded_once_for_each_host(pool):
    @pool.on_ranks("mixed", 6, connect=False)
    def _(rank):
        # In float16, 2048 + 1 is 2048. Any two ones must be added together first.
        x = np.full(MIB, [2048, 1, 1, 0, 1, 1][rank], "float16")
        with join(rank, "aaabbb") as comm:
            assert_same(comm.allreduce(x), np.full_like(x, 2052))


@pytest.mark.parametrize("ipv6", [False, True], ids=["IPv4", "IPv6"])
def test_each_byte_crosses_a_link_as_seldom_as_it_can(new_cluster, new_job, ipv6):
    hosts = new_cluster(2, ipv6=ipv6).hosts
    job = new_job(5, hosts=[hosts[0], hosts[1], hosts[0], hosts[1], hosts[1]])
    size = 10 * MIB
    calls = {
        # What each host must send, as a share of the whole tensor.
        (1, 1): lambda comm: comm.allreduce(np.ones(size, "uint8")).sum(),
        (0.6, 0.4): lambda comm: comm.reduce_scatter(np.ones(size, "uint8")).sum(),
        (0.4, 0.6): lambda comm: comm.allgather(np.ones(size // 5, "uint8")).sum(),
        (1, 0): lambda comm: comm.broadcast(np.ones(size, "uint8"), root=2).sum(),
    }
    job.run(assert_works)
    for shares, collective in calls.items():
        before = [host.bytes_sent() for host in hosts]
        assert all(job.run(collective))
        sent = [(host.bytes_sent() - old) / size for host, old in zip(hosts, before, strict=True)]
        assert sent == pytest.approx(shares, abs=0.12)


def test_streams_open_only_for_large_messages(pool):
    @pool.on_ranks("mixed", 2, connect=False)
    def _(rank):
        with join(rank, "ab", streams=4) as comm:
            comm.allreduce(np.ones(10_000, "float32"))
            # One for data and two control links, once calls that crossed have been dropped.
            wait_until(lambda: len(tcp_connections()) <= 3)
            comm.barrier()
            check_every_collective(comm, MIB + 1, "int32")
            assert len(tcp_connections()) >= 4 + 1
            comm.barrier()


def test_the_streams_can_change_between_calls(pool):
    @pool.on_ranks("mixed", 3, connect=False)
    def _(rank):
        with join(rank, "abc") as comm:
            x = np.arange(MIB, dtype="int32")
            for streams in (5, 2, 1, 3):
                earlier = comm.iallreduce(x)
                comm.set_streams(streams)
                assert_same(comm.allreduce(x + rank), 3 * x + 3)
                assert_same(earlier.wait(), 3 * x)
                assert len(tcp_connections()) >= 2 * 5
            with pytest.raises(commlib.MismatchError, match=r"set_streams\(1\)\n.*streams\(2\)"):
                comm.set_streams(1 + (rank == 2))
            with pytest.raises(commlib.MismatchError if rank else ValueError, match="1 to 16"):
                comm.set_streams(4 if rank else 17)
            assert_same(comm.allreduce(x), 3 * x)
            comm.barrier()


def test_ranks_must_agree_on_the_streams(pool):
    @pool.on_ranks("mixed", 2, connect=False)
    def _(rank):
        with pytest.raises(commlib.MismatchError, match=r"COMMLIB_STREAMS\)\n.*0  1\n.*1  2"):
            join(rank, "ab", streams=rank + 1)


def test_sockets_grow_with_the_logarithm_of_the_job(new_job):
    size = 32

    def run(rank):
        with join(rank, [f"host{r // 2}" for r in range(size)]) as comm:
            for count in (1, 30_000, MIB):
                assert comm.allreduce(np.ones(count, "int32"))[-1] == size
            # Each way, five control links and four for data. Calls that crossed are soon dropped.
            wait_until(lambda: len(tcp_connections()) <= 18)
            comm.barrier()

    new_job(size, "mixed").run(run, connect=False)


@pytest.mark.parametrize("transport", ["tcp", "ucx"], scope="function")
def test_every_listening_port_is_in_the_range(new_cluster, new_job, transport):
    def listening(comm):
        assert_works(comm)
        rows = [line.split() for line in Path("/proc/self/net/tcp").read_text().splitlines()[1:]]
        return {int(row[1].split(":")[1], 16) for row in rows if row[3] == "0A"}

    job = new_job(2, transport, hosts=new_cluster(2).hosts)
    for ports in job.run(listening, ports="7000-7019"):
        assert ports
        assert ports <= set(range(7000, 7020))


@pytest.mark.parametrize("ipv6", [False, True], ids=["IPv4", "IPv6"])
def test_nccl_gets_the_interface_and_the_streams_unless_the_user_chose(
    new_cluster, new_job, tmp_path, ipv6
):
    job = new_job(2, hosts=new_cluster(2, ipv6=ipv6, interfaces=["eth0", "ens5"]).hosts)
    family = "AF_INET6" if ipv6 else "AF_INET"
    (tmp_path / "nccl.conf").write_text("# NCCL_SOCKET_FAMILY=AF_INET\nNCCL_NSOCKS_PERTHREAD=8\n")

    def after_init(**settings):
        commlib.init(**settings).close()
        return {name[5:]: value for name, value in os.environ.items() if "SOCK" in name[:13]}

    def run(rank):
        for name in [name for name in os.environ if "SOCK" in name]:
            del os.environ[name]
        os.environ["NCCL_CONF_FILE"] = os.devnull
        network = {"SOCKET_IFNAME": ["=eth0", "=ens5"][rank], "SOCKET_FAMILY": family}
        assert after_init(streams=3) == network | {"SOCKET_NTHREADS": "3", "NSOCKS_PERTHREAD": "1"}
        assert after_init() == network
        os.environ["NCCL_CONF_FILE"] = str(tmp_path / "nccl.conf")
        assert after_init(streams=3) == network
        os.environ.update(NCCL_SOCKET_IFNAME="", NCCL_SOCKET_FAMILY="any")
        assert after_init() == network | {"SOCKET_FAMILY": "any"}
        del os.environ["NCCL_SOCKET_FAMILY"]
        os.environ["NCCL_SOCKET_IFNAME"] = "ib"
        assert after_init() == {"SOCKET_IFNAME": "ib"}

    job.run(run, connect=False)
