"""DDP's communication hooks: Gloo's gradients, overlap, and one order on all ranks."""

import copy
import io
import time

import pytest
from harness import wait_until

from commlib.errors import MismatchError

torch = pytest.importorskip("torch")
dist = torch.distributed
nn = torch.nn


def ddp(group=None):
    """From its second step on, it has a bucket for each layer."""
    torch.manual_seed(0)
    layers = nn.Sequential(*(nn.Linear(16, 16, bias=False) for _ in range(4)))
    return nn.parallel.DistributedDataParallel(layers, process_group=group, bucket_cap_mb=1e-5)


def gradients(model, steps=4):
    for step in range(steps):
        generator = torch.Generator().manual_seed(10 * step + dist.get_rank())
        model.zero_grad()
        model(torch.randn(3, 16, generator=generator)).square().sum().backward()
    return [weight.grad for weight in model.parameters()]


def finished(value):
    (future := torch.futures.Future()).set_result(value)
    return future


def register(model, name, group):
    from torch.distributed.algorithms import ddp_comm_hooks as hooks

    if name.isupper():
        model._register_builtin_comm_hook(getattr(dist.BuiltinCommHookType, name))
    elif name == "powerSGD_hook":
        state = hooks.powerSGD.PowerSGDState(group, start_powerSGD_iter=2)
        hook = hooks.powerSGD.powerSGD_hook
        # On Gloo the collectives of several buckets would race.
        one_by_one = lambda state, bucket: finished(hook(state, bucket).wait())  # noqa: E731
        model.register_comm_hook(state, one_by_one if group.name() == "gloo" else hook)
    elif name == "fp16_compress_wrapper":
        wrapped = hooks.default.fp16_compress_wrapper(hooks.default.allreduce_hook)
        model.register_comm_hook(group, wrapped)
    else:
        # Under its own name, PyTorch allows the hook for bfloat16 only where there is NCCL.
        hook = getattr(hooks.default, name)
        model.register_comm_hook(group, lambda state, bucket: hook(state, bucket))
    return model


ONE_COLLECTIVE = [
    *("ALLREDUCE", "FP16_COMPRESS", "allreduce_hook"),
    *("fp16_compress_hook", "bf16_compress_hook", "fp16_compress_wrapper"),
]


def test_each_hook_gives_the_gradients_that_it_gives_on_gloo(on_two):
    @on_two
    def _(rank):
        gloo = dist.new_group(backend="gloo")
        for name in [*ONE_COLLECTIVE, "powerSGD_hook"]:
            ours, expected = (
                gradients(register(ddp(group), name, group)) for group in (dist.group.WORLD, gloo)
            )
            assert all(map(torch.equal, ours, expected)), name
        # The group stays: if DDP frees it while Gloo's thread waits for the GIL, that deadlocks.


@pytest.mark.parametrize("name", [*ONE_COLLECTIVE, "powerSGD_hook"])
def test_the_backward_pass_goes_on_while_a_bucket_is_reduced(on_two, name, tmp_path):
    @on_two
    def _(rank):
        model = register(ddp(), name, dist.group.WORLD)
        gradients(model)
        loss = model(torch.ones(16)).sum()
        if rank == 0:
            # This gradient comes after the first bucket, which cannot end without rank 1.
            model.module[2].weight.register_hook(lambda _: (tmp_path / "computed").touch())
        else:
            wait_until((tmp_path / "computed").exists, 60)
        loss.backward()


def mean(x, group=None):
    return dist.all_reduce(x, dist.ReduceOp.AVG, group, async_op=True).get_future()


def late_on_rank_0(group, bucket):
    """All buckets have one size, so only the gradients would show collectives in another order."""
    halves = bucket.buffer().chunk(2)

    def second_half(_):
        time.sleep(0.01 * (dist.get_rank() == 0))
        return mean(halves[1], group).then(lambda _: dist.barrier(group)).wait()

    return mean(halves[0]).then(second_half).then(lambda _: bucket.buffer())


@pytest.mark.parametrize("other_group", [False, True])
def test_the_collectives_of_callbacks_come_before_later_ones(on_two, other_group):
    @on_two
    def _(rank):
        group = dist.new_group() if other_group else None
        model = ddp()
        model.register_comm_hook(group, late_on_rank_0)

        def blocking_call(gradient):
            dist.all_reduce(x := torch.ones(128), group=group)
            assert x.eq(2).all()

        model.module[1].weight.register_hook(blocking_call)
        torch.testing.assert_close(gradients(model), gradients(ddp()))
        if other_group:
            dist.destroy_process_group(group)


def test_a_rank_that_has_joined_keeps_that_order(on_two):
    @on_two
    def _(rank):
        models, results = [ddp(), ddp()], []
        models[0].register_comm_hook(None, late_on_rank_0)
        for model in models:
            with model.join():
                results.append(gradients(model, steps=2 + 2 * rank))
        torch.testing.assert_close(*results)


def test_backward_raises_the_error_of_a_callbacks_collective(on_two, tmp_path):
    @on_two
    def _(rank):
        def hook(_, bucket):
            if rank == 1:  # so that rank 0's callback runs on another thread
                wait_until((tmp_path / "added").exists)
            result = mean(bucket.buffer()).then(lambda _: mean(torch.ones(1 + rank)).wait()[0])
            (tmp_path / "added").touch()
            return result

        model = ddp()
        model.register_comm_hook(None, hook)
        with pytest.raises(MismatchError, match=r"float32\[2\]"):
            gradients(model, steps=1)


@pytest.mark.parametrize("name", [None, "FP16_COMPRESS"])
def test_a_copied_or_pickled_model_trains(on_two, name):
    @on_two
    def _(rank):
        model = register(ddp(), name, None) if name else ddp()
        gradients(model)
        torch.save(model, file := io.BytesIO())
        file.seek(0)
        # As on Gloo, a copy has no hook.
        for duplicate in (copy.deepcopy(model), torch.load(file, weights_only=False)):
            torch.testing.assert_close(gradients(duplicate), gradients(ddp()))
