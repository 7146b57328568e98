"""PyTorch's own ways to train, on the commlib back end, reach the weights of one process."""

import functools
import importlib

import pytest

torch = pytest.importorskip("torch")
jobs = importlib.import_module("torch_jobs")
dist = torch.distributed

# The tests of each size are together, so that they share their ranks.
on_two = pytest.mark.xdist_group("torch.distributed-2")
on_four = pytest.mark.xdist_group("torch.distributed-4")


def join(rank, size, folder):
    import commlib.torch_distributed  # noqa: F401

    if not dist.is_initialized():
        dist.init_process_group("commlib", f"file://{folder}/store", rank=rank, world_size=size)


@pytest.fixture
def on(torch_ranks):
    """`@on(2)` runs a function of the rank and its device, in the default group."""
    return functools.partial(torch_ranks.decorator, join)


def share():
    return slice(dist.get_rank(), None, dist.get_world_size())


def trained(model, device):
    return jobs.train(model, jobs.sgd(model), device, share())


def ddp(model):
    # A bucket for each parameter, so that several reductions are under way at once.
    return torch.nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1e-5)


def sharded(model, device, shape=None, **options):
    from torch.distributed.fsdp import fully_shard

    names = ("replicas", "shards") if shape else None
    mesh = dist.init_device_mesh(
        device.type, shape or (dist.get_world_size(),), mesh_dim_names=names
    )
    for module in (model[1], model[3], model):
        fully_shard(module, mesh=mesh, **options)
    return model


def check_ring(rank, device, receives_first):
    """A message is larger than NCCL's buffers, so its send cannot end before its receive starts."""
    size = dist.get_world_size()

    def message(source, direction):
        return torch.arange(1 << 21, dtype=torch.int32) + 10 * source + direction

    for directions in ([1], [1, -1]):
        sends, receives = [], []
        for way in directions:
            mine = message(rank, way).to(device)
            sends.append(dist.P2POp(dist.isend, mine, (rank + way) % size))
            receives.append(dist.P2POp(dist.irecv, torch.zeros_like(mine), (rank - way) % size))
        for work in dist.batch_isend_irecv(
            receives + sends if receives_first else sends + receives
        ):
            work.wait()
        for way, receive in zip(directions, receives, strict=True):
            assert receive.tensor.cpu().equal(message((rank - way) % size, way))


@on_two
@pytest.mark.parametrize("receives_first", [False, True])
def test_two_ranks_swap_in_one_batch(on, receives_first):
    on(2)(lambda rank, device: check_ring(rank, device, receives_first))


@on_two
def test_fsdp2_in_bfloat16(on):
    @on(2)
    def _(rank, device):
        from torch.distributed.fsdp import MixedPrecisionPolicy

        policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16)
        model = sharded(jobs.network(device, dtype=torch.float32), device, mp_policy=policy)
        jobs.assert_like_one_process(trained(model, device), rtol=0, atol=0.02)


@on_two
@pytest.mark.parametrize("wrapper", ["ddp", "fsdp2"])
def test_async_save_beside_training(on, wrapper, tmp_path):
    @on(2)
    def _(rank, device):
        from torch.distributed import checkpoint

        def build(seed):
            model = jobs.network(device, seed)
            return ddp(model) if wrapper == "ddp" else sharded(model, device)

        # The save makes CPU collectives on another thread. Beside CPU training it needs a group.
        group = dist.new_group() if device.type == "cpu" else None
        model = trained(build(seed=0), device)
        saving = checkpoint.async_save(
            model.state_dict(), checkpoint_id=tmp_path, process_group=group
        )
        jobs.train(model, jobs.sgd(model), device, share(), range(jobs.STEPS, 3 * jobs.STEPS))
        saving.result()
        jobs.assert_like_one_process(model, 3 * jobs.STEPS)

        restored = build(seed=1)
        checkpoint.load(restored.state_dict(), checkpoint_id=tmp_path)
        jobs.assert_like_one_process(restored)


@pytest.mark.timeout(jobs.COMPILE_SECONDS + 30)
def test_ddp_around_a_compiled_model(on):
    @on(2, jobs.COMPILE_SECONDS)
    def _(rank, device):
        # The compiler refuses buckets of less than 1 MiB.
        model = torch.nn.parallel.DistributedDataParallel(torch.compile(jobs.network(device, rank)))
        jobs.assert_like_one_process(trained(model, device))


@pytest.mark.timeout(jobs.COMPILE_SECONDS + 30)
def test_collectives_in_a_compiled_graph(on):
    @on(2, jobs.COMPILE_SECONDS)
    def _(rank, device):
        from torch.distributed import _functional_collectives as functional

        @torch.compile(fullgraph=True)
        def twice_the_sum(x):
            return functional.all_reduce(x + 1, "sum", dist.group.WORLD) * 2

        for step in range(3):
            x = torch.arange(1000.0) * step
            assert twice_the_sum((x + rank).to(device)).cpu().equal((2 * x + 3) * 2)


@on_four
def test_ddp_on_four_ranks(on):
    @on(4)
    def _(rank, device):
        jobs.assert_like_one_process(trained(ddp(jobs.network(device, seed=rank)), device))


@on_four
@pytest.mark.parametrize("shape", [None, (2, 2)], ids=["fsdp2", "hsdp"])
def test_sharding_on_four_ranks(on, shape):
    @on(4)
    def _(rank, device):
        model = trained(sharded(jobs.network(device), device, shape), device)
        assert model[1].weight.to_local().numel() <= model[1].weight.numel() / 2
        jobs.assert_like_one_process(model)


@on_four
@pytest.mark.parametrize("receives_first", [False, True])
def test_a_ring_of_four_in_one_batch(on, receives_first):
    on(4)(lambda rank, device: check_ring(rank, device, receives_first))


@pytest.mark.parametrize("moment", jobs.MOMENTS)
def test_a_rank_is_killed_during_ddp(torch_ranks, moment):
    def run(rank, device):
        model = ddp(jobs.network(device))
        jobs.train_until_a_rank_dies(model, jobs.sgd(model), device, rank, dist.barrier, moment)

    torch_ranks.start(3, join, run).results([0, 1])
    torch_ranks.stop()
