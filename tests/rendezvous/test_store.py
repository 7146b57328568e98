"""Rendezvous through a store, with threads for ranks. tests/torch_distributed uses real stores."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from commlib.errors import CommError, CommTimeoutError
from commlib.rendezvous import from_store
from commlib.settings import Settings


class Store(dict):
    set = dict.__setitem__
    get = dict.__getitem__

    def check(self, keys):
        return all(key in self for key in keys)

    def delete_key(self, key):
        del self[key]


@pytest.fixture(autouse=True)
def _no_launcher(monkeypatch):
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
    assert not any(b"salt" in value for value in store.values())


@pytest.mark.parametrize("absent", [0, 2])
def test_a_missing_rank_is_named_and_a_later_init_works(absent, caplog):
    store = Store()
    join_ranks(store)
    for error in join_ranks(store, [rank for rank in range(3) if rank != absent], timeout=3.0):
        assert isinstance(error, CommTimeoutError)
        assert error.ranks == [absent]
    assert f"in init for rank {absent}" in caplog.text
    assert len({group.secret for group in join_ranks(store, late=0)}) == 1


def test_a_secret_that_is_set_never_enters_the_store_and_must_agree():
    written = []

    class Watched(Store):
        def set(self, key, value):
            written.append(value)
            self[key] = value

    assert len({group.secret for group in join_ranks(Watched(), secrets=["hunter2"] * 3)}) == 1
    assert not any(b"hunter2" in value for value in written)
    for error in join_ranks(Store(), secrets=["hunter2", None, "hunter2"]):
        assert "wrong secret: that of rank 1 " in str(error)


def test_a_store_that_fails_is_a_comm_error():
    class Gone(Store):
        def check(self, keys):
            raise RuntimeError("Connection reset by peer")

    for error in join_ranks(Gone()):
        assert str(error) == "the store failed during init: Connection reset by peer"
