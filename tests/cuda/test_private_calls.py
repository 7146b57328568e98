"""A private call keeps a CUDA tensor off NCCL between hosts, where it may choose any network."""

from unittest import mock

import gpu_arrays as gpu
import numpy as np
import pytest

from commlib.communicator.privacy import PrivateCalls

pytestmark = pytest.mark.parametrize("_machine", ["double"], indirect=True)


@pytest.mark.parametrize(("layout", "uses_nccl"), [("mixed", False), ("shm", True)])
def test_private_calls(machine, layout, uses_nccl):
    def launches_of_each_call(comm):
        def move(call):
            x, launches = gpu.full(comm.rank), gpu.counted("nccl_launches")
            call(x)
            gpu.assert_full(x, 0)
            return launches() != [0]

        rows = comm.allgather(gpu.array(np.array([comm.rank])))
        assert rows.numpy().tolist() == [0, 1]
        message = (lambda x: comm.recv(x, 0)) if comm.rank else (lambda x: comm.send(x, 1))
        return [move(comm.broadcast), move(message)]

    @machine.on_ranks(2, False, layout)
    def _(comm):
        for _ in range(2):  # before NCCL has started, and after
            with PrivateCalls(comm):
                assert launches_of_each_call(comm) == [uses_nccl] * 2
            assert launches_of_each_call(comm) == [True] * 2


def test_pytorchs_pickles_on_a_gpu(machine, tmp_path):
    pytest.importorskip("torch")

    def body(rank):
        import torch
        import torch.distributed as dist
        import torch_on_double as cuda

        import commlib.torch_distributed  # noqa: F401

        cuda.install(rank + 1)
        dist.init_process_group("commlib", f"file://{tmp_path}/store", rank=rank, world_size=2)

        def uses_nccl():
            x, launches = cuda.tensor([rank] * 10_000, torch.uint8), gpu.counted("nccl_launches")
            dist.broadcast(x, 0)
            assert set(cuda.read(x)) == {0}
            return launches() != [0]

        # PyTorch cannot make a tensor on the double, so its function only lends its frame.
        answers = [uses_nccl()]
        with mock.patch.object(dist.distributed_c10d, "_get_object_coll_device") as choose_device:
            choose_device.side_effect = lambda _: answers.append(uses_nccl())
            dist.broadcast_object_list([None], 0)
        dist.destroy_process_group()
        return answers

    assert machine.new_job(2, transport="mixed").run(body, connect=False) == [[True, False]] * 2
