"""Thresholds from a file."""

import json
import time

import pytest
from harness import check_every_collective

import commlib
from commlib import CommError, MismatchError
from commlib.communicator import tuning

# As version 1 wrote it. Every later version must read it.
STORED = """{"format": "commlib tuning", "version": 1, "checksum": "347d99ac",
  "thresholds": {"shm_ride": 4096, "ring_cell": 16384},
  "about": {"ranks": 2, "hosts": 1, "transport": "shm", "commlib": "0.1.0"}}"""
LEAST = {"shm_ride": 64, "ride_total": 1024, "ring_cell": 64, "chain_broadcast": 64}
LEAST |= dict.fromkeys(["shm_step", "shm_piece", "ring_piece"], 16 << 10) | {"shm_direct": 4096}
MOST = {"shm_ride": 32 << 10, "shm_step": 1 << 20, "shm_piece": 1 << 20, "ride_total": 128 << 10}
MOST |= {"ring_piece": 2 << 20, "ring_cell": 8 << 20, "chain_broadcast": 1 << 30}
MOST |= {"shm_direct": 1 << 40}


@pytest.fixture
def file(tmp_path):
    return tmp_path / "tuning.json"


def test_what_version_1_wrote_is_read(file):
    file.write_text(STORED)
    assert tuning.read(str(file)) == {"shm_ride": 4096, "ring_cell": 16384}
    commlib.init(tuning=file).close()


@pytest.mark.parametrize("thresholds", [LEAST, MOST], ids=["least", "most"])
def test_every_collective_is_right_at_the_ends_of_the_ranges(on_ranks, file, thresholds):
    tuning.write(str(file), thresholds, {})

    @on_ranks(5, tuning=str(file))
    def _(comm):
        for count in (20, 3000, 8192, 70_001, 600_000):
            check_every_collective(comm, count, "float32")


def test_a_threshold_takes_effect(new_job, new_cluster, file):
    """Inline data goes whole to each of three hosts, and a ring sends 4/3 of it."""

    def reduce(comm):
        for _ in range(50):
            comm.allreduce(memoryview(bytes(40_000)))

    hosts = new_cluster(3).hosts
    job, sent = new_job(3, hosts=hosts), []
    for total in (1 << 10, 128 << 10):
        tuning.write(f"{file}{total}", {"ride_total": total}, {})
        before = hosts[0].bytes_sent()
        job.run(reduce, tuning=f"{file}{total}")
        sent.append((hosts[0].bytes_sent() - before) / (50 * 40_000))
    assert sent == pytest.approx([4 / 3, 2], abs=0.2)


def edited(**changes):
    return json.dumps({k: v for k, v in (json.loads(STORED) | changes).items() if v is not None})


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (None, "cannot be read: No such file"),
        ("", "is damaged"),
        (STORED[:70], "is damaged"),
        ("[" * 100_000, "is damaged"),
        ("[]", "is something else"),
        (STORED.replace("4096", "8192"), "do not match its checksum"),
        (edited(version=2), "has version 2, but this commlib reads 1"),
        (edited(thresholds=None), "has no thresholds"),
        (edited(thresholds={"shm_ride": "4096"}), "not a name with its bytes"),
        (edited(thresholds={"a=64,shm_ride": 64}), "not a name with its bytes"),
        (edited(thresholds={"shm_rid": 64}, checksum=None), "no threshold 'shm_rid'"),
        (edited(thresholds={"shm_ride": 100}, checksum=None), "multiple of 64 from 64 to 32768"),
        (edited(thresholds={"shm_step": 1 << 70}, checksum=None), "shm_step must be"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_file_is_named(file, text, words):
    if text is not None:
        file.write_text(text)
    with pytest.raises(ValueError, match=f"tuning.json.*{words}"):
        commlib.init(tuning=file)


@pytest.mark.parametrize("other", ["shm_ride=64", "the defaults"])
def test_ranks_with_different_files_are_told_so(new_job, file, other):
    file.write_text(STORED)
    tuning.write(f"{file}.other", {"shm_ride": 64}, {})
    theirs = None if other == "the defaults" else f"{file}.other"

    def start(rank):
        with pytest.raises(MismatchError, match="COMMLIB_TUNING") as caught:
            commlib.init(tuning=theirs if rank == 2 else file)
        return set(map(str.strip, str(caught.value).splitlines()[1:]))

    lines = {"ranks 0-1  ring_cell=16384,shm_ride=4096", f"rank 2  {other}"}
    assert new_job(3).run(start, connect=False) == [lines] * 3


def test_the_others_do_not_wait_for_a_rank_whose_file_is_missing(new_job, file):
    file.write_text(STORED)

    def start(rank):
        began = time.monotonic()
        with pytest.raises(ValueError if rank else CommError, match="gone" if rank else "rank 1"):
            commlib.init(tuning=f"{file}.gone" if rank else file, timeout=100)
        assert time.monotonic() - began < 100

    new_job(2).run(start, connect=False)


def test_a_huge_file_is_refused(tmp_path):
    path = tmp_path / "tuning.json"
    path.write_text('{"format": "commlib tuning", "version": 1, "thresholds": {}}' + " " * 2**20)
    with pytest.raises(ValueError, match="larger than the limit of 1 MiB"):
        commlib.init(tuning=path)
