"""`commlib bench` between hosts in network namespaces, whose workers have a relay each."""

import pytest
from capture import Capture
from mpi_job import mpi_prefix
from spawning import COMMLIB, DEADLINE
from ssh_jobs import SshCluster

from commlib._rpc.keys import KeyPair
from commlib.bench import relay


@pytest.mark.parametrize(
    "peer",
    [None, *(pytest.param(each, marks=pytest.mark.thorough) for each in ("openmpi", "mpich"))],
)
def test_a_capture_shows_none_of_the_harness_s_messages(ssh_cluster, spawn, peer):
    cluster, servers = ssh_cluster
    options = [
        "-H",
        "host0,host1",
        "--sizes=8",
        "--rounds=1",
        "--seconds=0.002",
        "--buffers=reused",
    ]
    options += [f"--peer={peer}={mpi_prefix(peer)}"] if peer else []
    with Capture(cluster) as capture:
        job = SshCluster(cluster, servers, spawn).start([*COMMLIB, "bench", "allreduce", *options])
        assert job.wait(DEADLINE) == 0, job.err
    assert {None: "commlib", "openmpi": "Open MPI", "mpich": "MPICH"}[peer] in job.out
    capture.assert_hidden(message="bench.worker.protocol.Worker")
    if peer:  # An MPI launcher forwards its ranks' output in clear.
        assert capture.shows(relay.ANNOUNCEMENT)


def test_only_a_key_that_a_worker_has_printed_counts(tmp_path):
    harness, worker, outsider = KeyPair(), KeyPair(), KeyPair()
    output = tmp_path / "output"
    output.write_text(f"[1] {relay.ANNOUNCEMENT}{worker.public.hex()}\n")
    assert relay.find_key(harness, output, worker.public.hex()) == worker.shared_key(harness.public)
    assert relay.find_key(harness, output, outsider.public.hex()) is None
    with pytest.raises(ConnectionError):
        relay.find_key(harness, output, "")
