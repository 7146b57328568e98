"""The network plugin's table, driven between namespaces by NCCL's documented rules."""

import os
import select
import socket
import threading
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import gpu_arrays as gpu
import nccl_net as net
import numpy as np
import pytest
from capture import Capture
from harness import assert_same, sample, wait_until

import commlib

MARKER = b"a gradient that nobody else may read"
CORRUPTED = r"from rank 0 \(host0\) to rank 1 \(host1\) carried bytes that were altered"


@pytest.fixture
def new_pair(double_machine, new_cluster):
    """Makes a job of two hosts. Rank 0 is the one that sends."""

    def new(**options):
        cluster = new_cluster(2, **options)
        job = double_machine.new_job(2, hosts=cluster.hosts)
        job.run(lambda _: os.environ.update(NCCL_NET="commlib"), connect=False)
        job.cluster = cluster
        return job

    return new


def transfer(comm, end, size=100_000):
    expected = sample(size, "uint8", size)
    if comm.rank == 0:
        assert net.wait(net.isend(end, expected)) == size
    else:
        got = np.zeros_like(expected)
        assert net.wait(net.irecv(end, got)) == size
        assert_same(got, expected)


def close(comm, end):
    net.call("closeRecv" if comm.rank else "closeSend", end)


def resources():
    threads = [path.read_text().strip() for path in Path("/proc/self/task").glob("*/comm")]
    ours = [
        name for name in threads if name in ("commlib-stream", "commlib-accept", "commlib-idle")
    ]
    return len(os.listdir("/proc/self/fd")), ours


def test_the_table_describes_one_device_for_host_memory(new_pair):
    @new_pair().run
    def _(comm):
        assert net.table().name == b"commlib"
        net.call("devices", count := net.c_int())
        net.call("getProperties", 0, found := net.Properties())
        assert (count.value, found.ptrSupport, found.maxRecvs) == (1, net.HOST_MEMORY, 1)
        assert found.speed > 0
        assert found.maxComms > 1000
        assert found.pciPath is None
        end, x = net.connect(comm), np.zeros(8)
        with pytest.raises(net.NetError, match="host memory"):
            net.register(end, x, net.CUDA_MEMORY)
        if comm.rank:
            with pytest.raises(net.NetError, match="no grouped receives") as error:
                net.irecv(end, x, x)
            assert error.value.result == net.INTERNAL_ERROR
            assert net._make("iflush", end, 0, None, None, None) is None


@pytest.mark.parametrize(("streams", "ipv6"), [(1, False), (3, True), (16, False)])
def test_messages_arrive_in_order_in_larger_receives(new_pair, streams, ipv6):
    sizes = [0, 1, 8, 16376, 16377, 65535, 65536, 65537, 0, 98305, 5, 524_289, 3_000_001, 7]
    sizes += np.random.default_rng(0).integers(0, 200_000, net.MAX_REQUESTS - len(sizes)).tolist()

    def run(comm):
        comm.barrier()
        before = resources()
        end = net.connect(comm)
        assert f"is encrypted; streams: {streams}" in net.notes[-1]
        for turn in range(3):
            sent = [sample(size, "uint8", size, turn) for size in sizes]
            buffers = [np.full(size + 1000, 0xAA, "uint8") for size in sizes] if comm.rank else sent
            post = net.irecv if comm.rank else net.isend
            # Either end may be the first to post.
            if comm.rank == turn:
                comm.barrier()
            requests = [post(end, each, tag=tag) for tag, each in enumerate(buffers)]
            assert all(requests)
            assert post(end, buffers[0]) is None
            if comm.rank != turn and turn < 2:
                comm.barrier()
            assert [net.wait(each) for each in requests] == sizes
            for got, expected in zip(buffers, sent, strict=True):
                assert_same(got[: expected.size], expected)
                assert (got[expected.size :] == 0xAA).all()
        close(comm, end)
        wait_until(lambda: resources() == before, 10)

    new_pair(ipv6=ipv6).run(run, streams=streams)


def test_no_call_waits_for_the_peer(new_pair):
    @new_pair().run
    def _(comm):
        listener, handle = net.listen()
        assert net.try_accept(listener) is None
        handles = comm.allgather(np.frombuffer(handle, "uint8")).reshape(2, -1)
        # Both connect before either accepts, as in a ring.
        sender = net.until(net.try_connect, handles[1 - comm.rank].tobytes())
        receiver = net.until(net.try_accept, listener)
        assert net.try_accept(listener) is None
        x, got = np.full(64 << 20, comm.rank, "uint8"), np.empty(64 << 20, "uint8")
        sending = net.isend(sender, x)
        assert net.test(sending) is None
        comm.barrier()
        requests = {sending, net.irecv(receiver, got)}
        while requests := {each for each in requests if net.test(each) is None}:
            time.sleep(1e-3)
        assert (got == 1 - comm.rank).all()


@pytest.mark.parametrize("encryption", ["auto", "off"])
def test_a_capture_shows_the_ports_the_streams_and_no_data(new_pair, encryption):
    job, ports = new_pair(), range(21000, 21002)
    tensor = np.frombuffer(MARKER * 30_000, "uint8")

    def run(comm):
        got = np.empty_like(tensor)
        for end in [net.connect(comm) for _ in range(2)]:
            net.wait(net.irecv(end, got) if comm.rank else net.isend(end, tensor))
            assert not comm.rank or got.tobytes() == tensor.tobytes()

    with Capture(job.cluster) as capture:
        job.run(run, encryption=encryption, streams=3, ports=ports)
    assert bool(capture.shows(MARKER)) == (encryption == "off")
    large = [each.flow for each in capture.streams if len(each.data) > tensor.size // 4]
    to_plugin = (job.hosts[1].address, ports[1])
    assert [(flow.destination, flow.destination_port) for flow in large] == [to_plugin] * 6


def test_it_listens_on_the_interface_and_says_when_the_ports_run_out(new_pair):
    job = new_pair()
    for number, host in enumerate(job.hosts):
        host.ip(f"address add 10.88.0.{number + 1}/24 dev eth0")

    def run(rank):
        with commlib.init(interface="10.88.0.0/24") as comm:
            listener, handle = net.listen()
            assert net.address_in(handle)[0] == f"10.88.0.{rank + 1}"
            net.call("closeListen", listener)
            transfer(comm, net.connect(comm))
        with commlib.init(ports="21000-21000"), pytest.raises(net.NetError, match="needs two"):
            net.listen()

    job.run(run, connect=False)


@pytest.mark.parametrize(("size", "tag", "words"), [(99, 0, "100 bytes .* of 99"), (100, 1, "tag")])
def test_a_message_that_does_not_match_its_receive_is_an_error(new_pair, size, tag, words):
    @new_pair().run
    def _(comm):
        end, x = net.connect(comm), np.full(100, 1 - comm.rank, "uint8")
        if comm.rank == 0:
            net.wait(net.isend(end, x))
            return
        with pytest.raises(net.NetError, match=words) as error:
            net.wait(net.irecv(end, x[:size], tag=tag))
        assert error.value.result == net.INVALID_USAGE
        assert not x.any()


def test_what_was_sent_before_a_close_arrives_and_then_both_ends_fail(new_pair):
    def run(comm):
        first, second = net.connect(comm), net.connect(comm)
        if comm.rank == 0:
            transfer(comm, first, 70_000)
        close(comm, second if comm.rank else first)
        comm.barrier()
        x = np.zeros(32 << 20, "uint8")
        if comm.rank:
            transfer(comm, first, 70_000)
        with pytest.raises(net.NetError, match=r"from rank 0 \(host0\) to rank 1") as error:
            net.wait(net.irecv(first, x) if comm.rank else net.isend(second, x))
        assert error.value.result == net.REMOTE_ERROR

    new_pair().run(run, streams=2)


def test_an_abort_may_free_memory_that_a_request_is_using(new_pair):
    def run(comm):
        for _ in range(5):
            end, x = net.connect(comm), np.empty(64 << 20, "uint8")  # which is unmapped when freed
            comm.barrier()
            request = net.irecv(end, x) if comm.rank else net.isend(end, x)
            with suppress(net.NetError):
                for _ in range(10):
                    assert net.test(request) is None
                    time.sleep(1e-3)
            net.call("deregMr", end, net.register(end, x))
            del x
            time.sleep(0.05)
            close(comm, end)

    new_pair(megabits=500).run(run, streams=2)


class Relay:
    """Stands between a sender and its listener, and passes on `change(bytes)` once it is set."""

    def __init__(self, own_address, change_answer=lambda data: data):
        self._change_answer = change_answer
        self._port = socket.create_server((own_address, 0))
        self.change, self.recorded = None, b""

    def __call__(self, handle):
        threading.Thread(target=self._serve, args=[net.address_in(handle)], daemon=True).start()
        return net.redirected(handle, *self._port.getsockname())

    def _serve(self, address):
        with self._port, self._port.accept()[0] as near, socket.create_connection(address) as far:
            while ready := select.select([near, far], [], [], 60)[0]:
                if not (data := ready[0].recv(1 << 16)):
                    return
                if ready[0] is near:
                    self.recorded += data
                    change, self.change = self.change, None
                    data = change(data) if change else data
                else:
                    data = self._change_answer(data)
                (far if ready[0] is near else near).sendall(data)


CHANGES = {
    "altered": lambda data: data[:100] + bytes([data[100] ^ 1]) + data[101:],
    "replayed": lambda data: data + data,
    "injected": lambda data: b"\x17\x03\x03\x00\x20" + bytes(32) + data,
    "cut short": lambda data: data[:-1],
    "made longer": lambda data: data[:3] + b"\x40\x00" + data[5:],
}


def test_changed_bytes_fail_the_request_and_never_reach_its_buffer(new_pair):
    job = new_pair()
    address = job.hosts[0].address

    @job.run
    def _(comm):
        for name, change in CHANGES.items():
            relay = Relay(address) if comm.rank == 0 else None
            end, x = net.connect(comm, relay), np.full(1000, 1 - comm.rank, "uint8")
            if relay:
                relay.change = change
                net.wait(net.isend(end, x))
            else:
                with pytest.raises(net.NetError, match=CORRUPTED) as error:  # noqa: PT012
                    if name == "replayed":
                        net.wait(net.irecv(end, first := np.empty_like(x)))
                        assert first.all()
                    net.wait(net.irecv(end, x), 20)
                assert error.value.result == net.SYSTEM_ERROR
                assert not x.any(), name
            comm.barrier()
            close(comm, end)


@pytest.mark.thorough
def test_a_confirmation_that_was_cut_short_ends_the_senders_wait(new_pair):
    job = new_pair()
    address = job.hosts[0].address

    @job.run
    def _(comm):
        handle = comm.broadcast(np.frombuffer(net.listen()[1], "uint8").copy(), root=1).tobytes()
        if comm.rank == 0:
            # The listener's only other answer is its part of the handshake, which is longer.
            handle = Relay(address, lambda data: data[:-1] if len(data) < 50 else data)(handle)
            with pytest.raises(net.NetError, match=r"from rank 0 \(host0\) to port .* altered"):
                net.until(net.try_connect, handle)
        comm.barrier()


def test_what_an_observer_sees_opens_no_connection(new_pair):
    job = new_pair()
    address = job.hosts[0].address

    @job.run
    def _(comm):
        relay = Relay(address) if comm.rank == 0 else None
        transfer(comm, net.connect(comm, relay), 100)
        listener, handle = net.listen()
        handle = comm.broadcast(np.frombuffer(handle, "uint8").copy(), root=1).tobytes()
        if relay:
            # The whole of an earlier stream, with the new listener's id in place of its own.
            with socket.create_connection(net.address_in(handle), 20) as replay:
                replay.sendall(handle[8:24] + relay.recorded[16:])
                with suppress(ConnectionResetError):
                    while replay.recv(4096):
                        continue
        comm.barrier()
        assert net.try_accept(listener) is None
        comm.barrier()
        ends = (
            net.until(net.try_accept, listener) if comm.rank else net.until(net.try_connect, handle)
        )
        transfer(comm, ends)


def test_a_process_of_another_job_cannot_connect(new_pair):
    job, other = new_pair(), new_pair()

    def listen(_):
        return net.listen()[1]

    handle = job.run(listen)[1]

    def connect(comm):
        with pytest.raises(net.NetError, match=r"shares none of its.*NCCL_NET=Socket"):
            net.try_connect(handle)
        with pytest.raises(net.NetError, match=r"uses another network.*NCCL_NET=Socket"):
            net.try_connect(bytes(net.HANDLE_SIZE))
        # Both ends now go by the same id, which is not secret, for different jobs.
        listener, own = net.listen()
        with commlib.init():
            newer = net.listen()[1]
            assert own[24:32] != newer[24:32]
            with pytest.raises(net.NetError, match="does not hold the job's key"):
                net.until(net.try_connect, relabelled(newer, own[24:32]))
        assert net.try_accept(listener) is None

    def relabelled(handle, job_id):
        """The sender uses the older job's key, and the receiver hears the newer job's id."""
        relay = Relay(net.address_in(handle)[0])
        relay.change = lambda data: data[:16] + handle[24:32] + data[24:]
        return relay(handle[:24] + job_id + handle[32:])

    other.run(connect)


def test_unproven_connections_are_limited_and_keep_no_peer_out(new_pair):
    @new_pair().run
    def _(comm):
        comm.barrier()
        before = resources()[0]
        listener, handle = net.listen() if comm.rank else (None, bytes(net.HANDLE_SIZE))
        handle = comm.broadcast(np.frombuffer(handle, "uint8").copy(), root=1).tobytes()
        with ExitStack() as idle:
            for number in range(600 * (comm.rank == 0)):
                stranger = idle.enter_context(socket.create_connection(net.address_in(handle), 20))
                stranger.sendall([b"", handle[8:32] + bytes(8), os.urandom(20)][number % 3])
            if comm.rank:
                end = net.until(net.try_accept, listener)
                assert 100 < resources()[0] - before <= 256 + 2
            else:
                end = net.until(net.try_connect, handle)
            transfer(comm, end)
            comm.barrier()


@pytest.mark.thorough
def test_an_unproven_connection_has_ten_seconds(new_pair):
    @new_pair().run
    def _(comm):
        with socket.create_connection(net.address_in(net.listen()[1]), 30) as stranger:
            start = time.monotonic()
            assert stranger.recv(1) == b""
            assert time.monotonic() - start > 9


def test_the_ends_use_a_job_that_they_share_also_after_it_has_closed(new_pair):
    def run(rank):
        with commlib.init() as comm:
            # Rank 1 has a newer job, of its own.
            os.environ.update(RANK="0", WORLD_SIZE="1")
            with commlib.init() as alone:
                if rank:
                    alone.allreduce(gpu.full(1))
                transfer(comm, net.connect(comm))
            listener, handle = net.listen()
            handles = comm.allgather(np.frombuffer(handle, "uint8")).reshape(2, -1)
        sender = net.until(net.try_connect, handles[1 - rank].tobytes())
        x = np.full(10, rank + 1)
        net.wait(net.isend(sender, x))
        net.wait(net.irecv(net.until(net.try_accept, listener), x))
        assert (x == 2 - rank).all()

    new_pair().run(run, connect=False)


def test_a_handle_that_names_an_earlier_job_cannot_turn_encryption_off(new_pair):
    def without_newest_job(handle):
        return handle[:24] + bytes(8) + handle[32:]

    def run(_):
        with commlib.init(encryption="off") as comm:
            transfer(comm, net.connect(comm))
            assert "is in clear" in net.notes[-1]
        with commlib.init() as comm:
            transfer(comm, net.connect(comm, without_newest_job))
            assert "is encrypted" in net.notes[-1]

    new_pair().run(run, connect=False)
