"""Several ranks reach the weights of one process on the whole batch."""

import copy
from unittest import mock

import gpus
import pytest

torch = pytest.importorskip("torch")
dist = torch.distributed
nn = torch.nn

BATCH = 12
STEPS = 4


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def place(request):
    """Runs `fn(rank, device)`: on three ranks with CPUs, or on two with GPUs."""
    kind = request.param
    if kind == "cuda":
        gpus.require_torch_gpu()
    ranks = request.getfixturevalue("on_three" if kind == "cpu" else "on_two")

    def run(fn):
        def on_device(rank):
            return fn(rank, gpus.take_torch_gpu(rank, 2) if kind == "cuda" else torch.device(kind))

        return ranks(on_device)

    return run


def network(device, seed=0, sparse=False):
    torch.manual_seed(seed)
    layers = [nn.Embedding(20, 8, sparse=sparse), nn.Linear(8, 18), nn.Tanh(), nn.Linear(18, 5)]
    return nn.Sequential(*layers).to(device, torch.float64)


def train(model, device, rows=slice(None), steps=STEPS):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5, foreach=False)
    for step in range(steps):
        tokens = torch.randint(20, [BATCH], generator=torch.Generator().manual_seed(step))
        tokens = tokens[rows].to(device)
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(tokens), tokens % 5).backward()
        optimizer.step()
    return model


def share():
    return slice(dist.get_rank(), None, dist.get_world_size())


def assert_same_weights(model, reference, **tolerances):
    for actual, expected in zip(model.parameters(), reference.parameters(), strict=True):
        whole = actual.full_tensor() if hasattr(actual, "full_tensor") else actual
        torch.testing.assert_close(whole, expected, **tolerances)


def ddp(model, **options):
    # A bucket for each parameter, so that several reductions are under way at once.
    return nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1e-5, **options)


@pytest.mark.parametrize(
    "option", [None, "gradient_as_bucket_view", "find_unused_parameters", "static_graph", "sparse"]
)
def test_ddp(place, option):
    @place
    def _(rank, device):
        def build(seed):
            model = network(device, seed, sparse=option == "sparse")
            if option in ("find_unused_parameters", "static_graph"):
                model.unused = nn.Parameter(torch.rand(3, device=device))
            return model

        options = {} if option in (None, "sparse") else {option: True}
        model = train(ddp(build(seed=rank), **options), device, share())
        assert_same_weights(model, train(build(seed=0), device))


def test_ddp_that_ends_in_a_nested_backward_pass(on_three):
    @on_three
    def _(rank):
        from torch.utils.checkpoint import checkpoint

        class Checkpointed(nn.Sequential):
            def forward(self, tokens):
                def first(_):
                    return self[1](self[0](tokens))

                hidden = checkpoint(first, torch.ones(1, requires_grad=True), use_reentrant=True)
                return self[3](self[2](hidden))

        model = train(ddp(Checkpointed(*network("cpu", rank))), "cpu", share())
        assert_same_weights(model, train(network("cpu"), "cpu"))


def test_ddp_with_no_hook_needs_no_thread_for_its_futures(on_three):
    @on_three
    def _(rank):
        from commlib.training.thread_pool import DaemonThreadPool

        with mock.patch.object(DaemonThreadPool, "submit", side_effect=AssertionError):
            train(ddp(network("cpu")), "cpu", share())


def test_ddp_with_a_hook_that_compresses(place):
    @place
    def _(rank, device):
        from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

        model = ddp(network(device, rank))
        model.register_comm_hook(None, fp16_compress_hook)
        reference = train(network(device), device)
        assert_same_weights(train(model, device, share()), reference, rtol=0, atol=2e-3)


def test_ddp_with_a_hook_whose_callbacks_make_collectives(place):
    @place
    def _(rank, device):
        def twice(_, bucket):
            def mean(x):
                return dist.all_reduce(x, dist.ReduceOp.AVG, async_op=True).get_future()

            return mean(bucket.buffer()).then(lambda first: mean(first.value()[0]).wait()[0])

        model = ddp(network(device, rank))
        model.register_comm_hook(None, twice)
        assert_same_weights(train(model, device, share()), train(network(device), device))


def test_ddp_join_when_one_rank_has_more_data(place):
    @place
    def _(rank, device):
        model = ddp(network(device))
        with model.join(divide_by_initial_world_size=False):
            train(model, device, steps=STEPS if rank == 1 else 1)
        assert_same_weights(model, train(network(device), device))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_fsdp2(place, dtype, tmp_path):
    @place
    def _(rank, device):
        from torch.distributed import checkpoint
        from torch.distributed.fsdp import fully_shard

        mesh = dist.init_device_mesh(device.type, (dist.get_world_size(),))

        def sharded(model):
            for module in (model[1], model[3], model):
                fully_shard(module, mesh=mesh)
            return model

        start = network(device).to(getattr(torch, dtype))
        model = train(sharded(copy.deepcopy(start)), device, share())
        reference = train(copy.deepcopy(start), device)
        assert model[1].weight.to_local().numel() < reference[1].weight.numel()
        assert_same_weights(model, reference)

        checkpoint.save(model.state_dict(), checkpoint_id=tmp_path)
        checkpoint.load(sharded(start).state_dict(), checkpoint_id=tmp_path)
        assert_same_weights(start, reference)


def test_tensor_parallelism(place):
    @place
    def _(rank, device):
        from torch.distributed.tensor import parallel

        mesh = dist.init_device_mesh(device.type, (dist.get_world_size(),))
        plan = {"1": parallel.ColwiseParallel(), "3": parallel.RowwiseParallel()}
        model = parallel.parallelize_module(network(device), mesh, plan)
        assert_same_weights(train(model, device), train(network(device), device))


@pytest.mark.gpu
def test_each_stream_that_waits_sees_the_result(on_two):
    gpus.require_torch_gpu()

    @on_two
    def _(rank):
        gpus.take_torch_gpu(rank, 2)
        x, outs = torch.zeros(1 << 20).cuda(), list(torch.zeros(2, 1 << 20).cuda())
        torch.cuda._sleep(10**9)
        work = dist.all_gather(outs, x.add_(rank + 1), async_op=True)
        for wait in (work.get_future().wait, work.wait):
            with torch.cuda.stream(torch.cuda.Stream()):
                wait()
                assert [out.mean().item() for out in outs] == [1, 2]
