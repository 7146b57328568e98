"""The network plugin in what only the real NCCL can show."""

import os
import time

import gpu_arrays as gpu
import pytest

import commlib

pytestmark = pytest.mark.gpu


def test_pytorchs_own_nccl_takes_the_plugin_too(real_machine, private_network, tmp_path):
    pytest.importorskip("torch")

    def run(rank):
        import torch
        import torch.distributed as dist

        with commlib.init(host_id=f"host{rank}", transport="auto") as comm:
            dist.init_process_group("nccl", f"file://{tmp_path}/store", rank=rank, world_size=2)
            x = torch.full([1 << 20], rank + 1.0, device="cuda")
            dist.all_reduce(x)
            assert x.eq(3).all()
            assert comm.allreduce(x).eq(6).all()
        # The first message makes new connections, after commlib's job has ended.
        dist.recv(x.zero_(), 0) if rank else dist.send(x, 1)
        assert x.eq(3).all()
        dist.destroy_process_group()

    job = real_machine.new_hosts(2, private_network)
    job.run(run, connect=False)
    assert job.stderr(0).count("Using network commlib") >= 2
    assert "Using network Socket" not in job.stderr(0)


@pytest.mark.parametrize("streams", [1, 4])
@pytest.mark.parametrize(
    ("network", "encryption"), [("Socket", "off"), ("commlib", "off"), ("commlib", "auto")]
)
def test_bandwidth(real_machine, private_network, network, encryption, streams):
    if encryption != "off" and private_network.problem:
        pytest.skip(private_network.problem)
    size, rounds = 256 << 20, 5

    def run(rank):
        if network == "Socket" and streams > 1:
            os.environ.update(NCCL_SOCKET_NTHREADS=str(streams), NCCL_NSOCKS_PERTHREAD="1")
        settings = {"transport": "auto", "encryption": encryption, "streams": streams}
        with commlib.init(host_id=f"host{rank}", **settings) as comm:
            x = gpu.empty(size // 4, "float32")
            times = []
            for _ in range(rounds):
                comm.barrier()
                start = time.perf_counter()
                comm.allreduce(x, out=x)
                gpu.synchronize()
                times.append(time.perf_counter() - start)
            gpu.assert_full(comm.allreduce(gpu.full(rank + 1, 1000)), 3)
        return min(times)

    job = real_machine.new_hosts(2, private_network, NCCL_NET=network)
    seconds = max(job.run(run, connect=False))
    assert f"Using network {network}" in job.stderr(0)
    # The ranks take turns on the GPU, which may hold all networks to one speed.
    print(
        f"\n{network}, encryption {encryption}, {streams} streams: {size / seconds / 1e9:.2f} GB/s"
    )
