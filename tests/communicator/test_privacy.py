"""What a rank deserializes stays on commlib's encrypted connections, whatever carries tensors.

The link between the hosts changes one text into another. Each test shows that it does so to a
tensor, so that an object which arrives unchanged has not gone the tensors' way.
"""

import os
import signal

import numpy as np
import pytest
from altering import altering
from harness import assert_works, require

from commlib import ANY, CommError, MismatchError, PeerLostError
from commlib.communicator.group import subgroup
from commlib.communicator.privacy import PrivateCalls, PrivateGather
from commlib.settings import Settings

SENT, ALTERED = "as-it-was-sent", "altered-by-net"
PATHS = {"ucx": {"transport": "ucx"}, "gloo": {"backend": "torch"}}
# Inline with the agreement, in one piece, and in several.
REPEATS = (3, 3000, 100_000)


@pytest.fixture(params=PATHS)
def path(request):
    require(request.param)
    return request.param


@pytest.fixture
def job(new_job, new_cluster):
    """Ranks 0 and 2 are on one host, and ranks 1 and 3 on the other."""
    cluster = new_cluster(2)
    with altering(cluster, SENT, ALTERED):
        yield new_job(4, hosts=cluster.hosts * 2)


def check_objects(comm):
    """Its first two ranks must be on different hosts."""
    tensor = comm.broadcast(np.frombuffer(SENT.encode() * 100, np.uint8).copy())
    assert comm.rank != 1 or ALTERED.encode() in tensor.tobytes()
    for count in REPEATS:
        text = SENT * count
        for root in (0, 1):
            assert comm.broadcast_object(text if comm.rank == root else None, root) == text
        everyone = [(rank, text) for rank in range(comm.size)]
        assert comm.allgather_object((comm.rank, text)) == everyone
        assert comm.gather_object((comm.rank, text)) == (None if comm.rank else everyone)
        assert comm.scatter_object(everyone) == everyone[comm.rank]
    gather, data = PrivateGather(comm, has_backend=comm.backend != "auto"), SENT.encode()
    assert gather(data) == data * comm.size
    assert gather(data * comm.rank) == data * sum(range(comm.size))


def test_objects_in_every_kind_of_group(job, path):
    def body(comm):
        check_objects(comm)
        with comm.split(comm.rank // 2) as pair:
            check_objects(pair)
        if comm.rank:
            with subgroup(comm, [1, 2, 3], "three", Settings.load()) as three:
                check_objects(three)
        comm.barrier()
        if comm.rank == 3:
            return comm.close()
        with comm.shrink() as survivors:
            check_objects(survivors)

    job.run(body, **PATHS[path])


def test_messages(job):
    require("ucx")

    def body(comm):
        peer = comm.rank ^ 1
        for count in REPEATS:
            data = np.frombuffer(SENT.encode() * count, np.uint8)
            for source in (peer, ANY):
                requests = [comm.isend(data, peer), comm.isend_object(SENT * count, peer)]
                with PrivateCalls(comm):
                    requests.append(comm.isend(data, peer))
                assert ALTERED.encode() in comm.recv(np.empty_like(data), source).tobytes()
                assert source == peer or comm.probe().dtype == object
                assert comm.recv_object(source) == SENT * count
                with PrivateCalls(comm):
                    assert comm.recv(np.empty_like(data), source).tobytes() == data.tobytes()
                for request in requests:
                    request.wait()

    job.run(body, transport="ucx")


def test_a_private_receive_refuses_what_came_over_the_fabric(job):
    require("ucx")

    def body(comm):
        for count in REPEATS:
            out = np.zeros(count)
            request = comm.isend(np.ones(count), comm.rank ^ 1)
            with PrivateCalls(comm), pytest.raises(MismatchError, match="only a private message"):
                comm.recv(out, comm.rank ^ 1)
            request.wait()
            assert not out.any()

    job.run(body, transport="ucx")


def test_the_names_of_tensors_and_elastic_state(job):
    require("ucx")

    def body(rank):
        from commlib.training import basics, collectives, process_sets
        from commlib.training.elastic import ObjectState

        os.environ["COMMLIB_TRANSPORT"] = "ucx"
        basics.init()
        # The ranks announce them in different orders. An altered name would match no other rank's.
        everyone = process_sets.global_process_set
        names = [f"{SENT} {(rank + step) % 4}" for step in range(4)]
        for operation in [collectives.allgather_object(rank, name, everyone) for name in names]:
            assert operation.wait() == [0, 1, 2, 3]
        state = ObjectState(text=SENT * 1000 if rank == 0 else "")
        state.sync()
        assert state.text == SENT * 1000
        basics.shutdown()

    job.run(body, connect=False)


def test_pytorchs_own_object_collectives(new_job, new_cluster, tmp_path, path):
    require("gloo")

    def body(rank):
        import importlib.util

        import torch
        import torch.distributed as dist
        from torch.distributed.optim import zero_redundancy_optimizer as zero

        import commlib.torch_distributed  # noqa: F401

        os.environ.update({f"COMMLIB_{name.upper()}": x for name, x in PATHS[path].items()})
        dist.init_process_group("commlib", f"file://{tmp_path}/store", rank=rank, world_size=2)
        tensor = torch.tensor(list(SENT.encode() * 100), dtype=torch.uint8)
        dist.broadcast(tensor, 0)
        assert not rank or ALTERED.encode() in tensor.numpy().tobytes()

        for group in (dist.group.WORLD, dist.new_group()):
            text = SENT * 1000
            mine = [None, None] if rank else [text, text]
            dist.broadcast_object_list(got := list(mine), 0, group)
            assert got == [text, text]
            dist.all_gather_object(got := [None, None], text, group)
            assert got == [text, text]
            dist.gather_object(text, got := None if rank else [None, None], 0, group)
            assert rank or got == [text, text]
            dist.scatter_object_list(got := [None], mine, 0, group)
            assert got == [text]
            got = list(mine)
            (dist.recv_object_list if rank else dist.send_object_list)(got, 1 - rank, group)
            assert got == [text, text]
            assert zero._broadcast_object(mine[0], 0, group) == text

        if importlib.util.find_spec("torch.distributed.checkpoint._pg_transport"):
            from torch.distributed.checkpoint._pg_transport import PGTransport

            timeout = dist.constants.default_pg_timeout
            transport = PGTransport(dist.group.WORLD, timeout, torch.device("cpu"))
            if rank:
                state = transport.recv_checkpoint(0)
                assert (state["text"], state["weights"].tolist()) == (text, [1, 1])
            else:
                transport.send_checkpoint([1], {"text": text, "weights": torch.ones(2)})
        dist.destroy_process_group()

    cluster = new_cluster(2)
    with altering(cluster, SENT, ALTERED):
        new_job(2, hosts=cluster.hosts).run(body, connect=False)


@pytest.mark.parametrize(
    ("layout", "settings", "lines"),
    [
        ("shm", {}, ["all ranks are on this host"]),
        (
            "mixed",
            {},
            ["rendezvous: encrypted", "data: commlib's TCP, encrypted", "backends: none"],
        ),
        (
            "mixed",
            {"encryption": "off"},
            ["control: encrypted", "objects: commlib's TCP, in clear"],
        ),
        (
            "mixed",
            {"transport": "ucx"},
            ["data: UCX's RDMA or its own TCP", "objects: commlib's TCP, e"],
        ),
    ],
)
def test_the_log_says_once_what_protects_each_path(new_job, layout, settings, lines):
    require(settings.get("transport", layout))
    job = new_job(2, layout)
    job.run(lambda comm: comm.split(0).close(), log_level="info", **settings)
    said = job.stderr(0) + job.stderr(1)
    assert [said.count(line) for line in lines] == [1] * len(lines), said


def test_a_rank_that_makes_another_call_gets_a_mismatch(pool):
    @pool.on_ranks("ucx", 3)
    def _(comm):
        lookalike = np.zeros((1,) * 9, int)
        others = [comm.barrier, lambda: comm.allgather(lookalike), lambda: comm.broadcast_object(1)]
        for other in others:
            with pytest.raises(MismatchError, match=r"ranks 1-2 +allgather int64\[.*, private"):
                comm.allgather_object(None) if comm.rank else other()
            assert_works(comm)
            assert comm.allgather_object(comm.rank) == [0, 1, 2]


def test_a_private_message_outlives_its_sender(new_job):
    def body(comm):
        with PrivateCalls(comm):
            if comm.rank:
                comm.send(np.arange(1000), 0)
                return comm.close()
            assert comm.recv(np.empty(1000, int), 1).tolist() == list(range(1000))
            with pytest.raises(CommError, match="rank 1"):
                comm.recv(np.empty(1000, int), 1)

    job = new_job(2, "ucx")
    job.run(assert_works)
    for rank in (1, 0):
        job.start(body, [rank])
        job.results([rank])


def test_a_rank_that_dies_before_its_private_message_is_named(new_job):
    def body(comm):
        assert comm.allgather_object(comm.rank) == [0, 1]
        comm.barrier()
        if comm.rank:
            os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(PeerLostError) as caught, PrivateCalls(comm):
            comm.recv(np.empty(1), 1)
        return caught.value.ranks

    job = new_job(2, "ucx")
    job.start(body)
    assert [list(ranks) for ranks in job.results([0])] == [[1]]
