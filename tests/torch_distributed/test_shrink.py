"""`shrink`: plain DDP goes on after a rank failure, as one process would have trained."""

import contextlib
import functools
import gc
import itertools
import pkgutil
import sys
import types
from unittest import mock

import cloudpickle
import pytest
from harness import wait_until

torch = pytest.importorskip("torch")

import recovering  # noqa: E402
import torch.distributed as dist  # noqa: E402
from recovering import (  # noqa: E402
    Net,
    adam_and_schedule,
    assert_trained,
    die_if,
    loss_of,
    weights_of,
)
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook  # noqa: E402
from torch.nn.parallel import DistributedDataParallel  # noqa: E402

from commlib import MismatchError, PeerLostError  # noqa: E402
from commlib.torch_distributed import shrink  # noqa: E402

STEPS = 6


@pytest.fixture
def survivors(new_job):
    """`@survivors(3, lost=[0])` runs a function of the rank, and gives the survivors' results."""
    cloudpickle.register_pickle_by_value(recovering)
    cloudpickle.register_pickle_by_value(sys.modules[__name__])
    return lambda size, lost=(), **how: functools.partial(
        recovering.survivors_of, new_job, size, lost, **how
    )


def train(model, at=lambda point, step: None, make=adam_and_schedule):
    """The obvious program. `at` is called at each point where a test may want a failure."""
    optimizer, scheduler = make(model)
    net = next(each for each in model.modules() if isinstance(each, Net))
    step = 0
    while step < STEPS:
        try:
            at("forward", step)
            loss = loss_of(model, step, dist.get_rank())
            net.step = step
            loss.backward()
            at("reduced", step)
            optimizer.step()
            at("stepped", step)
            scheduler.step()
            optimizer.zero_grad()  # last, so that a failure leaves gradients behind
            step += 1
            at("finished", step - 1)
        except PeerLostError:
            step = shrink(model)
    return weights_of(model)


def dying_in_backward(net, rank, victim, step):
    net.on_backward = lambda: die_if(rank == victim and net.step == step)
    return net


def lagging(rank, marker, *, victim, ahead, point="reduced", step=2):
    """Only `ahead` finishes the step. The others fail at `point`, as a last bucket may on them."""

    size = dist.get_world_size()

    def at(here, now):
        if dist.get_world_size() < size:
            return
        if (here, now, rank) == ("finished", step, ahead):
            marker.touch()
        elif (here, now) == (point, step) and rank == victim:
            wait_until(marker.exists)
            die_if(True)
        elif (here, now) == (point, step) and rank != ahead:
            dist.recv(torch.zeros(1), victim)

    return at


@pytest.mark.parametrize(
    ("options", "step"),
    [
        ({}, 0),
        ({"bucket_cap_mb": 1e-5}, 3),
        ({"gradient_as_bucket_view": True, "bucket_cap_mb": 1e-5}, 2),
        ({"find_unused_parameters": True, "bucket_cap_mb": 1e-5}, 2),
        ({"static_graph": True}, 0),
        ({"static_graph": True}, 1),
        ({"static_graph": True, "gradient_as_bucket_view": True}, 3),
    ],
    ids=str,
)
def test_rank_0_and_its_store_die_in_backward(survivors, options, step):
    unused = bool({"find_unused_parameters", "static_graph"} & options.keys())

    @survivors(3, lost=[0])
    def results(rank):
        net = dying_in_backward(Net(unused), rank, 0, step)
        return train(DistributedDataParallel(net, **options))

    assert_trained(results, [3] * step + [2] * (STEPS - step), unused=unused)


@pytest.mark.parametrize(
    ("step", "transport"), [(1, "shm"), (3, "tcp")], ids=["the rebuild of buckets", "buffers"]
)
def test_a_failure_in_forward(survivors, step, transport):
    @survivors(3, lost=[1], transport=transport)
    def results(rank):
        model = DistributedDataParallel(Net())
        return train(model, lambda *where: die_if(rank == 1 and where == ("forward", step)))

    assert_trained(results, [3] * step + [2] * (STEPS - step))


def momentum_and_warmup(model):
    schedulers = torch.optim.lr_scheduler
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    parts = [schedulers.LinearLR(optimizer, 0.1, 1, 2), schedulers.LinearLR(optimizer, 1, 0.1, 4)]
    return optimizer, schedulers.SequentialLR(optimizer, parts, [2])


@pytest.mark.parametrize(
    ("make", "point", "step", "freezes"),
    [
        (adam_and_schedule, "reduced", 0, False),
        (adam_and_schedule, "stepped", 2, True),
        (momentum_and_warmup, "reduced", 1, False),
    ],
)
def test_one_survivor_is_a_step_ahead(survivors, tmp_path, make, point, step, freezes):
    def make_and_freeze(model):
        made = make(model)
        if freezes:
            gc.freeze()
        return made

    @survivors(3, lost=[0])
    def results(rank):
        at = lagging(rank, tmp_path / "ahead", victim=0, ahead=2, point=point, step=step)
        return train(DistributedDataParallel(Net()), at, make_and_freeze)

    assert_trained(results, [3] * (step + 1) + [2] * (STEPS - step - 1), make=make)


@pytest.mark.parametrize(
    ("victim", "function", "call", "finished"),
    [
        (1, "default_group.close_others", 1, 3),
        (1, "default_group.replace", 1, 3),
        (1, "transfer.torch_bytes", 7, 3),
        (3, "transfer.broadcast", 1, 2),
        (3, "transfer.torch_bytes", 12, 2),
    ],
)
def test_a_second_rank_dies_in_shrink(survivors, tmp_path, victim, function, call, finished):
    """Rank 3 is ahead. If it dies before all its state is sent, the others keep their own."""

    @survivors(4, lost=[0, victim])
    def results(rank):
        name = f"commlib.torch_distributed.recovery.{function}"
        usual, calls = pkgutil.resolve_name(name), itertools.count(1)

        def deadly(*args):
            die_if(rank == victim and next(calls) == call)
            return usual(*args)

        with mock.patch(name, deadly):
            at = lagging(rank, tmp_path / "ahead", victim=0, ahead=3)
            return train(DistributedDataParallel(Net()), at)

    assert_trained(results, [4] * finished + [2] * (STEPS - finished))


def test_ranks_fail_until_one_is_left(survivors):
    @survivors(3, lost=[0, 2])
    def results(rank):
        net = dying_in_backward(Net(), rank, rank if rank != 1 else None, 1 + rank)
        return train(DistributedDataParallel(net))

    assert_trained(results, [3, 2, 2, 1, 1, 1])


def test_the_programs_own_count_a_scaler_and_other_state(survivors, tmp_path):
    @survivors(3, lost=[1])
    def results(rank):
        model, average = DistributedDataParallel(Net()), Net()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        scaler = torch.amp.GradScaler("cpu", init_scale=1, growth_interval=1)
        at = lagging(rank, tmp_path / "ahead", victim=1, ahead=2, step=41)
        step = 40
        with contextlib.suppress(PeerLostError):
            while True:
                scaler.scale(loss_of(model, step, rank)).backward()
                at("reduced", step)
                scaler.step(optimizer)
                scaler.update()
                average.seen += 1
                step += 1
                at("finished", step - 1)
        step = shrink(model, average, step=step)
        assert all(p.grad is None for p in model.parameters())
        return step, scaler.get_scale(), average.seen.item(), model.module.seen.item()

    assert results[0] == results[1]
    assert results[0][:3] == (42, 4, 2)


def test_weights_that_no_optimizer_changes_and_those_that_ddp_ignores(survivors):
    @survivors(3, lost=[0])
    def results(rank):
        net = Net()
        DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(net, ["last.bias"])
        model = DistributedDataParallel(net, broadcast_buffers=False)
        for tensor in (net.first.bias, net.last.bias, net.seen):
            tensor.data.fill_(rank)
        dist.barrier()
        die_if(rank == 0)
        with pytest.raises(PeerLostError):
            dist.barrier()
        return shrink(model), net.first.bias[0].item(), net.last.bias[0].item(), net.seen.item()

    assert results == [(None, 1, 1, 1), (None, 1, 2, 2)]


def test_accumulation_starts_again(survivors):
    @survivors(3, lost=[2])
    def results(rank):
        model = DistributedDataParallel(Net())
        optimizer, scheduler = adam_and_schedule(model)
        step = 0
        while step < STEPS:
            try:
                with model.no_sync():
                    (loss_of(model, step, dist.get_rank()) / 4).backward()
                die_if((rank, step) == (2, 2))
                (loss_of(model, step, dist.get_rank()) * 3 / 4).backward()
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
                step += 1
            except PeerLostError:
                step = shrink(model)
        return weights_of(model)

    assert_trained(results, [3, 3, 2, 2, 2, 2])


def _hook_with_state(state, bucket):
    return default_hooks.allreduce_hook(state.group, bucket)


def _hook_with_keyword(state, bucket, group):
    return default_hooks.allreduce_hook(group, bucket)


@pytest.mark.parametrize("kind", ["group", "attribute", "partial", "built-in"])
def test_hooks_that_hold_the_group(survivors, kind):
    @survivors(3, lost=[0])
    def results(rank):
        net, group = dying_in_backward(Net(), rank, 0, 2), dist.group.WORLD
        model = DistributedDataParallel(net)
        if kind == "group":
            model.register_comm_hook(group, default_hooks.allreduce_hook)
        elif kind == "attribute":
            model.register_comm_hook(types.SimpleNamespace(group=group), _hook_with_state)
        elif kind == "partial":
            hook = functools.partial(_hook_with_keyword, group=group)
            model.register_comm_hook(None, functools.update_wrapper(hook, _hook_with_keyword))
        else:
            model._register_builtin_comm_hook(dist.BuiltinCommHookType.ALLREDUCE)
        weights = train(model)
        assert model._get_ddp_logging_data()["comm_hook"]
        return weights

    assert_trained(results, [3, 3, 2, 2, 2, 2])


def test_delayed_reductions(survivors):
    @survivors(3, lost=[0])
    def results(rank):
        net = Net().float()
        named = [(name, p) for name, p in net.named_parameters() if name.startswith("first")]
        model = DistributedDataParallel(
            net, delay_all_reduce_named_params=named, param_to_hook_all_reduce=net.last.weight
        )
        net.first.bias.data.fill_(rank)
        dist.barrier()
        die_if(rank == 0)
        with pytest.raises(PeerLostError):
            dist.barrier()
        shrink(model)
        model(torch.ones(4)).sum().backward()
        dist.barrier()
        return model.process_group.size(), net.first.bias[0].item()

    assert results == [(2, 1), (2, 1)]


def test_a_hook_in_the_first_step_of_a_static_graph(survivors):
    @survivors(3, lost=[0])
    def results(rank):
        model = DistributedDataParallel(dying_in_backward(Net(), rank, 0, 0), static_graph=True)
        model.register_comm_hook(None, default_hooks.allreduce_hook)
        return train(model)

    assert_trained(results, [2] * STEPS)


def test_power_sgd(survivors, tmp_path):
    @survivors(3, lost=[0])
    def results(rank):
        model = DistributedDataParallel(Net(), bucket_cap_mb=1e-4)
        state = powerSGD_hook.PowerSGDState(dist.group.WORLD, 1, 2, min_compression_rate=0.1)
        model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
        weights = train(model, lagging(rank, tmp_path / "ahead", victim=0, ahead=1))
        assert state.error_dict
        return weights

    assert results[0] == results[1] != weights_of(Net())


@pytest.mark.thorough
def test_compiled_models_and_optimizers(survivors):
    def compiled(model):
        optimizer, scheduler = momentum_and_warmup(model)
        optimizer.step = torch.compile(optimizer.step, backend="eager")
        return optimizer, scheduler

    @survivors(3, lost=[0])
    def results(rank):
        model = torch.compile(DistributedDataParallel(Net()), backend="eager")
        return train(model, lambda *where: die_if(rank == 0 and where == ("forward", 3)), compiled)

    assert_trained(results, [3, 3, 3, 2, 2, 2], make=momentum_and_warmup)


def test_a_step_that_calls_its_base_class_counts_once(survivors):
    def derived(model):
        class Derived(torch.optim.Adam):
            def step(self):
                super().step()

        torch.optim.Adam(Net().parameters())  # which gives the base class hooks of its own
        optimizer = Derived(model.parameters(), 0.05)
        return optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)

    @survivors(2, lost=[0])
    def results(rank):
        return train(DistributedDataParallel(dying_in_backward(Net(), rank, 0, 2)), make=derived)

    assert_trained(results, [2, 2, 1, 1, 1, 1])


def test_counting_steps_does_not_break_a_whole_graph(survivors):
    @survivors(1)
    def results(rank):
        class Halving(torch.optim.Optimizer):
            @torch.no_grad()
            def step(self):
                self.param_groups[0]["params"][0].div_(2)

        model = DistributedDataParallel(Net())
        optimizer = Halving([model.module.last.bias], {})
        step = torch.compile(lambda: optimizer.step(), fullgraph=True, backend="eager")
        step()
        step()
        with pytest.raises(ValueError, match=r"cannot count the steps.*step="):
            shrink(model)
        return shrink(model, step=2), model.module.last.bias.tolist()

    assert results == [(2, (Net().last.bias / 4).tolist())]


def test_a_sharded_optimizer_is_refused(survivors):
    @survivors(2, lost=[0])
    def results(rank):
        from torch.distributed.optim import ZeroRedundancyOptimizer

        def sharded(model):
            optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.1)
            return optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 2)

        model = DistributedDataParallel(dying_in_backward(Net(), rank, 0, 2))
        with pytest.raises(ValueError, match="ZeroRedundancyOptimizer has lost"):
            train(model, make=sharded)
        shrink()
        return dist.get_world_size()

    assert results == [1]


def test_the_new_default_group(survivors):
    @survivors(4, lost=[0])
    def results(rank):
        pair = dist.new_group([1, 2])
        dist.barrier()
        die_if(rank == 0)
        with pytest.raises(PeerLostError):
            # Rank 2 waits for a rank that lives, and that goes to shrink.
            dist.barrier(pair if rank == 2 else None)
        assert shrink() is None
        assert (dist.get_rank(), dist.get_world_size()) == (rank - 1, 3)
        assert dist.get_backend() == "commlib"
        total, ranks = torch.tensor(rank), [None] * 3
        dist.all_reduce(total)
        dist.all_gather_object(ranks, rank)
        assert (total, ranks) == (6, [1, 2, 3])
        assert list(torch.utils.data.DistributedSampler(range(6), shuffle=False)) == [
            rank - 1,
            rank + 2,
        ]
        if rank < 3:
            with pytest.raises(RuntimeError, match="closed"):
                pair.barrier().wait()
        ends = dist.new_group([0, 2])
        if rank != 2:
            dist.all_reduce(total, group=ends)
        with pytest.raises(RuntimeError, match="has no store"):
            dist.new_group(backend="gloo")
        dist.destroy_process_group()
        return total.item()

    assert results == [12, 6, 12]


def test_a_failure_in_a_call_of_several_collectives(survivors):
    @survivors(3, lost=[0])
    def results(rank):
        dist.barrier()
        die_if(rank == 0)
        with pytest.raises(PeerLostError):
            dist.all_reduce(torch.eye(2).to_sparse())
        shrink()
        return dist.get_world_size()

    assert results == [2, 2]


def test_bad_arguments(survivors):
    @survivors(2)
    def _(rank):
        model, group = DistributedDataParallel(Net()), dist.group.WORLD
        alone = DistributedDataParallel(Net(), process_group=dist.new_subgroups(1)[0])
        for error, words, call in [
            (TypeError, "but got list", lambda: shrink([model])),
            (TypeError, "but got int.*step=", lambda: shrink(model, 3)),
            (TypeError, "pass the wrapper", lambda: shrink(model.module)),
            (TypeError, "step must be an integer", lambda: shrink(model, step=0.5)),
            (ValueError, "not on a commlib group of all ranks", lambda: shrink(alone)),
        ]:
            with pytest.raises(error, match=words):
                call()
        assert dist.group.WORLD is group

        with pytest.raises(MismatchError, match="rank 1 passed other arguments"):
            shrink(model, step=[None, 1][rank])
        optimizer = [torch.optim.SGD, torch.optim.Adam][rank](model.parameters())
        with pytest.raises(MismatchError, match="only one of ranks 0 and 1 has a Adam"):
            shrink(model)
        optimizer = torch.optim.SGD(model.parameters())
        twins = [torch.optim.lr_scheduler.StepLR(optimizer, size) for size in (2, 3)]
        with pytest.raises(MismatchError, match="more than one StepLR of SGD"):
            shrink(model)
        assert shrink(model, optimizer, *twins) == 0

        dist.destroy_process_group()
        with pytest.raises(ValueError, match="no default process group"):
            shrink()
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        with pytest.raises(ValueError, match="back end is 'gloo'"):
            shrink()
