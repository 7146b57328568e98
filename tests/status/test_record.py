"""The flight record: from Python, in a launcher's hands, and put into words."""

import json
import os
import signal
import struct
from contextlib import closing

import numpy as np
import pytest
from harness import wait_until

import commlib
from commlib import _core
from commlib.runtime.records import VARIABLE, Records
from commlib.status import divergence, flight_record
from commlib.status.record import decode
from commlib.status.report import describe


@pytest.fixture
def records():
    with closing(Records()) as records:
        yield records


def recorded_job(new_job, records, size, transport="shm"):
    job = new_job(size, transport)
    variables = [records.variables(rank) for rank in range(size)]
    job.run(lambda rank: os.environ.update(variables[rank]), connect=False)
    return job


def collect(records, size):
    return {rank: json.loads(json.dumps(records.read(rank))) for rank in range(size)}


def calls(record, track=-1):
    noted = record["communicators"][track]["calls"]
    return [(call["number"], call["call"], call["state"]) for call in noted]


def test_a_rank_reads_its_own_calls_even_after_closing(new_job):
    def work(comm):
        comm.allreduce(np.ones((4, 2), np.float32), "max")
        comm.ibroadcast(np.ones((), np.int8), root=1).wait()
        with pytest.raises(commlib.MismatchError):
            comm.allreduce(np.ones(1 + comm.rank))
        with pytest.raises(ValueError, match="root"):
            comm.reduce(np.ones(1), root=7)
        comm.allreduce(np.ones((2,) * 10, np.uint8))
        comm.send(np.ones(3), 1, tag=5) if comm.rank == 0 else comm.recv(np.ones(3), 0, tag=5)
        comm.close()
        return flight_record()

    first, second = new_job(2).run(work)
    assert calls(first) == [
        (0, "start-up", "done"),
        (1, "allreduce(max) float32[4, 2]", "done"),
        (2, "broadcast(root=1) int8[]", "done"),
        (3, "allreduce(sum) float64[1]", "refused"),
        (4, "reduce with a bad argument", "refused"),
        (5, "allreduce(sum) uint8[1024]", "done"),
        (None, "send(dst=1, tag=5) float64[3]", "done"),
    ]
    assert calls(second)[-1] == (None, "recv(src=0, tag=5) float64[3]", "done")
    assert divergence({0: first, 1: second}) == []


def test_old_calls_and_groups_make_room_but_a_waiting_receive_stays(new_job):
    def work(comm):
        waiting = comm.irecv(np.ones(1), 1 - comm.rank, tag=9)
        for _ in range(200):
            comm.split(0).close()
            comm.send(1, 1 - comm.rank)
            comm.recv(np.empty((), np.int64), 1 - comm.rank)
        # More than the record has room for, which must not be an error.
        groups = [comm.split(0) for _ in range(130)]
        assert [group.allreduce(1) for group in groups] == [2] * 130
        record = flight_record()
        comm.barrier()
        comm.send(np.ones(1), 1 - comm.rank, tag=9)
        waiting.wait()
        return record

    record = new_job(2).run(work)[0]
    assert len(record["communicators"]) == 131
    noted = calls(record, 0)
    assert [number for number, *_ in noted if number] == list(range(299, 331))
    assert noted[0] == (None, "recv(src=1, tag=9) float64[1]", "running")


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_a_killed_rank_leaves_its_record(new_job, records, transport):
    def work(comm):
        for _ in range(40):
            comm.barrier()
        if comm.rank != 2:
            with pytest.raises(commlib.PeerLostError):
                comm.allreduce(np.ones(5, np.float32))

    job = recorded_job(new_job, records, 4, transport)
    job.start(work)
    job.results([2])
    wait_until(lambda: all(calls(records.read(rank))[-1][0] == 41 for rank in (0, 1, 3)))
    os.kill(job.pid(2), signal.SIGKILL)
    job.results([0, 1, 3])
    job.stop()
    assert divergence(collect(records, 4)) == [
        "the ranks diverged at collective #41:",
        "  ranks 0-1, 3  failed in #41 allreduce(sum) float32[5]",
        "  rank 2        finished #40 barrier",
    ]


def test_a_group_is_shown_with_the_ranks_of_the_job(new_job, records):
    def work(comm):
        group = comm.split(comm.rank % 2, key=-comm.rank)
        if comm.rank % 2:
            with pytest.raises(commlib.MismatchError):
                group.allgather(np.ones(2)) if group.rank else group.barrier()
        comm.barrier()

    recorded_job(new_job, records, 4).run(work)
    assert divergence(collect(records, 4)) == [
        "the group of ranks 1, 3 diverged at collective #1:",
        "  rank 1  was refused #1 allgather float64[2]",
        "  rank 3  was refused #1 barrier",
    ]


def test_ranks_that_are_all_in_one_call_have_not_diverged():
    call = {"number": 6, "call": "barrier", "state": "running", "milliseconds": 900}
    track = {"job": "a", "id": "1", "size": 2, "split": False, "calls": [call]}
    record = {"version": 1, "communicators": [track]}
    assert divergence({0: record, 1: record})[0] == "the ranks stopped in collective #6:"

    ranks = [record | {"rank": r, "host": "a", "pid": 1, "state": "in a call"} for r in range(2)]
    job = {"job": "a", "size": 2, "ranks": ranks, "error": None, "deadlock": False}
    assert "slow or cut" in list(describe(job | {"waiting_for": [], "waits": [], "groups": []}))[-1]


def test_a_long_description_keeps_the_rank_that_is_behind():
    def record(rank):
        number = 1 if rank == 40 else 2 + rank % 20
        call = {"number": number, "call": "barrier", "state": "running"}
        track = {"job": "a", "id": "1", "size": 42, "split": False, "calls": [call]}
        return {"version": 1, "communicators": [track]}

    lines = divergence({rank: record(rank) for rank in range(41)})
    assert len(lines) == 11
    assert lines[0] == "the ranks diverged at collective #1:"
    assert "  rank 40      was in #1 barrier" in lines
    assert lines[-1] == "  1 of the 42 left no record"


def test_a_stale_variable_touches_no_other_file(new_job, tmp_path):
    other = tmp_path / "data"
    other.write_bytes(bytes(_core.RECORD_SIZE))
    with other.open("r+b") as file:
        paths = [f"/proc/{os.getpid()}/fd/{file.fileno()}", "/no/such/file"]
        job = new_job(2)
        job.run(lambda rank: os.environ.update({VARIABLE: paths[rank]}), connect=False)
        for record in job.run(lambda comm: comm.barrier() or flight_record()):
            assert calls(record)[-1] == (1, "barrier", "done")
    assert not any(other.read_bytes())


def test_other_versions_are_refused_and_damage_is_survived(new_job, records):
    recorded_job(new_job, records, 2).run(lambda comm: [comm.allreduce(1) for _ in range(40)])
    with open(records.variables(0)[VARIABLE], "rb") as file:
        whole = file.read()
    assert len(calls(decode(whole))) == 32
    (stamp,) = struct.unpack_from("Q", whole)
    with pytest.raises(ValueError, match="has version 2"):
        decode(struct.pack("Q", stamp + 1) + whole[8:])
    for wrong in (whole[:1000], b"x" * len(whole)):
        with pytest.raises(ValueError, match="no flight record"):
            decode(wrong)

    rng = np.random.default_rng(0)
    for _ in range(200):
        damaged = np.frombuffer(whole, np.uint8).copy()
        damaged[rng.integers(8, 8192, 100)] = rng.integers(0, 256, 100)
        assert len(divergence({0: decode(damaged.tobytes()), 1: decode(whole)})) < 10
