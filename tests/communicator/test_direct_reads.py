"""Reading straight from another rank's tensor, whether or not that is this host's default."""

import builtins
import ctypes
import hashlib
import itertools
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from harness import (
    FLOATS,
    SHORT_TIMEOUT,
    assert_same,
    check_every_collective,
    ops_for,
    reduced,
    sample,
    samples,
    wait_until,
)
from seccomp_filter import ALLOW, KILL, REFUSE, forbid_tracing
from spawning import COMMLIB

from commlib import CommError
from commlib.communicator import tuning

COUNT = 700_001  # several pieces, and uneven ones
_PR_SET_DUMPABLE = 4


@pytest.fixture(scope="module")
def direct(tmp_path_factory):
    path = str(tmp_path_factory.mktemp("direct") / "tuning.json")
    tuning.write(path, {"shm_direct": 4096}, {})
    return path


@pytest.fixture(scope="module")
def never(tmp_path_factory):
    path = str(tmp_path_factory.mktemp("never") / "tuning.json")
    tuning.write(path, {"shm_direct": 1 << 40}, {})
    return path


@pytest.fixture
def allowed():
    scope = Path("/proc/sys/kernel/yama/ptrace_scope")
    if scope.exists() and int(scope.read_text()) > (0 if os.geteuid() else 2):
        pytest.skip("Yama keeps the ranks from reading each other")


@pytest.fixture
def unfiltered():
    if re.search(r"Seccomp:\s*[12]", Path("/proc/self/status").read_text()):
        pytest.skip("the ranks would start under a seccomp filter")


def kilobytes(name):
    return int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


@pytest.mark.parametrize(("least", "is_staged"), [(4096, False), (1 << 40, True)])
def test_the_threshold_decides_whether_data_is_staged(new_job, tmp_path, allowed, least, is_staged):
    def shared_memory_touched(comm):
        x, before = np.ones(COUNT, "int32"), kilobytes("RssShmem")
        for name in ("broadcast", "allgather", "gather", "scatter", "alltoall", "reduce_scatter"):
            getattr(comm, name)(x)
        comm.recv(x, 0) if comm.rank else comm.send(x, 1)
        return kilobytes("RssShmem") - before

    tuning.write(str(tmp_path / "t.json"), {"shm_direct": least}, {})
    touched = new_job(2).run(shared_memory_touched, tuning=str(tmp_path / "t.json"))
    assert [each > 500 for each in touched] == [is_staged] * 2


@pytest.fixture(scope="module")
def skewed_reads(tmp_path_factory):
    compiler = shlex.split(os.environ.get("CC", "cc"))
    if not shutil.which(compiler[0]):
        pytest.skip("it needs a C compiler")
    library = tmp_path_factory.mktemp("skewed") / "skewed_reads.so"
    source = Path(__file__).with_name("skewed_reads.c")
    subprocess.run([*compiler, "-shared", "-fPIC", "-o", library, source], check=True)
    return library


# It prints how many direct reads each stage made. The even and the odd ranks may have a host each.
COUNTING = """
import ctypes, json, os, sys
rank, hosts = int(os.environ["RANK"]), int(sys.argv[1])
os.environ["COMMLIB_HOST_ID"] = str(rank % hosts)
os.environ.update(json.loads(sys.argv[2])[rank])
import commlib, numpy as np
reads, counts = ctypes.c_int.in_dll(ctypes.CDLL(None), "direct_reads"), []

def count():
    counts.append(reads.value)
    reads.value = 0

with commlib.init(log_level="info") as comm:
    count()
    os.environ["SKEW_MS"] = "0"
    near = comm.split(rank % hosts)
    count()
    sending = comm.isend(np.full(100_000, rank), (rank + 2) % comm.size)
    comm.recv(np.zeros(100_000, int), (rank - 2) % comm.size)
    sending.wait()
    count()
    assert set(near.alltoall(np.full(100_000, rank))) == set(range(rank % hosts, comm.size, hosts))
    count()
    os.write(1, f"{rank}: {counts}\\n".encode())
"""
FASTER, SLOWER, REFUSED = {"SKEW_MS": "-200"}, {"SKEW_MS": "200"}, {"REFUSE": "1"}


@pytest.mark.parametrize(
    ("hosts", "ranks", "tried", "direct"),
    [
        (1, [FASTER] * 3, [0, 2], [0, 1, 2]),
        (1, [SLOWER] * 3, [0, 2], []),
        (1, [FASTER, FASTER, REFUSED], [0, 2], []),
        (2, [SLOWER, FASTER] * 2, [0, 1, 2, 3], [1, 3]),
    ],
    ids=["faster", "slower", "refused", "each host for itself"],
)
def test_two_ranks_of_a_host_time_the_choice_once_for_all(
    spawn, skewed_reads, allowed, unfiltered, hosts, ranks, tried, direct
):
    program = ["env", f"LD_PRELOAD={skewed_reads}", sys.executable, "-c", COUNTING]
    launcher = [*COMMLIB, "run", "-n", str(len(ranks))]
    job = spawn.start([*launcher, *program, str(hosts), json.dumps(ranks)]).finish()
    counts = {int(r): json.loads(each) for r, each in re.findall(r"(\d): (\[.*\])", job.out)}
    assert len(counts) == len(ranks), job.err
    at_start, in_split, in_message, in_group = (
        [rank for rank in sorted(counts) if counts[rank][stage]] for stage in range(4)
    )
    assert (at_start, in_split, in_message, in_group) == (tried, [], direct, direct)
    logged = sorted(re.findall(r"\(rank (\d)\): direct reads are (\w+)", job.err))
    assert logged == [(str(first), "on" if first in direct else "off") for first in range(hosts)]


@pytest.mark.parametrize("confined", [[0, 1, 2], [1]], ids=["all ranks", "one rank"])
def test_a_filter_that_kills_ends_no_rank(new_job, confined):
    job = new_job(3)
    forbid_tracing(job, confined, KILL)
    job.run(lambda comm: check_every_collective(comm, COUNT, "int32"), log_level="info")
    wait_until(lambda: "direct reads are off: a seccomp filter" in job.stderr(1))


def test_a_filter_that_does_not_kill_leaves_the_choice_to_the_trial(new_job):
    job = new_job(2)
    forbid_tracing(job, [0, 1], ALLOW)
    job.run(lambda comm: comm.barrier(), log_level="info")
    wait_until(lambda: "direct reads are" in job.stderr(0))
    assert "seccomp" not in job.stderr(0)


def test_never_means_no_system_call(new_job, never):
    job = new_job(2)
    forbid_tracing(job, [0, 1], KILL)
    job.run(lambda comm: check_every_collective(comm, COUNT, "int32"), tuning=never)


def test_a_filter_may_come_after_the_start(new_job, direct, unfiltered):
    job = new_job(2)
    job.run(lambda comm: comm.barrier(), tuning=direct)
    forbid_tracing(job, [0, 1], KILL)
    job.run(lambda comm: check_every_collective(comm, COUNT, "int32"), tuning=direct)


def test_a_filter_that_refuses_overrides_the_threshold(new_job, direct):
    job = new_job(2)
    forbid_tracing(job, [1], REFUSE)
    settings = {"tuning": direct, "log_level": "info"}
    job.run(lambda comm: check_every_collective(comm, COUNT, "int32"), **settings)
    wait_until(lambda: "cannot read the memory of rank 0" in job.stderr(1))


@pytest.mark.parametrize("size", [2, 3])
def test_results_have_the_same_bits_either_way(pool, allowed, direct, never, size):
    def digests(comm):
        found = {}
        rng = np.random.default_rng(comm.rank)
        for dtype, count in itertools.product(FLOATS, (20_003, COUNT)):
            # Sums of these are rounded, so that another order of the terms would show.
            x = (rng.normal(size=count) * 10.0 ** rng.integers(-2, 3, count)).astype(dtype)
            x[rng.integers(0, count, 99)] = [np.nan, -np.inf, -0.0] * 33
            results = {op: comm.reduce_scatter(x, op=op) for op in ops_for(dtype)}
            results |= {name: getattr(comm, name)(x) for name in ("allgather", "alltoall")}
            results |= {"scatter": comm.scatter(x), "broadcast": comm.broadcast(x.copy())}
            for name, result in results.items():
                found[dtype.name, count, name] = hashlib.sha256(result.tobytes()).hexdigest()
        return found

    read, staged = (pool.on_ranks("shm", size, tuning=each)(digests) for each in (direct, never))
    assert read == staged


@pytest.mark.parametrize("size", [2, 3])
def test_results_are_right_in_any_layout(pool, direct, size):
    @pool.on_ranks("shm", size, tuning=direct)
    def _(comm):
        for count in (1025, 2048, 5000, COUNT):
            check_every_collective(comm, count, "float32", blocking=count != 5000)
        inputs = samples(size, size * 200_000, "float32")
        shares = [np.split(each, size)[comm.rank] for each in inputs]
        expected = {"allgather": np.concatenate(inputs), "alltoall": np.concatenate(shares)}
        for name, result in (expected | {"reduce_scatter": reduced(shares)}).items():
            for strided_in in (False, comm.rank == 1):
                x = np.repeat(inputs[comm.rank], 2)[::2] if strided_in else inputs[comm.rank]
                out = np.zeros(2 * len(result), "float32")[::2]
                assert_same(getattr(comm, name)(x, out=out), result)
        x = inputs[comm.rank].copy()
        assert_same(comm.alltoall(x, out=x), expected["alltoall"])


def test_a_call_may_take_several_rounds(pool, direct):
    @pool.on_ranks("shm", 2, tuning=direct)
    def _(comm):
        check_every_collective(comm, 2_500_001, "float64")


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["message", "gather"])
def test_a_slow_reader_does_not_time_its_sender_out(new_job, direct, name):
    def prepare(rank):
        out = None if rank else np.full((30_000, 30_000), 2, "int8").T
        builtins.prepared = np.ones((30_000 * rank, 30_000), "int8"), out

    def work(comm):
        x, out = builtins.prepared
        if name == "gather":
            comm.gather(x, out=out)
        else:
            comm.send(x, 0) if comm.rank else comm.recv(out, 1)
        assert comm.rank or out.max() == 1

    job = new_job(2)
    job.run(prepare, connect=False)
    job.run(work, tuning=direct, timeout=2)


@pytest.mark.parametrize("rows", [(COUNT, 2000), (300, COUNT), (0, COUNT), (COUNT, 1)])
def test_ranks_may_lie_on_both_sides_of_the_threshold(pool, direct, rows):
    @pool.on_ranks("shm", 2, tuning=direct)
    def _(comm):
        inputs = [sample(count, "int32", count) for count in rows]
        x = inputs[comm.rank]
        assert_same(comm.allgather(x), np.concatenate(inputs))
        shares = [np.array_split(each, 2)[comm.rank] for each in inputs]
        assert_same(comm.alltoall(x), np.concatenate(shares))


@pytest.mark.parametrize("first", ["alltoall", "reduce_scatter", "message"])
def test_a_rank_may_lose_the_right_to_read(new_job, direct, first):
    def work(comm):
        check_every_collective(comm, COUNT, "int32")
        if comm.rank == 0:
            assert ctypes.CDLL(None).prctl(_PR_SET_DUMPABLE, 0, 0, 0, 0) == 0
        was_root = comm.rank == 1 and os.geteuid() == 0
        if was_root:  # who may read anyone
            os.seteuid(65534)
        comm.barrier()
        inputs = samples(2, COUNT, "int32")
        shares = [np.array_split(each, 2)[comm.rank] for each in inputs]
        if first == "alltoall":
            assert_same(comm.alltoall(inputs[comm.rank]), np.concatenate(shares))
        elif first == "reduce_scatter":
            assert_same(comm.reduce_scatter(inputs[comm.rank]), reduced(shares))
        elif comm.rank == 0:
            comm.send(inputs[0], 1)
        else:
            assert_same(comm.recv(inputs[1], 0), inputs[0])
        check_every_collective(comm, COUNT, "int32")
        if was_root:
            os.seteuid(0)

    new_job(2).run(work, tuning=direct)


def test_a_send_that_failed_is_read_no_more(new_job, direct, tmp_path):
    """Its caller has the tensor back, and may do anything with it."""
    given_up = tmp_path / "given up"

    def work(comm):
        x = np.ones(COUNT, "int32")
        if comm.rank == 0:
            with pytest.raises(CommError):
                comm.send(x, 1)
            x[:] = 2
            given_up.touch()
            wait_until(lambda: not given_up.exists())
        else:
            wait_until(given_up.exists)
            try:
                with pytest.raises(CommError):
                    comm.recv(x, 0)
            finally:
                given_up.unlink()

    job = new_job(2)
    job.run(work, tuning=direct, timeout=SHORT_TIMEOUT)


def test_ranks_with_one_process_id_do_not_read_themselves(spawn, direct):
    """As in containers. Without address randomisation, their tensors even lie at one address."""
    apart = ["unshare", "--pid", "--fork", "--kill-child", "setarch", "-R"]
    if subprocess.run([*apart, "true"], capture_output=True, check=False).returncode:
        pytest.skip("it needs the right to make a namespace of processes")
    script = f"""
import commlib, numpy as np
with commlib.init(tuning={direct!r}) as comm:
    print(np.unique(comm.allgather(np.full(100_000, comm.rank))), comm.transport)
"""
    launcher = [sys.executable, "-m", "commlib", "run", "-n", "2"]
    job = spawn.start([*launcher, *apart, sys.executable, "-c", script]).finish()
    assert job.out.count("[0 1] shm") == 2


def test_gathering_in_place_copies_no_input(new_job, transport):
    def growth(comm):
        out = np.full((2, 8 << 20), comm.rank, "int32")
        before = kilobytes("VmHWM")
        comm.allgather(out[comm.rank : comm.rank + 1], out=out)
        after = kilobytes("VmHWM")
        assert (out.min(axis=1).tolist(), out.max(axis=1).tolist()) == ([0, 1], [0, 1])
        return after - before

    assert max(new_job(2, transport).run(growth)) < 20 << 10
