"""DistributedOptimizer, against one process that trains on the whole batch."""

import contextlib
import copy
import gc
import itertools
import os
import time
import traceback
import warnings
from pathlib import Path

import pytest
from harness import wait_until
from mapped_memory import direct_bytes

torch = pytest.importorskip("torch")
hvd = pytest.importorskip("commlib.torch")
nn = torch.nn
checkpoint = pytest.importorskip("torch.utils.checkpoint").checkpoint


def network(dtype=torch.float64):
    layers = [nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 1)]
    return nn.Sequential(*layers).to(dtype)


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.1, momentum=0.9, weight_decay=0.01)


def squared(model, x, rank, step):
    return (model(x) - 1).square().mean()


class PairedRuns:
    """A model that the ranks train together, and a copy that each trains alone on all the data."""

    def __init__(self, model, make=sgd, loss=squared, shape=(5, 4), ranks=(0, 1, 2), **options):
        self.model, self.alone = model, copy.deepcopy(model)
        self.loss, self.shape, self.ranks, self.steps = loss, shape, ranks, 0
        self.plain = make(self.alone.parameters())
        self.optimizer = hvd.DistributedOptimizer(
            make(model.parameters()), model.named_parameters(), **options
        )

    def losses(self):
        """Return this rank's loss on a new batch, and that of the whole batch."""
        dtype = next(self.model.parameters()).dtype
        xs = {rank: torch.randn(self.shape, dtype=dtype) for rank in self.ranks}
        self.steps += 1
        whole = sum(self.loss(self.alone, x, rank, self.steps) for rank, x in xs.items())
        return self.loss(self.model, xs[hvd.rank()], hvd.rank(), self.steps), whole / len(xs)

    def backward(self):
        for loss in self.losses():
            if loss.requires_grad:
                loss.backward()

    def train(self, steps=3, passes=1, set_to_none=True, **tolerances):
        for _ in range(steps):
            for optimizer in (self.optimizer, self.plain):
                optimizer.zero_grad(set_to_none)
            for _ in range(passes):
                self.backward()
            for optimizer in (self.optimizer, self.plain):
                optimizer.step()
        self.check(**tolerances)

    def check(self, **tolerances):
        torch.testing.assert_close(self.model.state_dict(), self.alone.state_dict(), **tolerances)

    def check_gradients(self):
        torch.testing.assert_close(
            *([p.grad for p in each.parameters()] for each in (self.model, self.alone))
        )


def test_the_ranks_reach_the_weights_of_one_process(everywhere):
    @everywhere
    def weights(rank):
        runs = PairedRuns(network(), lambda parameters: torch.optim.AdamW(parameters, 0.01))
        before = copy.deepcopy(runs.model[0].weight)
        runs.train(5)
        runs.train(3, set_to_none=False)
        assert not torch.allclose(runs.model[0].weight, before)
        assert isinstance(runs.optimizer, torch.optim.AdamW)
        return [parameter.tolist() for parameter in runs.model.parameters()]

    assert weights[0] == weights[1] == weights[2]


def test_the_options(everywhere):
    class Negated:
        compress = staticmethod(lambda tensor: (-tensor.flatten(), tensor.shape))
        decompress = staticmethod(lambda tensor, shape: -tensor.view(shape))

    @everywhere
    def _(rank):
        PairedRuns(network(), backward_passes_per_step=3).train(passes=3)
        PairedRuns(network(), backward_passes_per_step=3).train(passes=2, set_to_none=False)
        PairedRuns(network(), gradient_predivide_factor=7).train()
        PairedRuns(network(), compression=Negated).train()
        PairedRuns(network(), groups=4).train()
        model = network()
        PairedRuns(model, groups=[[model[0].bias, model[4].weight], model[2].parameters()]).train()
        with pytest.warns(DeprecationWarning, match="num_groups"):
            PairedRuns(network(), num_groups=100).train()
        PairedRuns(network(torch.bfloat16)).train(rtol=0, atol=0.03)

        runs = PairedRuns(network(), compression=hvd.Compression.fp16)
        runs.train(rtol=0, atol=2e-3)
        assert all((p.grad == p.grad.half()).all() for p in runs.model.parameters())

        runs = PairedRuns(
            network(), lambda parameters: torch.optim.SGD(parameters, 0.01), op=hvd.Sum
        )
        runs.plain.param_groups[0]["lr"] *= 3
        runs.train()


def test_clipping_and_schedulers(everywhere):
    @everywhere
    def _(rank):
        runs = PairedRuns(network())
        runs.model = model = copy.deepcopy(runs.alone)
        wrapped, hooked = sgd(model.parameters()), []
        early = torch.optim.lr_scheduler.ExponentialLR(wrapped, 0.5)
        optimizer = hvd.DistributedOptimizer(wrapped)
        late = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
        both = torch.optim.lr_scheduler.ExponentialLR(runs.plain, 0.4)
        optimizer.load_state_dict(optimizer.state_dict())
        optimizer.register_step_post_hook(lambda *_: hooked.append(1))
        with warnings.catch_warnings(action="error"):
            for _ in range(3):
                model.zero_grad()
                runs.plain.zero_grad()
                runs.backward()
                optimizer.synchronize()
                for each in (model, runs.alone):
                    assert nn.utils.clip_grad_norm_(each.parameters(), 0.1) > 0.1
                with optimizer.skip_synchronize():
                    optimizer.step()
                for each in (runs.plain, early, late, both):
                    each.step()
        runs.check()
        assert len(hooked) == 3
        optimizer.synchronize()
        with pytest.warns(UserWarning, match="without optimizer.skip_synchronize"):
            optimizer.step()


@pytest.mark.parametrize("fused", [False, True])
def test_an_overflow_on_one_rank_skips_the_step_on_all(everywhere, fused):
    def overflowing(model, x, rank, step):
        with torch.autocast(x.device.type, torch.bfloat16):
            loss = squared(model, x, rank, step)
        return loss * torch.inf if (rank, step) == (1, 2) else loss

    @everywhere
    def _(rank):
        for recipe in ("step", "unscale and clip", "synchronize"):
            runs = PairedRuns(
                network(torch.float32), lambda p: torch.optim.SGD(p, 0.1, fused=fused)
            )
            runs.loss = overflowing
            scalers = [torch.amp.GradScaler(torch.ones(1).device.type, 64.0) for _ in range(2)]
            models, optimizers = (runs.model, runs.alone), (runs.optimizer, runs.plain)
            for _ in range(4):
                for scaler, loss, model, optimizer in zip(
                    scalers, runs.losses(), models, optimizers, strict=True
                ):
                    scaler.scale(loss).backward()
                    with contextlib.ExitStack() as stack:
                        if recipe == "synchronize" and model is runs.model:
                            optimizer.synchronize()
                            stack.enter_context(optimizer.skip_synchronize())
                        if recipe != "step":
                            scaler.unscale_(optimizer)
                            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
                        scaler.step(optimizer)
                    scaler.update()
                    model.zero_grad(set_to_none=fused)
            assert scalers[0].get_scale() == 32
            runs.check(rtol=0, atol=0.01)


@pytest.mark.parametrize("groups", [None, 3])
def test_parameters_that_some_ranks_or_steps_do_not_use(everywhere, groups):
    def routed(experts, x, rank, step):
        if (rank + step) % 4 == 0:
            return torch.zeros(())
        return squared(experts[rank * step % 5], x, rank, step)

    @everywhere
    def _(rank):
        runs = PairedRuns(nn.ModuleList(network() for _ in range(6)), loss=routed, groups=groups)
        runs.train(8)
        assert runs.model[5][0].weight.grad is None
        runs.train(3, set_to_none=False)


def test_a_model_that_changes(everywhere):
    @everywhere
    def _(rank):
        model = network()
        model[2].requires_grad_(False)
        runs = PairedRuns(model, lambda parameters: sgd(list(parameters)[2:]))
        pairs = (runs.model, runs.optimizer), (runs.alone, runs.plain)
        runs.train()
        for change in [
            lambda model, _: model[2].requires_grad_(True),
            lambda model, _: model[4].requires_grad_(False),
            lambda model, optimizer: optimizer.add_param_group({"params": model[0].parameters()}),
            lambda model, _: model[4].requires_grad_(True),
            lambda model, optimizer: (model.float(), optimizer.state.clear()),
        ]:
            for pair in pairs:
                change(*pair)
            runs.train()
        # Its gradients move out of their buckets.
        for model, _ in pairs:
            model.double().float()
        runs.train(set_to_none=False)


def test_channels_last(everywhere):
    @everywhere
    def _(rank):
        model = nn.Sequential(nn.Conv2d(3, 4, 2), nn.Conv2d(4, 2, 1)).double()
        runs = PairedRuns(model.to(memory_format=torch.channels_last), shape=(2, 3, 4, 4))
        runs.train()
        assert model[0].weight.grad.stride() == model[0].weight.stride() == (12, 1, 6, 3)


@pytest.mark.parametrize("as_dense", [False, True])
def test_sparse_gradients(everywhere, as_dense):
    def looked_up(model, x, rank, step):
        x = x if rank == step else model[0]((x[0].abs() * 3).long().clamp(max=9))
        return squared(model[1], x, rank, step)

    @everywhere
    def _(rank):
        model = nn.Sequential(nn.Embedding(10, 4, sparse=True), network()).double()
        runs = PairedRuns(
            model, lambda p: torch.optim.SGD(p, 0.1), looked_up, sparse_as_dense=as_dense
        )
        runs.train(4)
        runs.train(set_to_none=False)
        assert model[0].weight.grad.is_sparse != as_dense


def test_closures_and_gradients_made_by_hand(on_cpus):
    @on_cpus
    def _(rank):
        def lbfgs(parameters):
            return torch.optim.LBFGS(parameters, max_iter=4, line_search_fn="strong_wolfe")

        x = torch.randn(3, 5, 4).double()
        for make in (sgd, lbfgs):
            runs = PairedRuns(network(), make)
            for model, optimizer, rows in [
                (runs.model, runs.optimizer, x[rank]),
                (runs.alone, runs.plain, x),
            ] * 2:

                def closure(model=model, optimizer=optimizer, rows=rows):
                    optimizer.zero_grad()
                    loss = squared(model, rows, 0, 0)
                    loss.backward()
                    return loss

                optimizer.step(closure)
            runs.check()

        runs = PairedRuns(network())
        for keeps_graph in (False, True, False):
            for model, loss in zip((runs.model, runs.alone), runs.losses(), strict=True):
                parameters = list(model.parameters())
                grads = torch.autograd.grad(loss, parameters, create_graph=keeps_graph)
                for parameter, grad in zip(parameters, grads, strict=True):
                    parameter.grad = grad
            runs.optimizer.step()
            runs.plain.step()
            assert runs.model[0].weight.grad.requires_grad == keeps_graph
        runs.check()


def test_ranks_that_run_out_of_data(everywhere):
    @everywhere
    def _(rank):
        model = nn.Sequential(nn.Embedding(2, 1, sparse=True), nn.Linear(1, 1))
        optimizer = hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), 0))
        # Rank 0 misses the first steps, in which the buckets would be planned.
        for steps in ([0, 2, 1], [2, 2, 2], [3, 0, 1]):
            for step in range(steps[rank]):
                optimizer.zero_grad()
                model(torch.tensor([1])).sum().backward()
                optimizer.step()
                share = sum(count > step for count in steps) / 3
                assert model[1].bias.grad.item() == pytest.approx(share)
                rows = model[0].weight.grad.coalesce().values().sum().item()
                assert rows == pytest.approx(share * model[1].weight.item())
            hvd.join()


def test_several_optimizers_sets_and_jobs(on_cpus):
    @on_cpus
    def _(rank):
        first, second = PairedRuns(network()), PairedRuns(network())
        for _ in range(3):
            for runs in (first, second):
                runs.optimizer.zero_grad()
                runs.plain.zero_grad()
                runs.backward()
            for runs in (second, first):
                runs.optimizer.step()
                runs.plain.step()
        first.check()
        second.check()

        # The old optimizer is still alive, and its hooks with it.
        PairedRuns(first.model).train()
        del first.optimizer
        for _ in range(2):
            first.backward()

        pair = hvd.add_process_set([0, 2])
        PairedRuns(network(), ranks=(0, 2) if pair.included() else (1,), process_set=pair).train()

        if rank != 1:
            PairedRuns(network())
        hvd.shutdown()
        with pytest.raises(ValueError, match="call init"):
            second.optimizer.step()
        hvd.init()
        torch.manual_seed(0)
        # Rank 1 has made fewer optimizers, which must not matter in a new job.
        third = PairedRuns(network())
        for runs in (second, third) * 2:
            runs.train()
        assert [runs.optimizer._reducer.name[-1] for runs in (third, second)] == ["1", "2"]


def test_adasum_combines_the_ranks_steps(everywhere):
    @everywhere
    def _(rank):
        apart, alike = nn.Parameter(torch.zeros(3)), nn.Parameter(torch.zeros(3))
        optimizer = hvd.DistributedOptimizer(torch.optim.SGD([apart, alike], 0.5), op=hvd.Adasum)
        for _ in range(2):
            optimizer.zero_grad()
            (apart[rank] * (rank + 1) + alike.sum()).backward()
            optimizer.step()
        assert (apart.tolist(), alike.tolist()) == ([-1, -2, -3], [-1, -1, -1])


def test_buckets_are_reduced_during_the_backward_pass(everywhere):
    @everywhere
    def _(rank):
        early, late = nn.Parameter(torch.ones(1 << 20)), nn.Parameter(torch.ones(1 << 20))
        optimizer = hvd.DistributedOptimizer(torch.optim.SGD([early, late], 0), op=hvd.Sum)
        for step in range(2):
            optimizer.zero_grad()
            hidden = early * 1
            if step:
                hidden.register_hook(lambda _: wait_until(lambda: (late.grad == 3).all()))
            (hidden * late).sum().backward()
            optimizer.step()


def test_timing_does_not_change_the_bits(everywhere):
    @everywhere
    def _(rank):
        def train(slow_rank):
            torch.manual_seed(rank)
            model = nn.Sequential(*(nn.Linear(90, 90) for _ in range(4)))
            optimizer = hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), 1), groups=3)
            for layer in model:
                layer.weight.register_hook(lambda _: time.sleep(0.003 * (rank == slow_rank)))
            for _ in range(3):
                optimizer.zero_grad()
                model(torch.randn(2, 90)).tanh().mean().backward()
                optimizer.step()
            return model.state_dict()

        torch.testing.assert_close(train(0), train(2), rtol=0, atol=0)


def test_gradients_stay_in_shared_memory_and_nothing_leaks(on_cpus):
    @on_cpus
    def _(rank):
        torch.manual_seed(0)
        model = nn.Linear(4, 4096).double()  # A small bucket would be staged wherever it lay.
        optimizer = hvd.DistributedOptimizer(sgd(model.parameters()))
        x, seen = torch.randn(2, 4).double(), []
        for steps in (3, 50):
            for _ in range(steps):
                optimizer.zero_grad()
                model(x).sum().backward()
                optimizer.step()
            gc.collect()
            seen.append(([p.grad.data_ptr() for p in model.parameters()], len(gc.get_objects())))
        assert seen[0][0] == seen[1][0]
        assert seen[1][1] - seen[0][1] < 40
        maps = [line.split() for line in Path(f"/proc/{os.getpid()}/maps").read_text().splitlines()]
        shared = [[int(end, 16) for end in row[0].split("-")] for row in maps if "s" in row[1]]
        assert all(any(low <= at < high for low, high in shared) for at in seen[0][0])


def test_a_mismatch_of_models_names_the_parameter(on_cpus):
    @on_cpus
    def _(rank):
        odd = nn.Conv2d(2, 2, 2)
        for other, message in [
            (nn.Conv2d(2, 3, 2), r"rank 1 .*'1.weight' float32\[3, 2, 2, 2\]"),
            (nn.Conv2d(2, 2, 2, bias=False), r"'1.bias' float32\[2\]\n.*missing"),
            (copy.deepcopy(odd).to(memory_format=torch.channels_last), "1.weight with strides"),
        ]:
            model = nn.Sequential(nn.Conv2d(1, 2, 1), other if rank == 1 else odd)
            optimizer = hvd.DistributedOptimizer(sgd(model.parameters()), model.named_parameters())
            with pytest.raises(RuntimeError, match=message):
                model(torch.ones(1, 1, 2, 2)).sum().backward()
            del optimizer
        PairedRuns(network()).train()


def test_misuse(on_cpus):
    @on_cpus
    def _(rank):
        model = network()
        plain, named = sgd(model.parameters()), list(model.named_parameters())
        for options, message in [
            ({"named_parameters": model.parameters()}, "must hold pairs"),
            ({"named_parameters": named + named[:1]}, r"unique, unlike \['0.weight'\]"),
            ({"named_parameters": named[1:]}, r"lacks 1 .* shape \[8, 4\]"),
            ({"gradient_predivide_factor": 2, "op": hvd.Sum}, "needs op=Average"),
            ({"gradient_predivide_factor": 0}, "must be positive"),
            ({"backward_passes_per_step": 0}, "at least 1"),
            ({"groups": 0}, "positive integer"),
            ({"groups": [model[0].bias]}, "holds a Parameter"),
            ({"groups": [[model[0].bias]] * 2}, "groups 0 and 1 share"),
        ]:
            with pytest.raises(ValueError, match=message):
                hvd.DistributedOptimizer(plain, **options)

        runs = PairedRuns(network())
        with pytest.raises(ValueError, match="already"):
            hvd.DistributedOptimizer(runs.optimizer)
        for _ in range(2):  # before there are buckets, and after
            hidden = runs.model[:2](torch.ones(4).double())
            hidden.register_hook(lambda _: 1 / 0)
            with pytest.raises(ZeroDivisionError):
                runs.model[2:](hidden).backward()
            with pytest.raises(AssertionError, match="still being reduced"):
                runs.optimizer.zero_grad()
            with pytest.raises(AssertionError, match=r"4\.bias .* backward_passes_per_step=1"):
                runs.backward()
            runs.optimizer.synchronize()
            runs.train(1)


def test_a_closure_that_only_returns_the_loss_reduces_once(on_cpus):
    @on_cpus
    def _(rank):
        weight = torch.nn.Parameter(torch.zeros(1))
        optimizer = hvd.DistributedOptimizer(torch.optim.SGD([weight], 1.0), op=hvd.Sum)
        optimizer.backward_passes_per_step = 1
        loss = weight.sum()
        loss.backward()
        optimizer.step(lambda loss=loss: loss)
        assert weight.item() == -hvd.size()


def test_gradients_are_final_when_backward_returns(everywhere):
    def clamp(model):
        for parameter in model.parameters():
            parameter.grad.data.clamp_(-0.05, 0.05)

    def replace(model):
        model[0].bias.grad = model[0].bias.grad.square()

    def clip(model):
        assert nn.utils.clip_grad_norm_(model.parameters(), 0.1) > 0.1

    @everywhere
    def _(rank):
        for change, passes in [(clamp, 1), (replace, 1), (clip, 1), (clamp, 2)]:
            runs = PairedRuns(network(), backward_passes_per_step=passes)
            for _ in range(3):
                for _ in range(passes):
                    runs.backward()
                runs.check_gradients()
                for model, optimizer in (runs.model, runs.optimizer), (runs.alone, runs.plain):
                    change(model)
                    optimizer.step()
                    optimizer.zero_grad()
            runs.check()


def count_reductions(optimizer):
    reducer, calls = optimizer._reducer, []
    finish = reducer.finish
    reducer.finish = lambda *arguments: calls.append(1) or finish(*arguments)
    return calls


def test_a_nested_backward_pass_does_not_end_the_step(on_cpus):
    def checkpointed(model, x, rank, step):
        def head(hidden):
            return checkpoint(model[3:], model[2](hidden), use_reentrant=True)

        hidden = checkpoint(model[:2], x.requires_grad_(), use_reentrant=True)
        return (checkpoint(head, hidden, use_reentrant=True) - 1).square().mean()

    @on_cpus
    def _(rank):
        for passes in (1, 2):
            runs = PairedRuns(network(), loss=checkpointed, backward_passes_per_step=passes)
            runs.train(1, passes)
            reductions = count_reductions(runs.optimizer)
            for _ in range(passes):
                runs.backward()
            runs.check_gradients()
            runs.optimizer.step()
            assert len(reductions) == 1


def test_further_passes_in_a_step(everywhere):
    @everywhere
    def _(rank):
        PairedRuns(network()).train(passes=3)

        # A sum must not be summed again.
        first, second, third = (nn.Parameter(torch.zeros(2)) for _ in range(3))
        optimizer = hvd.DistributedOptimizer(torch.optim.SGD([first, second, third], 1), op=hvd.Sum)
        for step in (1, 2, 3):
            optimizer.zero_grad()
            (first.sum() * rank).backward()
            (second.sum() * 2).backward()
            third.grad = torch.full((2,), 3.0)
            optimizer.step()
            assert [-x[0].item() / step for x in (first, second, third)] == [3, 6, 9]
        optimizer.zero_grad()
        first.sum().backward()
        with pytest.raises(AssertionError, match=r"parameter 0, .* backward_passes_per_step=1"):
            first.sum().backward()


def test_a_rank_with_no_backward_pass_may_call_other_collectives_before_step(everywhere):
    def idle_on_one_rank(model, x, rank, step):
        return torch.zeros(()) if rank == step % 4 else squared(model, x, rank, step)

    @everywhere
    def _(rank):
        runs = PairedRuns(network(), loss=idle_on_one_rank, groups=2)
        for _ in range(5):
            runs.backward()
            assert hvd.allreduce(torch.ones(1), op=hvd.Sum) == 3
            for optimizer in (runs.optimizer, runs.plain):
                optimizer.step()
                optimizer.zero_grad()
        runs.check()


def test_a_backward_pass_that_reaches_other_optimizers_on_each_rank(on_cpus):
    @on_cpus
    def _(rank):
        weights = [nn.Parameter(torch.zeros(2)) for _ in range(2)]
        optimizers = [hvd.DistributedOptimizer(torch.optim.SGD([x], 3)) for x in weights]
        totals = torch.zeros(2)
        for order in (1, -1):
            for used in ["01", "10", "01"], ["01", "1", "10"], ["0", "1", "01"], ["0", "1", ""]:
                if used[rank]:
                    sum(weights[int(each)].sum() for each in used[rank]).backward()
                if all("1" in each for each in used):
                    assert (weights[1].grad == 1).all()
                for optimizer in optimizers[::order]:
                    optimizer.step()
                    optimizer.zero_grad()
                totals += torch.tensor(["".join(used).count(each) for each in "01"])
                torch.testing.assert_close(torch.stack(weights)[:, 0], -totals)


def test_an_older_optimizer_of_the_same_parameters_changes_nothing(on_cpus):
    @on_cpus
    def _(rank):
        old = PairedRuns(network())
        old.train(2)
        new = PairedRuns(old.model)
        for optimizer in (new.optimizer, new.plain):
            optimizer.zero_grad()
        new.backward()
        new.check_gradients()

        weight, optimizers = nn.Parameter(torch.zeros(1)), []
        for options in ({}, {"algorithm": "local_sgd"}):
            optimizers.append(hvd.DistributedOptimizer(torch.optim.SGD([weight], 1), **options))
        (weight * rank).sum().backward()
        assert weight.grad == rank


def test_a_gradient_that_the_program_kept_keeps_its_values(everywhere):
    ways = [lambda x: x, lambda x: x.detach(), lambda x: x.data, lambda x: x.view(-1)[1:]]

    @everywhere
    def _(rank):
        on_host = [lambda x: x.numpy(), lambda x: x.share_memory_()] * torch.ones(1).is_cpu
        for keep, options in itertools.product(
            ways + on_host, ({}, {"compression": hvd.Compression.fp16})
        ):
            runs = PairedRuns(network(), backward_passes_per_step=2, **options)
            kept = []
            for step in range(4):
                runs.train(1, passes=2, rtol=0, atol=2e-3 if options else 1e-12)
                if rank == 1 or step == 2:
                    grad = runs.model[2].weight.grad
                    kept.append((keep(grad), keep(grad.clone())))
                    del grad
            torch.testing.assert_close(*zip(*kept, strict=True), rtol=0, atol=0)

        # As in one process, a gradient that is zeroed in place stays the same tensor.
        runs = PairedRuns(network())
        runs.train(2)
        address = runs.model[0].bias.grad.data_ptr()
        live = runs.model[0].bias.grad.data
        runs.train(2, set_to_none=False)
        torch.testing.assert_close(live, runs.alone[0].bias.grad)
        runs.train(1)
        assert runs.model[0].bias.grad.untyped_storage().nbytes() == 8 * 8
        del live
        runs.train(1)
        assert runs.model[0].bias.grad.data_ptr() == address


@pytest.mark.parametrize("compression", ["none", "fp16", "bf16"])
def test_buckets_are_reduced_in_memory_that_peers_map(on_cpus, compression):
    @on_cpus
    def _(rank):
        weight = nn.Parameter(torch.zeros(100_000))
        optimizer = hvd.DistributedOptimizer(
            torch.optim.SGD([weight], 0), compression=getattr(hvd.Compression, compression)
        )
        for step in range(6):
            before = direct_bytes()
            optimizer.zero_grad()
            (weight.sum() * (step + rank)).backward()
            optimizer.step()
            assert (weight.grad == step + 1).all()
        assert direct_bytes() > before


def test_a_forked_child_has_gradients_of_its_own(on_cpus):
    @on_cpus
    def _(rank):
        from commlib.torch.parallel import DistributedDataParallel

        weight = nn.Parameter(torch.zeros(5000))
        optimizer = hvd.DistributedOptimizer(torch.optim.SGD([weight], 0))
        layer = DistributedDataParallel(nn.Sequential(nn.Linear(1, 1), nn.BatchNorm1d(1)))

        def backward(factor):
            weight.grad = None
            (weight.sum() * factor).backward()
            layer(torch.randn(2, 1)).sum().backward()

        def in_child(factor, go):
            os.read(go, 1)
            assert (weight.grad == factor).all()
            kept = weight.grad.numpy()
            weight.sum().backward()
            assert (weight.grad == factor + 1).all()
            optimizer.zero_grad(set_to_none=False)
            kept[:] = 7
            backward(1000)
            assert (weight.grad == 1000).all()
            with pytest.raises(hvd.HorovodInternalError, match="fork"):
                optimizer.step()

        backward(1)
        optimizer.step()
        backward(2)
        (go, start), children = os.pipe(), []
        for factor in (2, 2, 4):
            weight.grad.data.fill_(factor)
            with warnings.catch_warnings(action="ignore"):  # of the parent's threads
                pid = os.fork()
            if not pid:
                try:
                    in_child(factor, go)
                    os._exit(0)
                finally:
                    traceback.print_exc()
                    os._exit(1)
            children.append(pid)
        optimizer.step()
        backward(3)
        before = layer.module[1].bias.grad.clone()
        os.write(start, bytes(3))
        assert [os.waitpid(pid, 0)[1] for pid in children] == [0, 0, 0]
        assert (weight.grad == 3).all()
        assert layer.module[1].bias.grad == before
        for end in (go, start):
            os.close(end)


def test_sparse_adam_with_sparse_as_dense(on_cpus):
    def looked_up(model, x, rank, step):
        return (model((x[0].abs() * 3).long().clamp(max=9)) * x[1] * (step != 2)).sum()

    @on_cpus
    def _(rank):
        model = nn.Embedding(10, 4, sparse=True).double()
        PairedRuns(
            model, lambda p: torch.optim.SparseAdam(p), looked_up, sparse_as_dense=True
        ).train()


def test_join_brings_the_ranks_that_missed_steps_up_to_date(on_cpus):
    @on_cpus
    def _(rank):
        weight, alone, adasummed = (nn.Parameter(torch.ones(3)) for _ in range(3))
        optimizer, plain = hvd.DistributedOptimizer(sgd([weight])), sgd([alone])
        adasum = hvd.DistributedOptimizer(sgd([adasummed]), op=hvd.Adasum)
        for steps in ([0, 12, 3], [11, 2, 11]):
            for step in range(max(steps)):
                plain.zero_grad()
                (alone.square().sum() * sum(step < count for count in steps) / 3).backward()
                plain.step()
            for _ in range(steps[rank]):
                for each, x in (optimizer, weight), (adasum, adasummed):
                    each.zero_grad()
                    x.square().sum().backward()
                    each.step()
            hvd.join(hvd.local_rank())  # also where there is no GPU
            torch.testing.assert_close(weight, alone)
            torch.testing.assert_close(optimizer.state[weight], plain.state[alone])
            assert len(hvd.allgather(adasummed.detach()).unique()) == 1


def test_adasum_goes_on_when_one_rank_overflows(on_cpus):
    @on_cpus
    def _(rank):
        weight, scaler = nn.Parameter(torch.zeros(3)), torch.amp.GradScaler("cpu", 64.0)
        optimizer = hvd.DistributedOptimizer(torch.optim.SGD([weight], 1), op=hvd.Adasum)
        for step in range(2):
            optimizer.zero_grad()
            scaler.scale(weight[rank] * (torch.inf if rank == step == 1 else 1)).backward()
            scaler.step(optimizer)
            scaler.update()
        assert (weight.tolist(), scaler.get_scale()) == ([-2, -1, -2], 32 if rank == 1 else 64)


def test_loading_a_state_ends_the_step_that_has_begun(on_cpus):
    @on_cpus
    def _(rank):
        runs = PairedRuns(network(), op=hvd.Sum, backward_passes_per_step=2, sparse_as_dense=True)
        runs.plain.register_step_pre_hook(
            lambda *_: [p.grad.mul_(3) for p in runs.alone.parameters()] and None
        )
        for optimizer in (runs.optimizer, runs.plain):
            optimizer.param_groups[0]["lr"] = 0.01
        optimizer = runs.optimizer
        assert (optimizer.gradient_predivide_factor, optimizer.sparse_as_dense) == (1, True)
        for load in (
            lambda: optimizer.load_state_dict(optimizer.state_dict()),
            lambda: hvd.broadcast_optimizer_state(optimizer, 0),
        ):
            for before, after in [(1, 2), (2, 2), (2, 1), (2, 0)]:
                for _ in range(before):
                    runs.backward()
                load()
                if after:
                    runs.model.zero_grad()
                    runs.plain.zero_grad()
                for _ in range(after):
                    runs.backward()
                for each in (optimizer, runs.plain):
                    each.step()
                    each.zero_grad()
                runs.check()
