"""`torch.compile` takes a group for one of PyTorch's own, and leaves commlib's code alone."""

import copy
import warnings

import pytest

torch = pytest.importorskip("torch")
dist = torch.distributed
nn = torch.nn


@pytest.fixture(params=["aot_eager", pytest.param("inductor", marks=pytest.mark.thorough)])
def backend(request):
    return request.param


def compiled(target, backend, **options):
    torch.compiler.reset()
    return torch.compile(target, backend=backend, **options)


@pytest.mark.parametrize("hook", [None, "allreduce_hook"])
def test_compiling_around_ddp(on_two, backend, hook):
    @on_two
    def _(rank):
        from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

        torch.manual_seed(0)
        reference = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1))
        reference.register_buffer("broadcast_in_each_step", torch.zeros(2))
        model = nn.parallel.DistributedDataParallel(copy.deepcopy(reference))
        if hook:
            model.register_comm_hook(None, getattr(default_hooks, hook))
        forward = compiled(model, backend)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for batch in torch.randn(3, 2, 5, 4):
                forward(batch[rank]).mean().backward()
                reference(batch).mean().backward()
        for ours, expected in zip(model.parameters(), reference.parameters(), strict=True):
            torch.testing.assert_close(ours.grad, expected.grad)
        assert not [str(each.message) for each in caught if "Dynamo" in str(each.message)]


@pytest.mark.parametrize("which", ["default", "argument", "subgroup"])
def test_collectives_are_traced_into_one_graph(on_two, backend, which):
    @on_two
    def _(rank):
        from torch.distributed import _functional_collectives as functional

        def step(x, group):
            y = x + dist.get_rank(group)
            dist.all_reduce(y, group=group)
            whole = y.new_empty(dist.get_world_size(group) * len(y))
            dist.all_gather_into_tensor(whole, y, group)
            return functional.reduce_scatter_tensor(whole, "sum", 0, group or dist.group.WORLD) + 1

        group = dist.new_group() if which == "subgroup" else dist.group.WORLD
        step = compiled(step, backend, fullgraph=True)
        for x in torch.arange(8.0).view(2, 4):
            assert step(x, None if which == "default" else group).equal(2 * (2 * x + 1) + 1)
        if which == "subgroup":
            dist.destroy_process_group(group)


def test_a_call_that_cannot_be_traced_runs_between_two_graphs(on_two, backend):
    @on_two
    def _(rank):
        def step(x, group):
            # Inductor may return `x` itself for `x + 0` or `x * 1`.
            y, z, sent = x + (rank + 1), x * (rank + 2), x + (2 * rank + 1)
            work = dist.all_reduce(y, async_op=True)
            doubled = work.get_future().then(lambda future: future.value()[0] * 2).wait()
            dist.broadcast(z, 1)
            dist.all_reduce(z, group=group, async_op=True).wait()
            work = dist.isend(sent, 1 - rank)
            dist.recv(received := torch.empty_like(x), 1 - rank)
            work.wait()
            dist.barrier()
            return doubled + z + received

        step = compiled(step, backend)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for x in torch.arange(8.0).view(2, 4):
                assert step(x, dist.group.WORLD).equal(11 * x + 9 - 2 * rank)
        traced = [str(each.message) for each in caught]
        assert not [text for text in traced if "_thread" in text or "commlib" in text]


def test_tensor_parallelism(on_two, backend):
    @on_two
    def _(rank):
        from torch.distributed.tensor import parallel

        torch.manual_seed(0)
        model, x = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2)), torch.randn(3, 4)
        expected = model(x)
        plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
        model = parallel.parallelize_module(model, dist.init_device_mesh("cpu", (2,)), plan)
        torch.testing.assert_close(compiled(model, backend, fullgraph=True)(x) + 0, expected)
