"""Ranks that die, leave, come late, fork or are interrupted."""

import ctypes
import gc
import inspect
import os
import signal
import textwrap
import time

import numpy as np
import pytest
from harness import SHORT_TIMEOUT, assert_works, require, wait_until
from interrupts import interrupt_when_blocked, when_blocked
from spawning import Spawner, load_adjusted_time

import commlib
from commlib import CommError, CommTimeoutError, PeerLostError

LARGE = 4_000_000
# Half the default heartbeat timeout, so that a missed heartbeat cannot be what ends a wait.
SOON = 30


def assert_broken(comm, error=CommError):
    """Every later call fails at once, and only `close` works."""
    started = load_adjusted_time()
    for attempt in (
        comm.barrier,
        lambda: comm.iallreduce(1).wait(),
        lambda: comm.send(1, comm.rank),
        lambda: comm.split(0),
    ):
        with pytest.raises(error):
            attempt()
    assert load_adjusted_time() - started < 1
    comm.close()


def repeat_until_lost(work, running=None):
    """With a folder `running`, each rank creates a file there after its first step."""

    def run(comm):
        step = work(comm)
        deadline = time.monotonic() + SOON
        try:
            if running:
                step()
                (running / str(comm.rank)).touch()
            while time.monotonic() < deadline:
                step()
        except PeerLostError as error:
            noticed = load_adjusted_time()
            assert_broken(comm, PeerLostError)
            return error.ranks, str(error), noticed
        raise AssertionError("the failure went unnoticed")

    return run


def reducing(count, shared=False):
    def prepare(comm):
        x = comm.empty(count, np.float32) if shared else np.zeros(count, np.float32)
        return lambda: comm.allreduce(x, out=x)

    return prepare


WORK = {
    "small": reducing(1),
    "large": reducing(LARGE),
    "shared": reducing(LARGE, shared=True),
    "request": lambda comm: lambda: comm.ialltoall(np.zeros(100_000)).wait(),
    "broadcast": lambda comm: lambda: comm.broadcast(np.zeros(100_000), root=3),
    "split": lambda comm: lambda: comm.split(comm.rank % 2),
}


@pytest.mark.parametrize("work", WORK)
@pytest.mark.parametrize("victim", [0, 3])
def test_a_rank_killed_in_mid_call_is_named_within_a_second(
    new_job, transport, victim, work, tmp_path
):
    job = new_job(5, transport)
    job.run(assert_works)
    job.start(repeat_until_lost(WORK[work], tmp_path))
    wait_until(lambda: len(os.listdir(tmp_path)) == 5)
    time.sleep(0.05)
    killed = load_adjusted_time()
    os.kill(job.pid(victim), signal.SIGKILL)
    for ranks, message, noticed in job.results(set(range(5)) - {victim}):
        assert ranks == [victim]
        assert f"rank {victim}" in message
        assert noticed - killed < 1


def test_a_rank_failure_inside_split_needs_no_survivor_to_close(new_job, transport):
    def split_until_lost(comm):
        with pytest.raises(PeerLostError) as caught:
            all(comm.split(comm.rank % 2) for _ in range(100_000))
        return caught.value.ranks

    job = new_job(5, transport)
    job.run(assert_works)
    job.start(split_until_lost)
    time.sleep(0.1)
    os.kill(job.pid(3), signal.SIGKILL)
    assert job.results([0, 1, 2, 4], seconds=SOON) == [[3]] * 4


def test_a_rank_failure_is_named_by_distant_ranks_too(new_job, transport):
    job = new_job(16, transport)
    job.run(assert_works)
    survivors = set(range(16)) - {11}
    job.start(repeat_until_lost(WORK["small"]), survivors)
    time.sleep(0.2)
    killed = load_adjusted_time()
    os.kill(job.pid(11), signal.SIGKILL)
    for ranks, _, noticed in job.results(survivors):
        assert ranks == [11]
        assert noticed - killed < 1


def test_a_rank_failure_is_raised_even_while_another_rank_is_late(new_job, transport):
    job = new_job(4, transport)
    job.run(assert_works)
    job.start(repeat_until_lost(WORK["small"]), [0, 1])
    os.kill(job.pid(3), signal.SIGKILL)
    assert [ranks for ranks, *_ in job.results([0, 1], seconds=SOON)] == [[3], [3]]
    job.start(repeat_until_lost(WORK["small"]), [2])
    assert job.results([2], seconds=SOON)[0][0] == [3]


@pytest.mark.parametrize(
    "wait",
    [
        pytest.param(lambda comm: comm.recv(np.empty(1), 1), id="recv"),
        pytest.param(lambda comm: comm.send(np.zeros(LARGE), 1), id="send"),
        pytest.param(lambda comm: comm.allgather_object(0), id="object"),
    ],
)
def test_every_kind_of_wait_ends_with_a_rank_failure(new_job, transport, wait):
    job = new_job(2, transport)
    job.run(assert_works)
    job.start(repeat_until_lost(lambda comm: lambda: wait(comm)), [0])
    time.sleep(0.05)
    os.kill(job.pid(1), signal.SIGKILL)
    assert job.results([0], seconds=SOON)[0][0] == [1]


@pytest.mark.parametrize(
    "ending", ["sys.exit()", "1 / 0", "os._exit(0)", "comm.close(); time.sleep(60)"]
)
def test_a_rank_that_exits_early_is_named(transport, tmp_path, ending):
    script = f"""
        import commlib
        comm = commlib.init()
        comm.barrier()
        if rank == 1:
            print(load_adjusted_time(), flush=True)
            {ending}
        try:
            comm.allreduce(1.0)
        except PeerLostError as error:
            print(load_adjusted_time(), *error.ranks)
    """
    script = inspect.getsource(load_adjusted_time) + textwrap.dedent(script)
    settings = {"COMMLIB_TRANSPORT": transport.replace("mixed", "auto")}
    with Spawner(tmp_path) as spawn:
        ranks = [
            spawn.by_hand(script, rank, 3, COMMLIB_HOST_ID=host, **settings)
            for rank, host in enumerate("aab" if transport == "mixed" else "aaa")
        ]
        for survivor in (ranks[0], ranks[2]):
            noticed, *lost = survivor.finish().out.split()
            assert lost == ["1"]
            assert float(noticed) - float(ranks[1].out) < 1


@pytest.mark.parametrize("one_host", ["shm", "ucx"])
def test_a_process_exits_cleanly_with_calls_pending(one_host, tmp_path):
    require(one_host)
    script = """
        import commlib, threading, numpy as np
        comm = commlib.init()
        request = comm.irecv(np.empty(3), 1 - rank)
        def wait():
            try:
                comm.recv(np.empty(3), 1 - rank, tag=1)
            except CommError:
                pass
        threading.Thread(target=wait, daemon=True).start()
        comm.barrier()
    """
    with Spawner(tmp_path) as spawn:
        ranks = [spawn.by_hand(script, rank, 2, COMMLIB_TRANSPORT=one_host) for rank in range(2)]
        assert [rank.finish().err + rank.out for rank in ranks] == ["", ""]


@pytest.mark.parametrize("count", [1, 500_000])
def test_a_rank_that_has_finished_its_part_may_leave_at_once(new_job, transport, count):
    @new_job(5, transport).run
    def _(comm):
        for step in range(20):
            with comm.split(0) as group:
                x = np.full(count, group.rank, np.int32)
                if step % 2:
                    assert (group.broadcast(x, root=step % 5) == step % 5).all()
                elif (total := group.reduce(x, root=step % 5)) is not None:
                    assert (total == 10).all()
        assert_works(comm)
        comm.close()


def test_a_rank_failure_breaks_only_the_groups_that_held_the_rank(new_job, transport):
    def work(comm):
        group = comm.split(comm.rank % 2, key=-comm.rank)
        assert_works(group)
        if comm.rank == 0:
            comm.recv(np.empty((), np.int64), 1)
            for peer in (2, 3, 4):
                comm.recv(np.empty((), np.int64), peer)
            os.kill(os.getpid(), signal.SIGKILL)
        comm.send(1, 0)
        with pytest.raises(PeerLostError) as caught:
            comm.barrier()
        assert caught.value.ranks == [0]
        if comm.rank % 2:
            return assert_works(group)
        with pytest.raises(PeerLostError) as caught:
            group.barrier()
        assert caught.value.ranks == [2]

    job = new_job(5, transport)
    job.start(work)
    job.results([1, 2, 3, 4])


def test_buffers_are_released_before_the_error_is_raised(new_job, transport, tmp_path):
    def work(comm):
        x = np.ones(LARGE, np.float32)
        memory = bytearray(x.nbytes)
        # Rank 2 leaves out the last call, so that it is pending however late the kill comes.
        count = 199 if comm.rank == 2 else 200
        requests = [comm.iallreduce(x, out=np.frombuffer(memory, np.float32)) for _ in range(count)]
        (tmp_path / str(comm.rank)).touch()
        with pytest.raises(PeerLostError):
            requests[-1].wait()
        assert all(request.done() for request in requests)
        np.frombuffer(memory, np.uint8)[:] = 7
        time.sleep(0.2)
        assert memory.count(7) == len(memory)
        del requests
        gc.collect()
        # A bytearray cannot shrink while anything holds its buffer.
        memory.clear()

    job = new_job(3, transport)
    job.run(assert_works)
    job.start(work)
    wait_until(lambda: len(os.listdir(tmp_path)) == 3)
    time.sleep(0.1)
    os.kill(job.pid(2), signal.SIGKILL)
    job.results([0, 1])


def test_a_late_rank_is_named_in_a_warning_and_then_in_a_timeout(new_job, transport):
    def wait(comm):
        started, adjusted_start = time.monotonic(), load_adjusted_time()
        with pytest.raises(CommTimeoutError, match="allreduce") as caught:
            comm.allreduce(np.ones(3))
        waited = time.monotonic() - started
        assert load_adjusted_time() - adjusted_start < SHORT_TIMEOUT + 2.5
        assert_broken(comm)
        return caught.value.ranks, waited

    job = new_job(5, transport)
    job.run(assert_works, timeout=SHORT_TIMEOUT)
    job.start(wait, [0, 2, 4], timeout=SHORT_TIMEOUT)
    results = job.results([0, 2, 4])
    assert [ranks for ranks, _ in results] == [[1, 3]] * 3
    assert max(waited for _, waited in results) >= SHORT_TIMEOUT
    warnings = "".join(job.stderr(rank) for rank in (0, 2, 4))
    assert "ranks 1, 3" in warnings
    assert "allreduce" in warnings

    job.start(assert_broken, [1, 3], timeout=SHORT_TIMEOUT)
    job.results([1, 3])


@pytest.mark.parametrize("blocking", [True, False])
def test_a_warning_does_not_end_the_wait(new_job, transport, blocking):
    job = new_job(3, transport)
    job.run(assert_works, stall_warning=0.3)
    job.start(
        lambda c: c.allreduce(1) if blocking else c.iallreduce(1).wait(), [0, 1], stall_warning=0.3
    )
    wait_until(lambda: "rank 2" in job.stderr(0) + job.stderr(1), SOON)
    job.start(lambda comm: comm.allreduce(1), [2], stall_warning=0.3)
    assert job.results() == [3, 3, 3]


def test_a_recv_that_nobody_answers_times_out(new_job, transport):
    def wait(comm):
        with pytest.raises(CommTimeoutError, match="recv") as caught:
            comm.recv(np.empty(1), 1)
        return caught.value.ranks

    job = new_job(2, transport)
    job.run(assert_works, timeout=SHORT_TIMEOUT)
    job.start(wait, [0], timeout=SHORT_TIMEOUT)
    assert job.results([0]) == [[1]]


def test_a_rank_that_holds_the_gil_is_not_lost(new_job, transport):
    job = new_job(3, transport)

    @job.run
    def _(comm):
        if comm.rank == 1:
            ctypes.PyDLL(None).usleep(1_500_000)
        assert_works(comm)

    assert [job.stderr(rank) for rank in range(3)] == [""] * 3


@pytest.mark.parametrize(
    "wait",
    [
        pytest.param(lambda comm: comm.allreduce(np.ones(3)), id="allreduce"),
        pytest.param(lambda comm: comm.iallreduce(np.ones(3)).wait(), id="request"),
        pytest.param(lambda comm: comm.recv(np.empty(3), 2), id="recv"),
    ],
)
def test_ctrl_c_ends_a_wait_at_once(new_job, transport, wait):
    def interrupted(comm):
        interrupt_when_blocked()
        started = load_adjusted_time()
        with pytest.raises(KeyboardInterrupt):
            wait(comm)
        return load_adjusted_time() - started

    job = new_job(3, transport)
    job.run(assert_works)
    job.start(interrupted, [0])
    assert job.results([0], seconds=SOON)[0] < 1


def test_an_interrupted_collective_fails_on_every_rank(new_job, transport):
    def wait(comm):
        if comm.rank == 0:
            interrupt_when_blocked()
        with pytest.raises(CommError if comm.rank else KeyboardInterrupt) as caught:
            comm.barrier()
        assert_broken(comm)
        return str(caught.value)

    job = new_job(3, transport)
    job.run(assert_works)
    job.start(wait, [0, 1])
    assert "rank 0" in job.results([0, 1], seconds=SOON)[1]
    job.start(assert_broken, [2])
    job.results([2], seconds=SOON)


def test_a_ctrl_c_that_comes_a_little_later_is_still_an_interrupt(new_job, transport):
    def wait(comm):
        signal.signal(signal.SIGINT, signal.default_int_handler)
        second = comm.allgather_object(os.getpid())[1]
        if comm.rank == 2:
            return
        if comm.rank == 0:
            interrupt_when_blocked(0.5)
        with pytest.raises(KeyboardInterrupt):
            comm.barrier()
        if comm.rank == 0:
            time.sleep(0.03)
            os.kill(second, signal.SIGINT)

    new_job(3, transport).run(wait)


def test_a_signal_whose_handler_returns_does_not_end_a_wait(new_job, transport, tmp_path):
    @new_job(2, transport).run
    def _(comm):
        if comm.rank == 0:
            signal.signal(signal.SIGALRM, lambda *_: (tmp_path / "handled").touch())
            signal.setitimer(signal.ITIMER_REAL, 0.1)
        else:
            wait_until((tmp_path / "handled").exists, SOON)
        assert_works(comm)


def test_close_ends_the_waits_of_other_threads(new_job, transport):
    def wait(comm):
        pending = comm.irecv(np.empty(1), 1)
        when_blocked(comm.close)
        with pytest.raises(CommError, match="closed"):
            comm.barrier()
        with pytest.raises(CommError, match="closed"):
            pending.wait()

    job = new_job(2, transport)
    job.run(assert_works)
    job.start(wait, [0])
    job.results([0], seconds=SOON)


@pytest.mark.parametrize("one_host", ["shm", "tcp", "ucx"])
def test_a_forked_child_cannot_call_and_does_not_disturb_the_job(one_host, tmp_path):
    require(one_host)
    script = """
        import commlib, numpy as np
        comm = commlib.init()
        shared = comm.empty(100_000, "int32")
        shared[:] = 1
        pending = comm.irecv(np.empty((), np.int64), 1 - rank)
        for ending in (lambda: os._exit(0), sys.exit, lambda: (comm.close(), sys.exit())):
            if (child := os.fork()) == 0:
                for attempt in (comm.barrier, lambda: comm.iallreduce(1).wait(), pending.wait):
                    try:
                        attempt()
                    except CommError as error:
                        assert "fork" in str(error), error
                    else:
                        os._exit(9)
                ending()
            assert os.waitpid(child, 0)[1] == 0
            comm.allreduce(shared, out=shared)
        comm.send(5, 1 - rank)
        print(pending.wait(), shared.min(), shared.max())
        comm.barrier()
    """
    with Spawner(tmp_path) as spawn:
        ranks = [spawn.by_hand(script, rank, 2, COMMLIB_TRANSPORT=one_host) for rank in range(2)]
        assert [rank.finish().out for rank in ranks] == ["5 8 8\n"] * 2


def test_a_forked_child_does_not_hide_its_parents_death(new_job, transport, tmp_path):
    def fork(comm):
        if os.fork() == 0:
            try:
                wait_until((tmp_path / "over").exists)
            finally:
                os._exit(0)

    job = new_job(3, transport)
    job.run(assert_works)
    job.start(fork, [1])
    job.results([1])
    try:
        job.start(repeat_until_lost(WORK["small"]), [0, 2])
        killed = load_adjusted_time()
        os.kill(job.pid(1), signal.SIGKILL)
        for ranks, _, noticed in job.results([0, 2]):
            assert ranks == [1]
            assert noticed - killed < 1
    finally:
        (tmp_path / "over").touch()


@pytest.mark.parametrize("exits", [True, False])
def test_an_error_and_the_flight_record_say_what_happened_to_the_lost_rank(new_job, exits):
    def body(comm):
        group = comm.split(0, key=-comm.rank)
        comm.barrier()
        if comm.rank == 1:
            return group.close() if exits else os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(PeerLostError) as caught:
            group.barrier()
        last_call = commlib.status.flight_record()["communicators"][-1]["calls"][-1]
        return caught.value.reason, caught.value.exited, last_call["awaited"]

    job = new_job(2)
    job.start(body)
    cause = "exited or closed the communicator" if exits else "died or was cut off"
    assert job.results([0]) == [(f"rank 0 {cause}", exits, 1)]
