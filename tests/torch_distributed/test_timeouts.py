"""A group's timeout can be changed, and a call can have its own."""

import time
import warnings
from contextlib import contextmanager
from datetime import timedelta

import pytest

from commlib.errors import CommError, CommTimeoutError, StillPendingError

torch = pytest.importorskip("torch")
dist = torch.distributed
c10d = dist.distributed_c10d

SHORT = timedelta(seconds=0.1)
LONG = timedelta(minutes=10)


@contextmanager
def new_group(timeout=None):
    group = dist.new_group()
    if timeout:
        group.set_timeout(timeout)
    yield group
    dist.barrier()
    dist.destroy_process_group(group)


def be_late(rank):
    dist.barrier()
    time.sleep(4 * SHORT.total_seconds() * rank)


SETTERS = {
    "set_timeout": lambda group, timeout: group.set_timeout(timeout),
    "_set_pg_timeout": lambda group, timeout: c10d._set_pg_timeout(timeout, group),
}


@pytest.mark.parametrize("setter", SETTERS)
def test_a_groups_timeout_is_made_longer_and_shorter(on_two, setter):
    @on_two
    def _(rank):
        with new_group(SHORT) as group, warnings.catch_warnings():
            warnings.filterwarnings("error", "Set timeout is now only supported")
            SETTERS[setter](group, LONG)
            assert group._get_backend(torch.device("cpu")).options._timeout == LONG
            be_late(rank)
            dist.all_reduce(torch.ones(1), group=group)
            SETTERS[setter](group, SHORT)
            if rank == 0:
                with pytest.raises(CommTimeoutError, match=r"after 0\.1 s") as caught:
                    dist.all_reduce(torch.ones(1), group=group)
                assert caught.value.ranks == [1]
            with pytest.raises(ValueError, match="must be positive"):
                group.set_timeout(timedelta())


def with_options(group, timeout):
    options = dist.BroadcastOptions()
    options.timeout, options.asyncOp = timeout, False
    group.broadcast([torch.ones(1)], options).wait()


CALLS = {
    "options": with_options,
    "keyword": lambda group, timeout: group.allreduce(torch.ones(1), timeout=timeout).wait(),
    "barrier": lambda group, timeout: group.barrier(timeout).wait(),
    "monitored_barrier": lambda group, timeout: group.monitored_barrier(timeout),
}


@pytest.mark.parametrize("call", CALLS)
def test_a_calls_timeout_takes_the_place_of_the_groups(on_two, call):
    @on_two
    def _(rank):
        with new_group(SHORT) as group:
            be_late(rank)
            CALLS[call](group, LONG)
            dist.barrier()
            if rank == 0:
                with pytest.raises(CommTimeoutError, match=r"after 0\.1 s"):
                    dist.barrier(group)
        with new_group() as group:
            if rank == 0:
                with pytest.raises(CommTimeoutError) as caught:
                    CALLS[call](group, SHORT)
                assert isinstance(caught.value, StillPendingError) == (call == "monitored_barrier")


def test_the_timeout_of_a_message_counts_from_the_wait_as_on_gloo(on_two):
    @on_two
    def _(rank):
        with new_group(SHORT) as group:
            x = torch.full([100_000], rank)
            if rank == 0:
                works = [dist.irecv(x, 1, group), dist.isend(x.clone(), 1, group)]
            be_late(rank)
            if rank == 1:
                group.set_timeout(LONG)
                works = [dist.isend(x, 0, group), dist.irecv(x.clone(), 0, group)]
            for work in works:
                work.wait(LONG)
            assert x.eq(1).all()
            dist.barrier()
            if rank == 0:
                with pytest.raises(CommTimeoutError, match="group is broken") as caught:
                    dist.irecv(x, group=group).wait()
                assert (type(caught.value), caught.value.ranks) == (CommTimeoutError, [1])
                with pytest.raises(CommError):
                    dist.barrier(group)
        with new_group(SHORT) as group:
            if rank == 0:
                with pytest.raises(CommTimeoutError, match=r"after 0\.1 s waiting for rank 1"):
                    dist.recv(x, 1, group)
