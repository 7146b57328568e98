"""Rendezvous through a store, with threads for ranks. tests/torch_distributed uses real stores."""

import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from commlib.errors import CommError, CommTimeoutError
from commlib.rendezvous import from_store, schedulers
from commlib.rendezvous import store as store_module
from commlib.rendezvous.secret import job_key
from commlib.settings import Settings


class Store(dict):
    set = dict.__setitem__
    get = dict.__getitem__

    def check(self, keys):
        return all(key in self for key in keys)

    def delete_key(self, key):
        del self[key]


@pytest.fixture(autouse=True)
def _no_launcher(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    monkeypatch.delenv("COMMLIB_LAUNCHER", raising=False)


def join_ranks(store, ranks=(0, 1, 2), late=None, secrets=(None,) * 3, timeout=20.0, **settings):
    """Return each rank's rendezvous, or its error."""

    def join(rank):
        time.sleep(0.1 * (rank == late))
        own = Settings(timeout=timeout, secret=secrets[rank], **settings)
        try:
            group = from_store(store, rank, 3, own)
            assert group.allgather(b"x" * rank) == [b"", b"x", b"xx"]
        except CommError as error:
            return error
        return group

    with ThreadPoolExecutor(len(ranks)) as threads:
        return list(threads.map(join, ranks))


def test_each_init_has_a_secret_of_its_own_whoever_is_late():
    store, secrets = Store(), set()
    for late in (0, 2, 0):
        groups = join_ranks(store, late=late)
        assert [(g.rank, g.address) for g in groups] == [(r, "127.0.0.1") for r in range(3)]
        assert len({group.secret for group in groups}) == 1
        secrets.add(groups[0].secret)
    assert len(secrets) == 3


@pytest.mark.parametrize("absent", [0, 2])
def test_a_missing_rank_is_named_and_a_later_init_works(absent, caplog):
    store = Store()
    join_ranks(store)
    for error in join_ranks(store, [rank for rank in range(3) if rank != absent], timeout=3.0):
        assert isinstance(error, CommTimeoutError)
        assert error.ranks == [absent]
    assert f"in init for rank {absent}" in caplog.text
    assert len({group.secret for group in join_ranks(store, late=0)}) == 1


class Watched(Store):
    """It keeps all that was ever written."""

    def __init__(self):
        self.history = {}

    def set(self, key, value):
        self.history[key] = self[key] = value


@pytest.mark.parametrize("secret", [None, "hunter2"])
def test_no_secret_enters_the_store(secret):
    store = Watched()
    [derived] = {group.secret for group in join_ranks(store, secrets=[secret] * 3)}
    written = b"".join(key.encode() + value for key, value in store.history.items())
    for hidden in (derived, job_key(Settings(secret=secret))):
        assert hidden not in written
        assert hidden.hex().encode() not in written


def test_every_rank_is_told_at_once_who_has_another_secret():
    errors = list(map(str, join_ranks(Store(), secrets=[None, "hunter2", None], timeout=600)))
    assert all(error.startswith("wrong secret: that of rank 1 is not rank 0's") for error in errors)
    assert re.search(
        r"rank 0's host, for each other HOST: scp -p (\S+/commlib/key) HOST:\1$", errors[0]
    )
    assert errors[1].endswith("the same COMMLIB_SECRET, or none.")


@pytest.mark.parametrize(
    ("keys", "tasks", "turns"), [("aaa", {0, 1, 2}, 0), ("aba", {0, 1}, 0), ("aba", {0, 1, 2}, 3)]
)
def test_only_tasks_whose_keys_differ_turn_to_their_launcher(monkeypatch, keys, tasks, turns):
    store, own, timeouts = Store(), threading.local(), []

    def join_tasks(settings):
        timeouts.append(settings.timeout)
        raise CommError("the launcher is out of reach")

    def join(rank):
        own.key = keys[rank].encode()
        return from_store(store, rank, 3, Settings())

    monkeypatch.setattr(store_module, "job_key", lambda _: own.key)
    monkeypatch.setattr(schedulers, "is_task", lambda rank, _: rank in tasks)
    monkeypatch.setattr(schedulers, "join_tasks", join_tasks)
    with ThreadPoolExecutor(3) as threads:
        errors = [each.exception() for each in [threads.submit(join, r) for r in range(3)]]
    assert timeouts == [60] * turns
    assert ["scp -p" in str(error) for error in errors] == ["b" in keys] * 3


@pytest.mark.parametrize(
    ("more", "expected"),
    [
        ({}, True),
        ({"TORCHELASTIC_RUN_ID": "none"}, False),
        ({"SLURM_STEP_NUM_TASKS": "4"}, False),
        ({"SLURM_PROCID": "0"}, False),
        ({"PMI_RANK": "1", "PMI_SIZE": "4"}, False),
    ],
)
def test_a_rank_is_a_task_only_if_the_innermost_launcher_agrees(monkeypatch, more, expected):
    for name, value in ({"SLURM_PROCID": "1", "SLURM_STEP_NUM_TASKS": "2"} | more).items():
        monkeypatch.setenv(name, value)
    assert schedulers.is_task(1, 2) == expected


CHANGES = {
    "altered": lambda value, **_: value[:-33] + bytes([value[-33] ^ 1]) + value[-32:],
    "cut": lambda value, **_: value[:20],
    "from the round before": lambda store, key, **_: store.history[key.replace("/2/", "/1/")],
    "from an earlier init": lambda earlier, key, **_: earlier[key.split("/", 2)[2]],
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("writer", ["1", "all"])
def test_no_rank_accepts_a_value_that_was_changed_in_the_store(writer, change, monkeypatch):
    monkeypatch.setattr(store_module, "_SECONDS_FOR_READERS", 0.05)
    join_ranks(first := Watched())
    earlier = {key.split("/", 2)[-1]: value for key, value in first.history.items()}

    class Changing(Watched):
        def set(self, key, value):
            if key.endswith(f"/2/{writer}"):  # The round of the test's own allgather.
                value = CHANGES[change](value=value, key=key, store=self, earlier=earlier)
            super().set(key, value)

    for error in join_ranks(Changing())[writer == "all" :]:
        assert "was altered in PyTorch's store" in str(error)


def test_a_recorded_init_cannot_stand_in_for_rank_0():
    join_ranks(recorded := Watched())
    for error in join_ranks(Store(recorded.history), ranks=[1, 2], timeout=0.3):
        assert isinstance(error, CommTimeoutError)


def test_the_ranks_of_two_torchrun_jobs_with_one_key_do_not_join():
    def join(run_ids):
        store, settings = Store(), Settings(timeout=20.0)
        with ThreadPoolExecutor(3) as threads:
            return [
                threads.submit(from_store, store, rank, 3, settings, run_id)
                for rank, run_id in enumerate(run_ids)
            ]

    for rank in join(["first", "second", "first"]):
        with pytest.raises(CommError, match=r"RUN_ID .*2 of 'first'; rank 1 of 'second'"):
            rank.result()
    assert len({rank.result().secret for rank in join(["first", None, "first"])}) == 1


def test_a_store_that_fails_is_a_comm_error():
    class Gone(Store):
        def check(self, keys):
            raise RuntimeError("Connection reset by peer")

    for error in join_ranks(Gone()):
        assert str(error) == "the store failed during init: Connection reset by peer"
