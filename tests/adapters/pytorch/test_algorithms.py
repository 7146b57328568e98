"""`algorithm=`: three ranks, against one process that simulates all three."""

import copy
import io
import warnings

import numpy as np
import pytest

import commlib
from commlib.training import algorithms

torch = pytest.importorskip("torch")
hvd = pytest.importorskip("commlib.torch")

RANKS, STEPS, LR, DOUBLE = range(3), 8, 0.1, torch.float64
to_vector = torch.nn.utils.parameters_to_vector


def new_model(dtype=torch.float32):
    torch.manual_seed(0)
    layers = torch.nn.Linear(5, 7), torch.nn.Tanh(), torch.nn.Linear(7, 2)
    return torch.nn.Sequential(*layers).to(dtype)


def loss_of(model, rank, step):
    generator = torch.Generator().manual_seed(100 * step + rank)
    batch = torch.randn(4, 7, generator=generator, device="cpu").to(next(model.parameters()))
    return (model(batch[:, :5]) - batch[:, 5:]).square().mean()


def weights_of(model):
    return to_vector(model.parameters()).detach().cpu()


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=LR, momentum=0.5)


def adam(parameters):
    return torch.optim.Adam(parameters, lr=0.01)


def distribute(algorithm, make=sgd, model=None, **arguments):
    model = model or new_model()
    return model, hvd.DistributedOptimizer(
        make(model.parameters()), model.named_parameters(), algorithm=algorithm, **arguments
    )


def train(model, optimizer, rank, steps=range(STEPS)):
    for step in steps:
        optimizer.zero_grad()
        loss_of(model, rank, step).backward()
        optimizer.step()
    return weights_of(model)


def assert_close(actual, expected, tolerance=2e-6):
    actual, expected = torch.stack(list(actual)), torch.stack(list(expected))
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0)


class Simulation:
    """The ranks' weights are the rows of `x`, and the optimizer is `sgd`'s, written out."""

    def __init__(self, dtype=torch.float32):
        self.x = weights_of(new_model(dtype)).repeat(3, 1)
        self._velocity = torch.zeros_like(self.x)

    def gradients(self, step):
        rows = []
        for rank in RANKS:
            model = new_model(self.x.dtype)
            torch.nn.utils.vector_to_parameters(self.x[rank], model.parameters())
            rows.append(
                to_vector(torch.autograd.grad(loss_of(model, rank, step), model.parameters()))
            )
        return torch.stack(rows)

    def change(self, gradients):
        self._velocity = 0.5 * self._velocity + gradients
        return -LR * self._velocity


def mean(rows):
    return rows.mean(0).repeat(3, 1)


# ---- The update rules ----


def test_gradient_allreduce(on_cpus):
    results = on_cpus(lambda rank: train(*distribute("gradient_allreduce"), rank))
    plain = on_cpus(lambda rank: train(*distribute(None), rank))
    sim = Simulation()
    for step in range(STEPS):
        sim.x = sim.x + sim.change(mean(sim.gradients(step)))
    assert_close(results, sim.x)
    assert_close(results, plain, 0)


def test_gradient_allreduce_takes_compression(on_cpus):
    @on_cpus
    def _(rank):
        named, plain = (
            train(*distribute(algorithm, compression=hvd.Compression.onebit(min_bytes=0)), rank)
            for algorithm in ("gradient_allreduce", None)
        )
        assert torch.equal(named, plain)
        assert not torch.allclose(named, train(*distribute(None), rank))


@pytest.mark.parametrize("interval", [1, 3])
@pytest.mark.parametrize("mode", ["all", "shift_one"])
def test_decentralized(on_cpus, mode, interval):
    algorithm = algorithms.Decentralized(peer_selection_mode=mode, communication_interval=interval)
    results = on_cpus(lambda rank: train(*distribute(algorithm), rank))
    sim = Simulation()
    for step in range(STEPS):
        change = sim.change(sim.gradients(step))
        if step % interval == 0:
            partners = [0, 2, 1] if step // interval % 2 else [2, 1, 0]
            sim.x = mean(sim.x) if mode == "all" else (sim.x + sim.x[partners]) / 2
        sim.x = sim.x + change
    assert_close(results, sim.x)


def simulate_local_sgd(**outer_options):
    sim = Simulation()
    shared = torch.nn.Parameter(sim.x[0].clone())
    outer = torch.optim.SGD([shared], **outer_options)
    for step in range(STEPS):
        sim.x = sim.x + sim.change(sim.gradients(step))
        if step % 3 == 2:
            shared.grad = shared.detach() - sim.x.mean(0)
            outer.step()
            sim.x = shared.detach().repeat(3, 1)
    return sim.x


def test_diloco(everywhere):
    algorithm = algorithms.LocalSGD(communication_interval=3)

    @everywhere
    def results(rank):
        with torch.device("cpu"):
            model = new_model()
        return train(*distribute(algorithm, model=model.to(torch.empty(0).device)), rank)

    assert_close(results, simulate_local_sgd(lr=0.7, momentum=0.9, nesterov=True))


@pytest.mark.parametrize(("lr", "momentum"), [(1, 0), (0.5, 0.5)])
def test_local_sgd_with_other_outer_optimizers(on_cpus, lr, momentum):
    algorithm = algorithms.LocalSGD(
        communication_interval=3, outer_lr=lr, outer_momentum=momentum, nesterov=False
    )
    results = on_cpus(lambda rank: train(*distribute(algorithm), rank))
    assert_close(results, simulate_local_sgd(lr=lr, momentum=momentum))


def test_async_model_average(on_cpus):
    @on_cpus
    def results(rank):
        algorithm = algorithms.AsyncModelAverage(sync_interval_ms=0, warmup_steps=2)
        model, optimizer = distribute(algorithm)
        for step in range(STEPS):
            train(model, optimizer, rank, [step])
            if step >= 2:
                # The timing of the simulation: each round takes one step.
                optimizer._replica.scratch["round"].mean.wait()
        return weights_of(model)

    sim, correction = Simulation(), 0
    for step in range(STEPS):
        gradients = sim.gradients(step)
        sim.x = sim.x + sim.change(mean(gradients) if step < 2 else gradients) + correction
        correction = mean(sim.x) - sim.x
    assert_close(results, sim.x)


# Those that round are run in double precision, so that no processor tips a value to another byte.


def rounded(rows):
    """The model is smaller than one of the codec's blocks."""
    low = rows.amin(1, keepdim=True)
    stride = (rows.amax(1, keepdim=True) - low) / 255
    return low + ((rows - low) / stride).round() * stride


def test_bytegrad(on_cpus):
    results = on_cpus(lambda rank: train(*distribute("bytegrad", sgd, new_model(DOUBLE)), rank))
    sim = Simulation(DOUBLE)
    for step in range(STEPS):
        sim.x = sim.x + sim.change(rounded(mean(rounded(sim.gradients(step)))))
    assert_close(results, sim.x)


@pytest.mark.parametrize("interval", [1, 3])
def test_low_precision_decentralized(on_cpus, interval):
    algorithm = algorithms.LowPrecisionDecentralized(communication_interval=interval)
    results = on_cpus(lambda rank: train(*distribute(algorithm, sgd, new_model(DOUBLE)), rank))
    sim = Simulation(DOUBLE)
    sent = sim.x
    for step in range(STEPS):
        sim.x = sim.x + sim.change(sim.gradients(step))
        if step % interval == 0:
            halfway = (sent.roll(1, 0) + sent + sent.roll(-1, 0)) / 3 + (sim.x - sent)
            sim.x = sent = sent + rounded(halfway - sent)
    assert_close(results, sim.x)


@pytest.mark.parametrize("kind", ["Adam", "AdamW"])
def test_qadam_warms_up_as_pytorchs_own_adam(on_cpus, kind):
    def make(parameters):
        first, *rest = parameters
        groups = [{"params": [first], "lr": 0.02, "betas": (0.5, 0.9)}, {"params": rest}]
        return getattr(torch.optim, kind)(groups, lr=0.01, weight_decay=0.1)

    results = on_cpus(lambda rank: train(*distribute("qadam", make), rank))
    model = new_model()
    optimizer = make(model.parameters())
    for step in range(STEPS):
        optimizer.zero_grad()
        (sum(loss_of(model, rank, step) for rank in RANKS) / 3).backward()
        optimizer.step()
    assert_close(results, [weights_of(model)] * 3)


def test_qadam(on_cpus):
    algorithm = algorithms.QAdam(warmup_steps=3)
    results = on_cpus(lambda rank: train(*distribute(algorithm, adam, new_model(DOUBLE)), rank))
    sim, m, v = Simulation(DOUBLE), 0, 0
    for step in range(STEPS):
        g = sim.gradients(step)
        if step < 3:
            m, v = 0.9 * m + 0.1 * mean(g), 0.999 * v + 0.001 * mean(g) ** 2
            scale = (v / (1 - 0.999 ** (step + 1))).sqrt() + 1e-8
        else:
            own = ((0.9 * m + 0.1 * g) / scale).clamp(-(10**0.5), 10**0.5)
            m = rounded(mean(rounded(own))) * scale
        sim.x = sim.x - 0.01 * m / (1 - 0.9 ** (step + 1)) / scale
    assert_close(results, sim.x)


def test_qadam_takes_no_huge_step_for_a_weight_unused_in_the_warm_up(on_cpus):
    @on_cpus
    def _(rank):
        model, optimizer = distribute(algorithms.QAdam(warmup_steps=1), adam)
        optimizer.step()
        before = weights_of(model)
        moved = (train(model, optimizer, rank, [1]) - before).abs().max()
        assert float(moved) == pytest.approx(0.01 * 10**0.5 / (1 - 0.9**2), rel=1e-4)


# Bagua's defaults, and a gradient that never changes, so that only the rules differ.
WARMUP, BETA2, GRADIENT = 100, 0.999, np.array([3, -0.5, 0.02, -40])


def baguas_steps(count):
    """Bagua's QAdam on one rank, without its rounding. Row t - 1 is step t."""
    m, v, steps = 0, 0, []
    for t in range(1, count + 1):
        if t != WARMUP:
            m = 0.9 * m + 0.1 * GRADIENT
        if t < WARMUP:
            v = BETA2 * v + (1 - BETA2) * GRADIENT**2
        steps.append(-0.001 * m / (1 - 0.9**t) / (np.sqrt(v / (1 - BETA2**t)) + 1e-8))
    return np.array(steps)


def our_steps(count, factor=lambda step: 1):
    model = torch.nn.Linear(len(GRADIENT), 1, bias=False, dtype=DOUBLE)
    _, optimizer = distribute(algorithms.QAdam(warmup_steps=WARMUP), torch.optim.Adam, model)
    scheduler, steps = torch.optim.lr_scheduler.LambdaLR(optimizer, factor), []
    for _ in range(count):
        before = weights_of(model)
        model.weight.grad = torch.tensor(GRADIENT[None])
        optimizer.step()
        scheduler.step()
        steps.append((weights_of(model) - before).numpy())
    return np.array(steps)


def test_qadams_step_keeps_its_size_where_baguas_grows(on_cpus):
    ours, baguas = on_cpus(lambda rank: our_steps(400))[0], baguas_steps(10_000)
    np.testing.assert_allclose(ours, np.tile(-0.001 * np.sign(GRADIENT), (400, 1)), rtol=1e-4)
    t = np.arange(1, 10_001)
    factor = np.where(t < WARMUP, 1, np.sqrt((1 - BETA2**t) / (1 - BETA2 ** (WARMUP - 1))))
    np.testing.assert_allclose(baguas[:400], ours * factor[:400, None], rtol=1e-4)
    # The figures of the manual.
    ratios = baguas[[199, 999, 9999], 0] / ours[-1, 0]
    assert ratios.round(2).tolist() == [1.39, 2.59, 3.26]


def test_a_scheduler_gives_qadam_baguas_step_size(on_cpus):
    def factor(step):
        return max(1, (1 - BETA2 ** (step + 1)) / (1 - BETA2 ** (WARMUP - 1))) ** 0.5

    for steps in on_cpus(lambda rank: our_steps(400, factor)):
        np.testing.assert_allclose(steps, baguas_steps(400), rtol=1e-4)


def test_qadam_keeps_its_weight_decay_after_the_warm_up(on_cpus):
    def make(parameters):
        return torch.optim.Adam(parameters, lr=0.001, weight_decay=0.1)

    @on_cpus
    def _(rank):
        model = torch.nn.Linear(1, 1, bias=False)
        torch.nn.init.ones_(model.weight)
        _, optimizer = distribute(algorithms.QAdam(warmup_steps=2), make, model)
        for _ in range(50):
            model.weight.grad = torch.zeros(1, 1)
            optimizer.step()
        assert model.weight.item() == pytest.approx(1 - 50 * 0.001, abs=0.002)


def test_an_algorithm_of_the_users(on_cpus):
    class SignVote(hvd.algorithms.Algorithm):
        def __init__(self, scale):
            self.scale = scale

        def step(self, replica, peers):
            votes = peers.mean((replica.gradients() > 0).astype("float32"))
            replica.set_gradients(self.scale * (votes.round() * 2 - 1))
            replica.update()

    results = on_cpus(lambda rank: train(*distribute(SignVote(0.25)), rank))
    sim = Simulation()
    for step in range(STEPS):
        sim.x = sim.x + sim.change(0.25 * mean(sim.gradients(step).sign()).sign())
    assert_close(results, sim.x)


# ---- What they all do ----

SYNCHRONOUS = [
    algorithms.GradientAllReduce(),
    algorithms.Decentralized(peer_selection_mode="shift_one", communication_interval=2),
    algorithms.LocalSGD(communication_interval=3),
    algorithms.ByteGrad(),
    algorithms.LowPrecisionDecentralized(),
    algorithms.QAdam(warmup_steps=3),
]
ALL = [*SYNCHRONOUS, algorithms.AsyncModelAverage(sync_interval_ms=0)]


def through_a_file(value):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


@pytest.mark.parametrize("algorithm", SYNCHRONOUS, ids=repr)
def test_a_restored_job_goes_on_as_if_it_had_not_stopped(on_cpus, algorithm):
    @on_cpus
    def _(rank):
        model, optimizer = distribute(algorithm, adam)
        train(model, optimizer, rank, range(5))
        weights, state = through_a_file((model.state_dict(), optimizer.state_dict()))
        expected = train(model, optimizer, rank, range(5, 10))

        model, optimizer = distribute(algorithm, adam)
        model.load_state_dict(weights)
        optimizer.load_state_dict(state)
        assert_close([train(model, optimizer, rank, range(5, 10))], [expected], 0)


@pytest.mark.parametrize("algorithm", ALL, ids=repr)
def test_after_finish_the_roots_checkpoint_serves_all_ranks(on_cpus, algorithm):
    @on_cpus
    def results(rank):
        model, optimizer = distribute(algorithm, adam)
        train(model, optimizer, rank, range(5))
        optimizer.finish()
        finished = weights_of(model)
        weights, state = through_a_file((model.state_dict(), optimizer.state_dict()))

        model, optimizer = distribute(algorithm, adam)
        if rank == 0:
            model.load_state_dict(weights)
            optimizer.load_state_dict(state)
        hvd.broadcast_parameters(model.state_dict(), 0)
        hvd.broadcast_optimizer_state(optimizer, 0)
        got, had = optimizer.state_dict()["algorithm"], state["algorithm"]
        assert got["steps"] == 5
        torch.testing.assert_close(got["state"], had["state"], atol=0, rtol=0)
        train(model, optimizer, rank, range(5, 10))
        optimizer.finish()
        return torch.stack([finished, weights_of(model)])

    assert_close(results, results[:1] * 3, 0)
    assert not torch.equal(*results[0])


def test_state_that_does_not_fit_is_refused_and_changes_nothing(on_cpus):
    @on_cpus
    def _(rank):
        model, optimizer = distribute("local_sgd")
        train(model, optimizer, rank, range(2))
        state = copy.deepcopy(optimizer.state_dict())
        state["param_groups"][0]["lr"] = 5
        for change, problem in [
            ({"version": 2}, "has version 2, and this commlib reads only version 1"),
            ({"name": "QAdam"}, "saved by QAdam, and this optimizer runs LocalSGD"),
            ({"shapes": [[3]]}, "for other trained parameters"),
        ]:
            with pytest.raises(ValueError, match=problem):
                optimizer.load_state_dict(state | {"algorithm": state["algorithm"] | change})
        assert optimizer.param_groups[0]["lr"] == LR
        assert optimizer.state_dict()["algorithm"]["steps"] == 2

        # Checkpoints pass to and from an optimizer that has no algorithm.
        plain = sgd(model.parameters())
        plain.load_state_dict(state)
        optimizer.load_state_dict(plain.state_dict())
        assert optimizer.param_groups[0]["lr"] == 5
        assert optimizer.state_dict()["algorithm"]["steps"] == 0


BAD = [
    ({"algorithm": "gossip"}, "algorithm must be one of .*'local_sgd'.* not 'gossip'"),
    ({"algorithm": algorithms.LocalSGD}, r"not a class: pass LocalSGD\(\)"),
    ({"algorithm": 3}, "or an Algorithm, not 3"),
    ({"algorithm": algorithms.LocalSGD(communication_interval=0)}, "communication_interval of"),
    ({"algorithm": algorithms.LocalSGD(outer_lr=0)}, "outer_lr of LocalSGD must be positive"),
    ({"algorithm": algorithms.LocalSGD(outer_lr=float("nan"))}, "outer_lr .* not nan"),
    ({"algorithm": algorithms.LocalSGD(outer_momentum=1)}, "outer_momentum .* below 1"),
    ({"algorithm": algorithms.LocalSGD(nesterov="no")}, "nesterov of LocalSGD"),
    ({"algorithm": algorithms.Decentralized(peer_selection_mode="ring")}, "peer_selection_mode"),
    ({"algorithm": algorithms.Decentralized(communication_interval=1.5)}, "integer.* not 1.5"),
    ({"algorithm": algorithms.AsyncModelAverage(sync_interval_ms=-1)}, "sync_interval_ms"),
    ({"algorithm": algorithms.AsyncModelAverage(warmup_steps=True)}, "warmup_steps"),
    ({"algorithm": algorithms.LowPrecisionDecentralized(communication_interval=0)}, "interval"),
    ({"algorithm": algorithms.QAdam(warmup_steps=0), "make": adam}, "warmup_steps of QAdam"),
    ({"algorithm": "qadam"}, "QAdam needs Adam or AdamW, not SGD"),
    ({"algorithm": "qadam", "make": lambda p: torch.optim.Adam(p, amsgrad=True)}, "amsgrad"),
    ({"algorithm": "async", "op": hvd.Adasum}, "AsyncModelAverage needs op=Average, not Adasum"),
    ({"algorithm": "async", "compression": hvd.Compression.fp16}, "combined with compression"),
    ({"algorithm": "async", "make": torch.optim.LBFGS}, "cannot use LBFGS"),
]


@pytest.mark.parametrize("culprits", [[1], [0, 1, 2]])
def test_a_bad_option_is_named_on_every_rank(on_cpus, culprits):
    @on_cpus
    def _(rank):
        for arguments, problem in BAD:
            is_culprit = rank in culprits
            errors = (TypeError, ValueError) if is_culprit else commlib.MismatchError
            with pytest.raises(errors, match=problem):
                distribute(**arguments if is_culprit else {"algorithm": "local_sgd"})
        train(*distribute("decentralized"), rank, range(2))


@pytest.mark.parametrize(
    ("odd", "usual", "shown"),
    [
        ("async", "decentralized", r"ranks 0, 2 .*Decentralized.*\n.*rank 1 .*AsyncModelAverage"),
        (algorithms.LocalSGD(outer_lr=1), "local_sgd", r"outer_lr=0.7.*\n.*rank 1 .*outer_lr=1"),
        (None, "local_sgd", "ranks 0, 2 .*algorithm=LocalSGD"),
        ("gradient_allreduce", None, "rank 1 .*algorithm=GradientAllReduce"),
    ],
)
@pytest.mark.parametrize("broadcasts", [False, True])
def test_ranks_with_different_algorithms(on_cpus, odd, usual, shown, broadcasts):
    @on_cpus
    def _(rank):
        model = new_model()

        def script():
            optimizer = distribute(odd if rank == 1 else usual, model=model)[1]
            if broadcasts:
                hvd.broadcast_parameters(model.state_dict(), 0)
            train(model, optimizer, rank)

        with pytest.raises(commlib.MismatchError, match=shown):
            script()
        assert torch.equal(weights_of(model), weights_of(new_model()))


def test_ranks_with_different_models(on_cpus):
    @on_cpus
    def _(rank):
        model = torch.nn.Linear(*((2, 3) if rank else (3, 2)), bias=False)
        optimizer = distribute("decentralized", model=model)[1]
        with pytest.raises(commlib.MismatchError, match=r"rank 0 .*'weight' float32\[2, 3\]"):
            optimizer.step()


def test_a_rank_that_has_joined_does_not_pull_the_weights_to_zero(on_cpus):
    @on_cpus
    def _(rank):
        model, optimizer = distribute("decentralized")
        train(model, optimizer, rank, [0])
        if rank:
            with pytest.raises(commlib.MismatchError, match=r"rank 0 called join\(\)"):
                train(model, optimizer, rank, [1])
        hvd.join()


def test_the_trained_parameters_may_change_only_after_finish(on_cpus):
    @on_cpus
    def results(rank):
        model = new_model()
        model[0].requires_grad_(False)
        optimizer = distribute(algorithms.LocalSGD(communication_interval=2), model=model)[1]
        train(model, optimizer, rank, range(2))
        assert torch.equal(model[0].weight, new_model()[0].weight)
        model[0].requires_grad_(True)
        with pytest.raises(RuntimeError, match=r"call optimizer.finish\(\) before"):
            train(model, optimizer, rank, [2])
        model[0].requires_grad_(False)
        optimizer.finish()
        model[0].requires_grad_(True)
        train(model, optimizer, rank, range(2))
        assert not torch.equal(model[0].weight, new_model()[0].weight)
        return weights_of(model)

    assert_close(results, results[:1] * 3, 0)


@pytest.mark.parametrize("unscales_first", [False, True])
def test_an_overflow_on_one_rank_costs_only_its_own_update(on_cpus, unscales_first):
    @on_cpus
    def results(rank):
        model, optimizer = distribute("decentralized", lambda p: torch.optim.SGD(p, lr=LR))
        scaler = torch.amp.GradScaler("cpu", init_scale=4)
        for step in range(4):
            optimizer.zero_grad()
            factor = float("inf") if (rank, step) == (1, 2) else 1
            scaler.scale(loss_of(model, rank, step) * factor).backward()
            if unscales_first:
                optimizer.synchronize()
                scaler.unscale_(optimizer)
            with optimizer.skip_synchronize():
                scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == (2 if rank == 1 else 4)
        return weights_of(model)

    sim = Simulation()
    for step in range(4):
        gradients = sim.gradients(step)
        gradients[1] *= step != 2
        sim.x = mean(sim.x) - LR * gradients
    assert_close(results, sim.x)


@pytest.mark.parametrize("algorithm", SYNCHRONOUS, ids=repr)
def test_closures_and_schedulers(on_cpus, algorithm):
    @on_cpus
    def _(rank):
        model, optimizer = distribute(algorithm, adam)
        for step in range(5):
            optimizer.param_groups[0]["lr"] = 0.01 * 0.5**step
            expected = train(model, optimizer, rank, [step])

        model, optimizer = distribute(algorithm, adam)
        assert isinstance(optimizer, torch.optim.Adam)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        losses = []

        def closure():
            optimizer.zero_grad()
            losses.append(loss_of(model, rank, len(losses)))
            losses[-1].backward()
            return losses[-1]

        with warnings.catch_warnings(action="error"):
            for _ in range(5):
                assert optimizer.step(closure) is losses[-1]
                scheduler.step()
        assert_close([weights_of(model)], [expected], 0)


def test_other_dtypes_and_layouts_and_missing_gradients(on_cpus):
    @on_cpus
    def _(rank):
        values = torch.arange(6.0).view(2, 3)
        kinds = [values.bfloat16(), values.double() + 2**-40, values.t(), torch.empty(0)]
        parameters = [torch.nn.Parameter(each + rank) for each in kinds]
        optimizer = hvd.DistributedOptimizer(sgd(parameters), algorithm="decentralized")
        optimizer.step()
        for parameter, each in zip(parameters, kinds, strict=True):
            torch.testing.assert_close(parameter.detach(), each + 1, atol=1e-14, rtol=0)

        complex_ = sgd([torch.nn.Parameter(values + 1j)])
        with pytest.raises(TypeError, match="needs real parameters, and parameter 0 is complex64"):
            hvd.DistributedOptimizer(complex_, algorithm="decentralized")


def test_process_sets_and_a_second_init(on_cpus):
    @on_cpus
    def results(rank):
        pair = hvd.add_process_set([0, 2])
        model, optimizer = distribute("decentralized", process_set=pair)
        train(model, optimizer, rank)
        optimizer.finish()
        in_pair = weights_of(model)

        model, optimizer = distribute("async")
        train(model, optimizer, rank)
        hvd.barrier()
        hvd.shutdown()
        hvd.init()
        train(model, optimizer, rank)
        optimizer.finish()
        return in_pair, weights_of(model)

    in_pair, again = zip(*results, strict=True)
    model = new_model()
    assert_close(in_pair, [in_pair[2], train(model, sgd(model.parameters()), 1), in_pair[0]], 0)
    assert_close(again, again[:1] * 3, 0)


@pytest.mark.parametrize("algorithm", [None, *ALL], ids=repr)
def test_weights_that_are_loaded_after_finish_stay(on_cpus, algorithm):
    @on_cpus
    def results(rank):
        model = torch.nn.Linear(1, 1, bias=False)
        torch.nn.init.zeros_(model.weight)
        still = torch.optim.Adam(model.parameters(), 0.0)
        optimizer = hvd.DistributedOptimizer(still, algorithm=algorithm)
        for _ in range(2):
            for _ in range(12):
                optimizer.zero_grad()
                model.weight.sum().backward()
                optimizer.step()
            optimizer.finish()
            reached = model.weight.item()
            torch.nn.init.ones_(model.weight)
        return reached

    assert results == pytest.approx([1] * 3)
