"""Training loops of many shapes give one process's weights, or an error on every rank."""

import contextlib
import random

import pytest

from commlib import DivergenceError

torch = pytest.importorskip("torch")
nn = torch.nn

RANKS = range(3)


class Run:
    """A loop on one rank of the job, or on all ranks' data in one process."""

    def __init__(self, rank=None):
        self.ranks = RANKS if rank is None else [rank]
        self.is_job = rank is not None

    def optimizer(self, model, op="Average", **options):
        import commlib.torch as hvd

        self.share = 1 / len(self.ranks) if op == "Average" else 1
        plain = torch.optim.SGD(model.parameters(), 0.05)
        if not self.is_job:
            return plain
        return hvd.DistributedOptimizer(plain, op=getattr(hvd, op), **options)

    def backward(self, model, seed, skipped=None):
        for rank in self.ranks:
            if rank != skipped:
                (loss(model, seed, rank) * self.share).backward()

    def synchronize_and_step(self, optimizer, model):
        if self.is_job:
            optimizer.synchronize()
        clip(model)
        with optimizer.skip_synchronize() if self.is_job else contextlib.nullcontext():
            optimizer.step()


def layers(count):
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(3, 3, dtype=torch.float64) for _ in range(count)))


def loss(model, seed, rank):
    generator = torch.Generator().manual_seed(3 * seed + rank)
    return model(torch.randn(4, 3, generator=generator, dtype=torch.float64)).square().mean()


def clip(model):
    nn.utils.clip_grad_norm_(model.parameters(), 0.05)


def optimizers_that_share_a_trunk(run):
    model = layers(3)
    tasks = [model[:2], model[::2]]
    optimizers = [run.optimizer(task) for task in tasks]
    for step in range(6):
        optimizers[step % 2].zero_grad()
        run.backward(tasks[step % 2], step)
        clip(tasks[step % 2])
        optimizers[step % 2].step()
    return model


def three_optimizers_of_two_parts(run):
    model = layers(2)
    tasks = [(model[0], model), (model[1], model[1]), (model, model)]
    optimizers = [run.optimizer(trained) for trained, _ in tasks]
    for step in range(9):
        trained, used = tasks[step % 3]
        optimizers[step % 3].zero_grad()
        run.backward(used, step)
        clip(trained)
        optimizers[step % 3].step()
    return model


def an_unfrozen_and_an_added_layer(run):
    model = layers(3)
    model[1:].requires_grad_(False)
    optimizer = run.optimizer(model[:2])
    for step in range(6):
        model.requires_grad_(False)[step // 2].requires_grad_()
        if step == 4:
            optimizer.add_param_group({"params": model[2].parameters()})
        optimizer.zero_grad()
        run.backward(model, step)
        clip(model)
        optimizer.step()
    return model


def a_pass_that_the_module_drops(run, op="Average", set_to_none=True, dropped=1):
    model = layers(1)
    optimizer = run.optimizer(model, op, backward_passes_per_step=2)
    for step in range(4):
        for _ in range(dropped):
            run.backward(model, 99)
        model.zero_grad(set_to_none)
        run.backward(model, step)
        run.backward(model, step + 10)
        clip(model)
        optimizer.step()
        model.zero_grad()
    return model


def a_pass_that_the_module_zeroes(run):
    return a_pass_that_the_module_drops(run, set_to_none=False)


def summed_gradients_that_the_module_zeroes(run):
    return a_pass_that_the_module_drops(run, "Sum", set_to_none=False, dropped=2)


def fail_half_way(model, forward):
    def fail(_):
        raise MemoryError

    hook = model[0].weight.register_hook(fail)
    with pytest.raises(MemoryError):
        loss(forward, 99, 0).backward()
    hook.remove()


def a_last_pass_that_fails(run):
    model = layers(2)
    optimizer = run.optimizer(model, backward_passes_per_step=2)
    for step in range(3):
        run.backward(model, 99)
        fail_half_way(model, model)
        if run.is_job:
            optimizer.synchronize()
        optimizer.zero_grad()
        run.backward(model, step)
        run.backward(model, step + 10)
        optimizer.step()
    return model


def a_modules_pass_that_fails(run):
    from commlib.torch.parallel import DistributedDataParallel

    model, run.share = layers(2), 1 / len(run.ranks)
    wrapped = DistributedDataParallel(model) if run.is_job else model
    for step in range(3):
        fail_half_way(model, wrapped)
        if run.is_job:
            wrapped.synchronize()
        model.zero_grad()
        run.backward(wrapped, step)
        torch.optim.SGD(model.parameters(), 0.05).step()
    return model


def gradients_assigned_over_final_ones(run):
    model = layers(1)
    optimizer, parameters = run.optimizer(model), list(model.parameters())
    for step in range(4):
        run.backward(model, 99)
        total = sum(loss(model, step, rank) for rank in run.ranks) * run.share
        for parameter, grad in zip(parameters, torch.autograd.grad(total, parameters), strict=True):
            parameter.grad = grad
        optimizer.step()
    return model


def a_second_call_on_some_ranks(run, op="Average", synchronize=False):
    model = layers(2)
    optimizer = run.optimizer(model, op)
    for step in range(6):
        optimizer.zero_grad()
        run.backward(model[0], step)
        run.backward(model[1], step, skipped=step)
        run.synchronize_and_step(optimizer, model) if synchronize else optimizer.step()
    return model


def a_second_call_on_some_ranks_summed(run):
    return a_second_call_on_some_ranks(run, "Sum", synchronize=True)


def summed_passes_of_two_calls_each(run):
    model = layers(2)
    optimizer = run.optimizer(model, "Sum", backward_passes_per_step=2)
    for step in range(3):
        optimizer.zero_grad()
        for call in range(4):
            run.backward(model[call % 2], 4 * step + call)
        clip(model)
        optimizer.step()
    return model


def an_overflow_in_a_short_step(run):
    model, scaler = layers(1).float(), torch.amp.GradScaler("cpu")
    optimizer = run.optimizer(model, backward_passes_per_step=3)
    for step in range(4):
        optimizer.zero_grad()
        for rank in run.ranks:
            factor = torch.inf if (step, rank) == (1, 2) else run.share
            scaler.scale(loss(lambda x: model(x.float()), step, rank) * factor).backward()
        scaler.step(optimizer)
        scaler.update()
    return model


def a_scaler_on_a_rank_with_no_pass(run):
    model, scaler = layers(1).float(), torch.amp.GradScaler("cpu")
    optimizer = run.optimizer(model)
    for step in range(4):
        optimizer.zero_grad(set_to_none=step % 2)
        for rank in (rank for rank in run.ranks if step != rank + 1):
            scaler.scale(loss(lambda x: model(x.float()), step, rank) * run.share).backward()
        scaler.step(optimizer)
        scaler.update()
    return model


def weights_perturbed_during_the_pass(run):
    model = layers(1)
    optimizer = run.optimizer(model)
    for step in range(11):
        optimizer.zero_grad()
        for rank in run.ranks:
            clean = model[0].weight.detach().clone()
            model[0].weight.data += 0.1 * rank
            (loss(model, step, rank) * run.share).backward()
            model[0].weight.data.copy_(clean)
        optimizer.step()
    return model


def an_extra_forward_pass_on_one_rank(run):
    from commlib.torch.parallel import DistributedDataParallel

    model, run.share = layers(1), 1 / len(run.ranks)
    wrapped = DistributedDataParallel(model) if run.is_job else model
    if 0 in run.ranks:
        loss(wrapped, 0, 0)
    with wrapped.no_sync() if run.is_job else contextlib.nullcontext():
        run.backward(wrapped, 1)
    run.backward(wrapped, 2)
    torch.optim.SGD(model.parameters(), 0.05).step()
    return model


def compiled_functions(run):
    model = layers(1)
    optimizer = run.optimizer(model)
    x = torch.arange(9.0, dtype=torch.float64).view(3, 3)[list(run.ranks)]

    def backward():
        optimizer.zero_grad()
        model(x).square().mean().backward()

    for function in [backward, lambda: optimizer.step()] * 3:
        (torch.compile(function, backend="aot_eager") if run.is_job else function)()
    return model


@pytest.mark.parametrize(
    "loop",
    [
        optimizers_that_share_a_trunk,
        three_optimizers_of_two_parts,
        an_unfrozen_and_an_added_layer,
        a_pass_that_the_module_drops,
        a_pass_that_the_module_zeroes,
        summed_gradients_that_the_module_zeroes,
        a_last_pass_that_fails,
        a_modules_pass_that_fails,
        gradients_assigned_over_final_ones,
        a_second_call_on_some_ranks,
        a_second_call_on_some_ranks_summed,
        summed_passes_of_two_calls_each,
        an_overflow_in_a_short_step,
        a_scaler_on_a_rank_with_no_pass,
        weights_perturbed_during_the_pass,
        an_extra_forward_pass_on_one_rank,
        pytest.param(compiled_functions, marks=pytest.mark.thorough),
    ],
)
def test_a_loop_gives_one_processs_weights(on_cpus, loop):
    @on_cpus
    def _(rank):
        torch.testing.assert_close(loop(Run(rank)).state_dict(), loop(Run()).state_dict())


def random_passes(run, seed):
    """Each rank reaches other heads, in any number of calls, but none too often."""
    import commlib.torch as hvd

    choices, heads = random.Random(seed), layers(3)
    op, passes = choices.choice(["Average", "Sum"]), choices.randint(1, 3)
    has_metric, synchronizes, drops = (choices.random() < 0.5 for _ in range(3))
    optimizer = run.optimizer(heads, op, backward_passes_per_step=passes)
    for step in range(4):
        optimizer.zero_grad(set_to_none=drops)
        for rank in RANKS:
            for number in range(choices.choice([passes, passes, choices.randint(0, passes)])):
                reached = [head for head in heads if choices.random() < 0.8]
                calls = [[head] for head in reached] if choices.random() < 0.4 else [reached]
                for call in filter(None, calls) if rank in run.ranks else ():
                    total = sum(loss(head, 3 * step + number, rank) for head in call)
                    (total * run.share).backward()
        if has_metric and run.is_job:
            hvd.allreduce(torch.ones(1))
        run.synchronize_and_step(optimizer, heads) if synchronizes else optimizer.step()
    return heads


def test_random_passes_give_one_processs_weights(on_cpus):
    @on_cpus
    def _(rank):
        for seed in range(24):
            ours, alone = (random_passes(run, seed).state_dict() for run in (Run(rank), Run()))
            torch.testing.assert_close(ours, alone, msg=f"seed {seed}")


def unscale(model):
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(torch.ones(1))
    scaler.unscale_(torch.optim.SGD(model.parameters()))


def clamp_data(model):
    for parameter in model.parameters():
        if parameter.grad is not None:
            parameter.grad.data.clamp_(-0.01, 0.01)


@pytest.mark.parametrize("change", [clip, unscale, clamp_data])
@pytest.mark.parametrize("cause", ["a short step", "no pass on a rank", "a second call on some"])
def test_changing_gradients_that_are_not_final_raises_on_every_rank(on_cpus, cause, change):
    @on_cpus
    def _(rank):
        run, model = Run(rank), layers(2)
        optimizer = run.optimizer(model, backward_passes_per_step=1 + (cause == "a short step"))
        if cause == "a second call on some":
            run.backward(model[0], 0)
            run.backward(model[1], 0, skipped=1)
        else:
            run.backward(model, 0, skipped=1 if cause == "no pass on a rank" else None)
        change(model)
        with pytest.raises(RuntimeError, match="before they were final"):
            optimizer.step()
        torch.testing.assert_close(model.state_dict(), layers(2).state_dict(), rtol=0, atol=0)


def test_adding_to_a_summed_gradient_that_was_replaced_raises(on_cpus):
    @on_cpus
    def _(rank):
        run, model = Run(rank), layers(1)
        optimizer = run.optimizer(model, "Sum")
        run.backward(model, 0)
        for parameter in model.parameters():
            parameter.grad = parameter.grad.clamp(-1, 1)
        with pytest.raises(AssertionError, match="which has been reduced"):
            run.backward(model, 1)
        optimizer.end_step()


def separate_calls(run, model, optimizer, step):
    run.backward(model[0], step)
    run.backward(model[1], step)


def a_clipped_pass_and_another(run, model, optimizer, step):
    run.backward(model, step)
    clip(model)
    torch.autograd.grad(loss(model, 99, 0), list(model.parameters()))
    clip(model)
    run.backward(model, step + 10)


def a_zeroed_pass_and_another(run, model, optimizer, step):
    run.backward(model, 99)
    model.zero_grad(set_to_none=False)
    run.backward(model, step)


def a_replaced_gradient(run, model, optimizer, step):
    run.backward(model, step)
    model[0].weight.grad = model[0].weight.grad.clamp(-0.1, 0.1)


def gradients_assigned_after_a_pass(run, model, optimizer, step):
    run.backward(model, 99)
    optimizer.zero_grad()
    total = sum(loss(model, step, rank) for rank in run.ranks) * run.share
    (model[0].weight.grad,) = torch.autograd.grad(total, model[0].weight)


@pytest.mark.parametrize("has_rival", [False, True])
@pytest.mark.parametrize(
    "passes",
    [
        separate_calls,
        a_clipped_pass_and_another,
        a_zeroed_pass_and_another,
        a_replaced_gradient,
        gradients_assigned_after_a_pass,
    ],
)
def test_gradients_keep_their_values_beside_ranks_that_have_joined(on_cpus, passes, has_rival):
    def train(run):
        model = layers(2)
        # The older one averages the first layer's gradients too.
        optimizers = [run.optimizer(part) for part in [model, model[0]][: 1 + has_rival]]
        everyone = run.ranks
        for step in range(max(everyone) + 1):
            run.ranks = [rank for rank in everyone if rank >= step]
            optimizers[0].zero_grad()
            passes(run, model, optimizers[0], step)
            optimizers[-1].step()
        return model

    @on_cpus
    def _(rank):
        import commlib.torch as hvd

        ours = train(Run(rank))
        assert hvd.join() == 2
        if rank == 2:
            torch.testing.assert_close(ours.state_dict(), train(Run()).state_dict())


def test_skipping_an_open_step_on_one_rank_raises_on_every_rank(on_cpus):
    @on_cpus
    def _(rank):
        run, model = Run(rank), layers(2)
        optimizer = run.optimizer(model)
        run.backward(model[0], 0)
        if rank == 1:
            optimizer.zero_grad()
        with pytest.raises(RuntimeError, match="some ranks have dropped their gradients"):
            run.backward(model[0], 1) if rank == 1 else optimizer.step()


def test_learning_rates_that_differ_a_little_are_noticed(on_cpus):
    @on_cpus
    def _(rank):
        run, model = Run(rank), layers(1)
        optimizer = run.optimizer(model)
        optimizer.param_groups[0]["lr"] = 1e-6 * (1 + (rank == 2) / 100)

        def train():
            for step in range(10):
                optimizer.zero_grad()
                run.backward(model, step)
                optimizer.step()

        with pytest.raises(DivergenceError, match="lr of group 0") as caught:
            train()
        assert caught.value.ranks == [2]
