"""Any tag, `probe`, receives of unknown size, `sendrecv`, and objects as messages."""

import contextlib
import os
import random
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
from harness import DEADLINE, DTYPES, assert_same, assert_works, sample
from spawning import COMMLIB

import commlib
from commlib import ANY, CommTimeoutError, MismatchError, PeerLostError

TRANSPORTS = ["shm", "tcp", "ucx"]
# Empty, in the envelope, sent eagerly, and sent when asked for.
COUNTS = [0, 1, 2048, 2049, 300_000]


@pytest.mark.parametrize("count", COUNTS)
def test_any_tag_takes_one_senders_messages_in_order(on_ranks, count):
    tags = [7, 0, 7, 2**31 - 1, 3] * (20 if count < 10_000 else 1)

    @on_ranks(3)
    def _(comm):
        sends = [comm.isend(sample(count, "i4", comm.rank, i), 0, t) for i, t in enumerate(tags)]
        taken = [0] * comm.size
        for _ in range(len(tags) * comm.size * (comm.rank == 0)):
            request = comm.irecv(None, ANY, ANY)
            x, number = request.wait(), taken[request.src]
            assert_same(x, sample(count, "i4", request.src, number))
            assert request.tag == tags[number]
            taken[request.src] += 1
        commlib.wait_all(sends)
        assert_works(comm)


@pytest.mark.parametrize("posted_first", [True, False])
def test_receives_get_what_mpi_would_give_them(on_ranks, posted_first):
    """With one sender, MPI's rules leave no choice, whichever side comes first."""

    def expected_for(patterns, tags):
        left = list(range(len(tags)))
        for _, wanted in patterns:
            number = next((n for n in left if wanted in (ANY, tags[n])), None)
            left = [n for n in left if n != number]
            yield number

    @on_ranks(3)
    def _(comm):
        for seed in range(25):
            rng = random.Random(seed)
            tags = rng.choices(range(3), k=12)
            patterns = [(rng.choice([1, ANY]), rng.choice([0, 1, 2, ANY])) for _ in range(12)]
            if posted_first and comm.rank == 0:
                requests = [comm.irecv(np.zeros((), int), *each) for each in patterns]
            comm.barrier()
            for number, tag in enumerate(tags if comm.rank == 1 else []):
                comm.send(np.array(number), 0, tag)
            comm.barrier()
            if comm.rank == 0:
                if not posted_first:
                    assert comm.probe(1, tags[-1]).tag == tags[-1]  # which must change nothing
                    requests = [comm.irecv(np.zeros((), int), *each) for each in patterns]
                expected = list(expected_for(patterns, tags))
                pairs = list(zip(requests, expected, strict=True))
                assert all(n is None or request.wait() == n for request, n in pairs), seed
                assert all(request.cancel() for request, n in pairs if n is None)
                rest = [n for n in range(12) if n not in expected]
                assert [comm.recv(None, 1, ANY) for _ in rest] == rest
            comm.barrier()


def test_a_receive_for_one_source_holds_up_no_other(on_ranks):
    @on_ranks(3)
    def _(comm):
        if comm.rank == 2:
            comm.send(np.ones(1), 0, 5)
        elif comm.rank == 0:
            earlier = comm.irecv(None, 1, ANY)
            assert comm.recv(None, ANY, 5) == 1
            assert earlier.cancel()


def test_a_new_array_has_the_senders_dtype_and_shape(on_ranks):
    shapes = [(), (0,), (5,), (2, 0, 3), (3, 4), (70, 80, 3), (1,) * 30]

    @on_ranks(2)
    def _(comm):
        for dtype in DTYPES:
            for shape in shapes:
                x = sample(shape, dtype).T
                if comm.rank:
                    comm.send(x, 0, 4)
                    continue
                assert comm.probe() == (1, 4, dtype, x.shape)
                received = comm.recv(None, 1, 4)
                assert_same(received, x)
                assert received.flags.writeable


@pytest.mark.parametrize("count", COUNTS)
def test_a_probe_leaves_its_message_for_the_next_receive(on_ranks, count):
    @on_ranks(4)
    def _(comm):
        sends = [comm.isend(sample(count, "f4", comm.rank, tag), 0, tag) for tag in range(3)]
        for _ in range(3 * comm.size * (comm.rank == 0)):
            found = comm.probe()
            assert comm.probe(timeout=0) == comm.probe(found.src, found.tag) == found
            x = comm.recv(np.empty(found.shape, found.dtype), ANY, ANY)
            assert_same(x, sample(count, "f4", found.src, found.tag))
        commlib.wait_all(sends)
        comm.barrier()
        assert comm.probe(timeout=0) is None


def test_probes_give_senders_turns(on_ranks):
    @on_ranks(4)
    def _(comm):
        if comm.rank:
            for tag in [0] * 10 + [1]:
                comm.send_object(None, 0, tag)
            return
        for src in (1, 2, 3):
            comm.recv_object(src, tag=1)  # so the others have arrived
        order = []
        for _ in range(30):
            order.append(comm.probe().src)
            comm.recv_object(order[-1])
        assert (sorted(order[:3]), order) == ([1, 2, 3], order[:3] * 10)


def test_a_probe_gives_up_at_its_timeout(on_ranks):
    @on_ranks(2)
    def _(comm):
        if comm.rank:
            comm.send(np.zeros(1), 0, 1)
            comm.recv_object(0)
            return comm.send(np.zeros(1), 0, 2)
        start = time.monotonic()
        assert comm.probe(tag=2, timeout=0.1) is None
        assert time.monotonic() - start >= 0.1
        comm.send_object("go on", 1)
        while not comm.probe(1, 2, timeout=0):
            assert time.monotonic() < start + 20
        for tag in (2, 1):
            comm.recv(None, 1, tag)


@pytest.mark.parametrize("over", TRANSPORTS)
@pytest.mark.parametrize("timeout", [None, 0, 0.05, 30])
def test_a_probe_raises_when_a_rank_dies(new_job, over, timeout):
    def run(comm):
        comm.barrier()
        if comm.rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)

        def poll():
            for _ in range(10_000):
                assert comm.probe(timeout=timeout) is None
                time.sleep(0.001)

        with pytest.raises(PeerLostError, match=r"rank 1 died.*probe\(src=ANY, tag=ANY\)"):
            poll()

    job = new_job(2, over)
    job.start(run)
    job.results([0])


@pytest.mark.parametrize("over", TRANSPORTS)
@pytest.mark.parametrize("polls", [False, True])
def test_a_master_learns_of_a_worker_that_raised(new_job, over, polls):
    def serve(comm):
        assert comm.recv_object() == "last words"
        while polls and not comm.probe(timeout=0):
            time.sleep(0.001)
        comm.recv_object(ANY if comm.rank == 0 else 0)

    @new_job(3, over).run
    def _(comm):
        if comm.rank == 2:
            with contextlib.suppress(ZeroDivisionError), comm:
                for dst in (0, 1):
                    comm.send_object("last words", dst)
                raise ZeroDivisionError
            return
        with pytest.raises(PeerLostError, match="rank 2") as raised:
            serve(comm)
        assert raised.value.ranks == [2]


def test_a_master_learns_of_an_uncaught_exception(tmp_path):
    program = tmp_path / "farm.py"
    program.write_text(
        "import commlib\n"
        "comm = commlib.init()\n"
        "assert comm.rank != 2\n"
        "try:\n"
        "    comm.recv_object(0 if comm.rank else commlib.ANY)\n"
        "except commlib.PeerLostError as error:\n"
        "    print(error)\n"
    )
    command = [*COMMLIB, "run", "-n", "3", "--min-np", "2"]
    ended = subprocess.run(
        [*command, sys.executable, program], capture_output=True, text=True, timeout=DEADLINE
    )
    assert "rank 2 left after an error, so recv(src=ANY, tag=0) cannot" in ended.stdout


def test_a_status_tells_what_a_receive_matched(on_ranks):
    @on_ranks(2)
    def _(comm):
        status = commlib.Status()
        if comm.rank:
            comm.send_object("first", 0, 7)
            return [comm.send(np.zeros(3), 0, tag) for tag in (8, 9)]
        assert (status.src, status.tag) == (None, None)
        assert (comm.recv_object(ANY, ANY, status=status), status.src, status.tag) == (
            "first",
            1,
            7,
        )
        with pytest.raises(TypeError, match=r"status must be a commlib\.Status"):
            comm.recv(None, ANY, ANY, status=[])
        assert (comm.recv(None, ANY, ANY, status=status).shape, status.tag) == ((3,), 8)
        with pytest.raises(MismatchError):
            comm.recv(np.zeros(2), ANY, ANY, status=status)
        assert (status.src, status.tag) == (1, 9)


def test_many_idle_receives_warn_once(new_job):
    def run(comm):
        requests = [comm.irecv(None, 0, tag) for tag in range(100)]
        with pytest.raises(commlib.StillPendingError):
            commlib.wait_any(requests, 1.5)

    job = new_job(1)
    job.run(run, stall_warning=1)
    assert job.stderr(0).count("still waiting") == 1


def test_only_a_probe_with_no_timeout_needs_a_sender_to_be_left(new_job):
    @new_job(2).run
    def _(comm):
        if comm.rank:
            return comm.close()
        assert (comm.probe(timeout=1), comm.probe(1, timeout=0.5)) == (None, None)
        with pytest.raises(PeerLostError, match="exited or closed"):
            comm.probe()


@pytest.mark.parametrize("given", [False, True])
def test_an_idle_receive_has_only_a_timeout_that_the_program_gave(new_job, given):
    def run(rank):
        os.environ["COMMLIB_TIMEOUT"] = "2"
        with commlib.init(timeout=2 if given else None) as world, world.split(0) as comm:
            if rank == 0:
                time.sleep(3)
                return given or [comm.send_object("work", dst) for dst in (1, 2)]
            wait = comm.recv_object if rank == 1 else comm.probe
            if not given:
                return wait(0)
            with pytest.raises(CommTimeoutError, match="rank 0"):
                wait(0)

    results = new_job(3).run(run, connect=False)
    assert given or results[1:] == ["work", (0, 0, object, ())]


@pytest.mark.parametrize("size", [1, 2, 3])
@pytest.mark.parametrize("count", COUNTS)
def test_sendrecv_round_a_ring(on_ranks, size, count):
    @on_ranks(size)
    def _(comm):
        after, before = (comm.rank + 1) % size, (comm.rank - 1) % size
        x, expected = sample(count, "f4", comm.rank), sample(count, "f4", before)
        out = np.empty_like(x)
        assert comm.sendrecv(x, after, out, before) is out
        assert_same(out, expected)
        assert_same(comm.sendrecv(x, after, None, ANY, tag=3), expected)
        assert_same(comm.sendrecv(x, after, x, before), expected)


def test_sendrecv_at_the_edges_of_a_grid(on_ranks):
    @on_ranks(3)
    def _(comm):
        left, right = [None, 0, 1][comm.rank], [1, 2, None][comm.rank]
        grid = np.full((5000, 4), float(comm.rank))
        comm.sendrecv(grid[:, 1], left, grid[:, -1], right)
        comm.sendrecv(grid[:, -2], right, grid[:, 0], left)
        row = [max(comm.rank - 1, 0), comm.rank, comm.rank, min(comm.rank + 1, 2)]
        assert (grid == row).all()
        assert comm.sendrecv(None, None, None, None) is None


def test_sendrecv_with_a_bad_argument_sends_nothing(on_ranks):
    @on_ranks(2)
    def _(comm):
        x, peer = np.zeros(1), 1 - comm.rank
        for arguments in [
            (peer, x, 2),
            (2, x, peer),
            (peer, x, -(2**31) + 1),
            (peer, x, peer, ANY),
        ]:
            with pytest.raises(ValueError, match=r"src|dst|tag"):
                comm.sendrecv(x, *arguments)
        comm.barrier()
        assert comm.probe(timeout=0.05) is None


def test_objects_keep_their_order_among_tensors(on_ranks):
    objects = [None, {"a": (1, 2.5)}, "x" * 20_000, list(range(100_000))]

    @on_ranks(2)
    def _(comm):
        if comm.rank:
            sends = []
            for tag, obj in enumerate(objects * 30):
                sends += [comm.isend_object(obj, 0, tag), comm.isend(np.array(tag), 0, tag)]
            return commlib.wait_all(sends)
        for tag, obj in enumerate(objects * 30):
            assert tag % 3 or comm.probe() == (1, tag, object, ())
            request = comm.irecv_object(tag=ANY)
            assert (request.wait(), request.src, request.tag) == (obj, 1, tag)
            assert comm.recv(None, ANY, ANY) == tag


def test_an_array_inside_an_object_can_be_written(on_ranks):
    @on_ranks(1)
    def _(comm):
        comm.send_object({"x": np.arange(3)}, 0)
        x = comm.recv_object()["x"]
        x += 1
        assert x.tolist() == [1, 2, 3]


def test_an_object_and_a_tensor_are_never_taken_for_each_other(on_ranks):
    @on_ranks(2)
    def _(comm):
        if comm.rank:
            with pytest.raises(TypeError, match="cannot be pickled"):
                comm.send_object((each for each in ()), 0)
            comm.send(np.zeros(4, np.uint8), 0)
            comm.send_object(None, 0)  # whose pickle has four bytes
            comm.send_object(None, 0)
        else:
            with pytest.raises(MismatchError, match=r"rank 1 sent.*(tensor|object)"):
                comm.recv_object()
            with pytest.raises(MismatchError, match=r"rank 1 sent an object.*recv_object"):
                comm.recv(None, 1)
            with pytest.raises(MismatchError, match="rank 1 sent 4 elements of pickle"):
                comm.recv(np.zeros(4, np.uint8), 1)
        assert_works(comm)


@pytest.mark.borrowable
@pytest.mark.parametrize("size", [1, 3])
def test_gather_and_scatter_of_objects(on_ranks, size):
    everyone = [{"rank": rank, "text": "x" * 10**rank * 300} for rank in range(size)]

    @on_ranks(size)
    def _(comm):
        # An external back end's own messages are not for such a receive.
        waiting = comm.irecv(None, ANY, ANY)
        assert_works(comm)
        for root in range(size):
            at_root = comm.rank == root
            assert comm.gather_object(everyone[comm.rank], root) == (everyone if at_root else None)
            assert comm.scatter_object(everyone if at_root else None, root) == everyone[comm.rank]
        assert waiting.cancel()


@pytest.mark.parametrize(("objs", "error"), [([1], ValueError), (None, TypeError)])
def test_a_root_with_the_wrong_objects_tells_the_others(on_ranks, objs, error):
    @on_ranks(2)
    def _(comm):
        with pytest.raises(MismatchError if comm.rank else error, match="objs must"):
            comm.scatter_object(objs)
        assert_works(comm)
