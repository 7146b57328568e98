"""What the core's connections show to the network, and what tampering with them does."""

import ctypes
import os
import resource
import subprocess
import sys
import time

import numpy as np
import pytest
from capture import Capture
from harness import assert_same, assert_works, check_every_collective, sample
from surviving import keep_reducing
from tampering import CHANGES, Relay

import commlib
from commlib import ExcludedError, MismatchError, PeerLostError

PORTS = range(20000, 20008)
RELAYED = {"ports": PORTS, "interface": "eth0", "heartbeat_timeout": 8, "timeout": 60}
MESSAGE = sample(2000, "uint8")
# A record adds 22 bytes to its contents.
HEARTBEAT_RECORD, DIAL_RECORD, DECISION_RECORD = 32 + 22, 24 + 22, 1 + 22
FAILED_LINK = r"between rank {} on host{} and rank {} on host{} failed authentication"
thorough = pytest.mark.thorough


def share_connections(comm):
    """Return a group of all ranks that has no connections of its own."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (100, 100))
    comm.crowd = [comm.split(0) for _ in range(30)]
    before = len(os.listdir("/proc/self/fd"))
    group = comm.split(0)
    assert_works(group)
    assert len(os.listdir("/proc/self/fd")) <= before
    return group


@pytest.mark.parametrize("encryption", ["auto", "off"])
def test_tensors_show_on_the_network_only_with_encryption_off(new_job, new_cluster, encryption):
    cluster = new_cluster(2)
    job = new_job(2, hosts=cluster.hosts)
    small, striped, shared = (sample(size, "uint8", size) for size in (100, 1 << 20, 5000))

    def work(comm):
        for group, x in [(comm, small), (comm, striped), (share_connections(comm), shared)]:
            assert_same(group.broadcast(x * (comm.rank == 0), root=0), x)

    with Capture(cluster) as capture:
        job.run(work, encryption=encryption, streams=2, log_level="info")
    for marker in (small[-32:], striped[1000:1032], striped[-32:], shared[-32:]):
        assert bool(capture.shows(marker.tobytes())) == (encryption == "off")
    logged = "in clear" if encryption == "off" else "encrypted and authenticated by TLS 1.3"
    assert f"data: commlib's TCP, {logged}" in job.stderr(0)


def test_every_call_works_between_hosts(new_job, new_cluster):
    hosts = new_cluster(2).hosts

    @new_job(3, hosts=[*hosts, hosts[0]]).run
    def _(comm):
        for group in (comm, share_connections(comm)):
            # Around a record, and more than a socket takes at once.
            for count in (1, 4088, 4097, 2_000_003):
                check_every_collective(group, count, "int32", blocking=count != 4097)


@pytest.mark.parametrize("kind", ["data", "shared"])
def test_a_finished_send_arrives_with_no_further_call(new_job, new_cluster, kind):
    """On a slow link the socket is full, so the last records have had to wait for room."""
    job = new_job(2, hosts=new_cluster(2, megabits=200).hosts)
    x = sample(5_000_001, "uint8")
    job.run(
        lambda comm: setattr(comm, "used", share_connections(comm) if kind == "shared" else comm)
    )
    for finish in (lambda comm: None, lambda comm: [comm.used.close(), comm.close()]):
        job.start(lambda comm, finish=finish: [comm.used.send(x, 1), finish(comm)], [0])
        job.start(lambda comm: assert_same(comm.used.recv(np.empty_like(x), 0), x), [1])
        job.results()


def test_ranks_that_disagree_on_encryption_are_named(new_job):
    def join(rank):
        with pytest.raises(MismatchError) as caught:
            commlib.init(encryption="off" if rank == 1 else None)
        return " ".join(str(caught.value).split())

    for message in new_job(3).run(join, connect=False):
        assert "disagree on the encryption (COMMLIB_ENCRYPTION)" in message
        assert "rank 1 off" in message
        assert "ranks 0, 2 auto" in message


ODD_CONFIGURATION = """
openssl_conf = start
[start]
ssl_conf = tls
alg_section = algorithms
[algorithms]
default_properties = {properties}
[tls]
system_default = defaults
[defaults]
MaxProtocol = TLSv1.2
Ciphersuites = TLS_AES_256_GCM_SHA384
Groups = P-521
CipherString = DEFAULT:@SECLEVEL=5
RecordPadding = 16384
Options = MiddleboxCompat
"""
# Three threads are ranks, so that nothing but the core uses OpenSSL.
THREE_RANKS = """
import threading
from concurrent.futures import ThreadPoolExecutor
from commlib import _core

barrier, board = threading.Barrier(3, timeout=60), {}

def join(rank):
    def allgather(mine):
        board[rank] = mine
        barrier.wait()
        gathered = [board[each] for each in range(3)]
        barrier.wait()
        return gathered

    return _core.Communicator(_core.create(
        rank=rank, size=3, allgather=allgather, secret=b"s", address="127.0.0.1", transport="tcp",
        kernel="auto", host_id="", timeout=30, stall_warning=30, heartbeat_timeout=30,
        first_port=0, last_port=0, streams=0,
    ))

print([comm.rank for comm in list(ThreadPoolExecutor(3).map(join, range(3)))])
"""


@pytest.mark.parametrize("properties", ["provider=default", "provider=absent"])
def test_a_sites_openssl_configuration_changes_nothing(tmp_path, properties):
    (tmp_path / "openssl.cnf").write_text(ODD_CONFIGURATION.format(properties=properties))
    env = os.environ | {"OPENSSL_CONF": str(tmp_path / "openssl.cnf")}
    command = [sys.executable, "-c", THREE_RANKS]
    assert subprocess.check_output(command, env=env, text=True, timeout=120) == "[0, 1, 2]\n"


def test_a_rank_may_fork_and_exit_while_its_threads_encrypt(new_job, new_cluster):
    job = new_job(2, hosts=new_cluster(2).hosts)

    def start_calls(comm):
        comm.requests = [comm.iallreduce(np.ones(1 << 20, np.int32)) for _ in range(20)]

    def fork_and_exit(comm):
        for _ in range(5):
            if not (child := os.fork()):
                os.environ.update(RANK="0", WORLD_SIZE="1")
                os._exit(commlib.init().size)
            assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 1
        start_calls(comm)
        ctypes.CDLL(None).exit(7)

    def outlive(comm):
        with pytest.raises(PeerLostError, match="rank 0 died"):
            keep_reducing(comm, 1 << 20)

    job.run(start_calls)
    job.start(fork_and_exit, [0])
    job.start(outlive, [1])
    job.results([1])
    with pytest.raises(AssertionError, match="rank 0 ended with status 7"):
        job.results([0])


@pytest.fixture
def relayed(new_job, new_cluster):
    """`relayed(hosts)` gives a job whose ranks are on those of a relay's hosts, and the relay."""
    relay = Relay(new_cluster(2), new_cluster(2))

    def start(hosts):
        job = new_job(len(hosts), hosts=[relay.hosts[host] for host in hosts])
        port = job.run(lambda _: int(os.environ["MASTER_PORT"]), connect=False)[0]
        relay.start([port, *PORTS])
        return job, relay

    yield start
    relay.stop()


def is_hello(index, size):
    return index == 0 and size > 100  # not an alert


def wait_for_error(comm):
    """Rank 0 sends one message to rank 1. Nothing follows it, so nothing else can show a gap."""
    group = comm.used
    with pytest.raises(PeerLostError) as caught:  # noqa: PT012
        if comm.rank == 0:
            group.send(MESSAGE, 1)
        if comm.rank == 1:
            assert_same(group.recv(np.empty_like(MESSAGE), 0), MESSAGE)
        group.recv(np.empty_like(MESSAGE), 0 if comm.rank else 1)
    return caught.value


QUICK_CASES = {("data", "altered"), ("data", "dropped"), ("shared", "replayed")}
QUICK_CASES |= {("control", "injected"), ("control", "lengthened")}


@pytest.mark.parametrize(
    ("kind", "change"),
    [
        pytest.param(kind, change, marks=() if (kind, change) in QUICK_CASES else thorough)
        for kind in ("data", "shared", "control")
        for change in CHANGES
    ],
)
def test_tampering_is_an_error_that_names_the_link(relayed, kind, change):
    job, relay = relayed([0, 1, 0])

    def prepare(comm):
        comm.used = share_connections(comm) if kind == "shared" else comm
        comm.used.alltoall(np.zeros(3))

    job.run(prepare, **RELAYED)
    if kind == "control":
        relay.arm(CHANGES[change], lambda _, size: size == HEARTBEAT_RECORD)
    else:
        relay.arm(CHANGES[change], lambda _, size: 0 < size - MESSAGE.size < 200)
    errors = job.run(wait_for_error, **RELAYED)
    assert relay.changed == 1
    # A control connection may be that of either rank of host0.
    links = [(0, 0, 1, 1), *[(1, 1, 2, 0)] * (kind == "control")]
    assert any(all(FAILED_LINK.format(*link) in str(e) for e in errors) for link in links), errors
    if kind != "control":
        assert [error.ranks for error in errors] == [[1], [0], [0, 1]]


@pytest.mark.parametrize("change", ["lengthened", pytest.param("dropped", marks=thorough)])
def test_tampering_with_the_last_message_before_a_close_is_named(relayed, change):
    job, relay = relayed([0, 1])
    job.run(assert_works, **RELAYED)
    relay.arm(CHANGES[change], lambda _, size: 0 < size - MESSAGE.size < 200)
    job.start(lambda comm: [comm.send(MESSAGE, 1), comm.close()], [0], **RELAYED)
    job.results([0])

    def receive(comm):
        with pytest.raises(PeerLostError, match=FAILED_LINK.format(0, 0, 1, 1)):
            comm.recv(np.empty_like(MESSAGE), 0)

    job.start(receive, [1], **RELAYED)
    job.results([1])


@pytest.mark.parametrize(
    ("wanted", "times"),
    [
        pytest.param(is_hello, 1000, id="every hello"),
        pytest.param(lambda _, size: size == DIAL_RECORD, 1, id="the dial"),
        pytest.param(lambda _, size: size == DECISION_RECORD, 1, id="the decision", marks=thorough),
    ],
)
def test_tampering_with_a_handshake_is_named(relayed, wanted, times):
    job, relay = relayed([0, 1])
    job.run(assert_works, **RELAYED)
    relay.arm(CHANGES["altered"], wanted, times)

    def connect_again(comm):
        with pytest.raises(PeerLostError, match=FAILED_LINK.format(0, 0, 1, 1)):  # noqa: PT012
            # A dial of the calls before may still be under way, and then this call raises.
            comm.set_streams(2)
            # If both dial at once, the connection that was not altered may serve the first call.
            for _ in range(100):
                assert (comm.allreduce(np.ones(1 << 18)) == 2).all()
                time.sleep(0.05)

    job.run(connect_again, **RELAYED)


def test_one_altered_hello_is_tried_again(relayed):
    job, relay = relayed([0, 1])
    relay.arm(CHANGES["altered"], is_hello)
    job.run(assert_works, **RELAYED)
    assert relay.changed == 1


@thorough
def test_a_shrink_drops_one_end_of_a_tampered_link(relayed):
    job, relay = relayed([0, 1, 0])
    job.run(lambda comm: setattr(comm, "used", comm), **RELAYED)
    relay.arm(CHANGES["altered"], lambda _, size: 0 < size - MESSAGE.size < 200)

    def recover(comm):
        wait_for_error(comm)
        try:
            with comm.shrink() as survivors:
                assert_works(survivors)
                return survivors.members
        except ExcludedError:
            return "excluded"

    assert job.run(recover, **RELAYED) == [(0, 2), "excluded", (0, 2)]
