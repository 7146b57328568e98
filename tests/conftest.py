"""Fixtures for tests of several ranks. The harness is imported only by the tests that use it."""

import contextlib
import functools
import os
import signal
from pathlib import Path

import pytest


def pytest_addoption(parser):
    parser.addoption(
        "--sanitize",
        choices=["address", "thread"],
        help="build the core with this sanitizer for tests/core",
    )


def pytest_sessionstart():
    # Ranks may share a GPU, most of which these frameworks would take as soon as they start.
    os.environ.update(XLA_PYTHON_CLIENT_PREALLOCATE="false", TF_FORCE_GPU_ALLOW_GROWTH="true")
    # An idle OpenMP thread would spin for 200 ms, on a CPU that other ranks and tests need.
    os.environ.update(KMP_BLOCKTIME="0", GOMP_SPINCOUNT="0")
    # Ray would give its workers so low a priority that other tests starve them.
    os.environ["RAY_worker_niceness"] = "0"  # noqa: SIM112
    folders = [str(Path(__file__).with_name("fast_imports")), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
    # A background job or nohup ignores these, and the processes under test would inherit that.
    # A handler that does nothing has the same effect here, and is not inherited.
    for number in (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP):
        if signal.getsignal(number) is signal.SIG_IGN:
            signal.signal(number, lambda *_: None)


def pytest_collection_modifyitems(config, items):
    """Only the tests marked `borrowable` run over the external back ends."""

    def is_wanted(item):
        marks = {mark.name for mark in item.iter_markers()}
        return "borrowed" not in marks or "borrowable" in marks

    items[:] = filter(is_wanted, items)


_EXTERNAL_BACKENDS = [
    pytest.param(name, marks=pytest.mark.borrowed) for name in ("gloo", "openmpi", "mpich")
]


@pytest.fixture(scope="module", params=["shm", "tcp", "mixed", "ucx", *_EXTERNAL_BACKENDS])
def transport(request):
    """In "mixed" the ranks are on two hosts, and use shared memory within each."""
    from harness import require

    require(request.param)
    return request.param


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    from harness import Pool

    pool = Pool(tmp_path_factory)
    yield pool
    pool.stop()


@pytest.fixture(scope="module")
def on_ranks(pool, transport):
    """`@on_ranks(3)` runs a function of `comm` on three ranks, which later tests use again."""
    return functools.partial(pool.on_ranks, transport)


@pytest.fixture
def new_job(tmp_path_factory):
    """`new_job(size, transport)` starts ranks for this test alone, which it is free to break.

    With `hosts`, each rank runs on its entry there, a host from `new_cluster`.
    """
    from harness import Job

    jobs = []

    def start(size, transport="shm", hosts=None):
        jobs.append(Job(size, tmp_path_factory.mktemp("job"), transport, hosts))
        return jobs[-1]

    yield start
    for job in jobs:
        job.stop()


@pytest.fixture
def spawn(tmp_path):
    """Starts commands in a folder of the test's own, and ends what is left of them."""
    from spawning import Spawner

    with Spawner(tmp_path) as spawner:
        yield spawner


@pytest.fixture
def new_cluster():
    """`new_cluster(size)` makes hosts in network namespaces, for this test alone."""
    from tools import cluster

    if problem := cluster.problem():
        pytest.skip(problem)
    with contextlib.ExitStack() as stack:
        yield lambda size, **options: stack.enter_context(cluster.Cluster(size, **options))


@pytest.fixture(scope="session")
def ssh_cluster():
    """Three hosts, and the servers through which they log in to each other on ports 22 and 2222."""
    from tools import cluster, sshd

    if problem := sshd.problem():
        pytest.skip(problem)
    with cluster.Cluster(3) as hosts, sshd.Servers(hosts.hosts, (22, 2222)) as servers:
        yield hosts, servers
