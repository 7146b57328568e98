"""FSDP2's buffers and the back end's own copies are in memory that peers map."""

import sys

import pytest
from mapped_memory import direct_bytes, mappable_bytes

torch = pytest.importorskip("torch")
dist = torch.distributed
nn = torch.nn

STEPS = 6


def network():
    torch.manual_seed(0)
    return nn.Sequential(
        *(nn.Sequential(nn.Linear(251, 251), nn.Tanh()) for _ in range(3))
    ).double()


def train(model, rows, passes=2):
    """Return the bytes that the last step moved directly."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.9)
    generator = torch.Generator().manual_seed(1)
    for _ in range(STEPS):
        before = direct_bytes()
        optimizer.zero_grad()
        for _ in range(passes):
            x = torch.randn(12, 251, generator=generator).double()
            model(x[rows]).square().mean().backward()
        optimizer.step()
    return direct_bytes() - before


def train_sharded(choose=lambda module: None, group=None, **options):
    """Return whether calls were direct, and whether the gradients are in mapped memory."""
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import fully_shard

    model, alone = network(), network()
    mesh = DeviceMesh.from_group(group or dist.group.WORLD, "cpu")
    for module in (*model, model):
        choose(fully_shard(module, mesh=mesh, **options))
    moved = train(model, slice(dist.get_rank(), None, dist.get_world_size()))
    train(alone, slice(None))
    for actual, expected in zip(model.parameters(), alone.parameters(), strict=True):
        torch.testing.assert_close(actual.full_tensor(), expected)
    return moved > 0, all(mappable_bytes(p.grad.to_local()) > 0 for p in model.parameters())


def has_hook():
    from torch.distributed.fsdp import FSDPModule

    return hasattr(FSDPModule, "set_allocate_memory_from_process_group_for_comm")


@pytest.mark.parametrize("reshard", [True, False])
def test_fsdp2_uses_mapped_buffers_by_default(on_three, reshard):
    results = on_three(lambda rank: train_sharded(reshard_after_forward=reshard))
    assert results == [(has_hook(), has_hook())] * 3


@pytest.mark.parametrize(
    "is_imported_first", [True, pytest.param(False, marks=pytest.mark.thorough)]
)
def test_fsdp2_may_be_imported_before_or_after_the_group_is_made(
    new_job, tmp_path, is_imported_first
):
    def run(rank):
        if is_imported_first:
            import torch.distributed.fsdp  # noqa: F401
        import commlib.torch_distributed  # noqa: F401

        dist.init_process_group("commlib", f"file://{tmp_path}/store", rank=rank, world_size=2)
        assert ("torch.distributed.fsdp" in sys.modules) == is_imported_first
        return train_sharded()

    assert new_job(2).run(run, connect=False) == [(has_hook(), has_hook())] * 2


def test_a_program_may_keep_the_allocation_of_pytorch(on_three):
    if not has_hook():
        pytest.skip("this release of FSDP2 always allocates its own buffers")

    def turn_off(module):
        module.set_allocate_memory_from_process_group_for_comm(False)

    assert on_three(lambda rank: train_sharded(turn_off)) == [(False, False)] * 3


def test_fsdp2_on_another_back_end_is_left_alone(on_three):
    @on_three
    def results(rank):
        group = dist.new_group(backend="gloo")
        try:
            return train_sharded(group=group)
        finally:
            dist.destroy_process_group(group)

    assert results == [(False, False)] * 3


def test_copies_of_lists_and_of_strided_tensors_are_mapped(on_three):
    def values(rank, step):
        return torch.arange(40_000.0).view(200, 200) + 7 * rank + step

    def all_gather(rank, step):
        outs = [torch.empty(200, 200) for _ in range(3)]
        dist.all_gather(outs, values(rank, step), async_op=True).wait()
        return outs, [values(r, step) for r in range(3)]

    def all_to_all(rank, step):
        outs = [torch.empty(200, 200) for _ in range(3)]
        dist.all_to_all(outs, [values(rank, step) * r for r in range(3)])
        return outs, [values(r, step) * rank for r in range(3)]

    def all_reduce(rank, step):
        dist.all_reduce(x := values(rank, step).T)
        return x, sum(values(r, step).T for r in range(3))

    @on_three
    def _(rank):
        for call in (all_gather, all_to_all, all_reduce):
            for step in range(STEPS):
                before = direct_bytes()
                with torch.inference_mode(step == STEPS - 2):
                    torch.testing.assert_close(*call(rank, step))
            assert direct_bytes() > before, call.__name__
