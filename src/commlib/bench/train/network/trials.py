"""What each rank does: timed steps of the encoder, and trainings on the digits."""

import gc
import itertools
import math
import random
import sys
import time
import zlib
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import nn

import commlib
import commlib.torch as hvd
from commlib.bench.train.network.candidates import Candidate, choose
from commlib.bench.train.network.learners import TrainingSetup, set_up, start_gloo
from commlib.bench.train.network.plan import Plan
from commlib.bench.train.network.results import Curve, Results, Round, Series
from commlib.bench.train.worker import workload

# DDP and commlib lay out their buckets in the first two steps, and PowerSGD cannot start sooner.
_WARM_UP = 2
_SECONDS_PER_MEASUREMENT = 0.2
_HELD_OUT, _IMAGES_IN_A_STEP, _STEPS_BETWEEN_SNAPSHOTS = 357, 120, 3
_ADAM_RATE, _SGD_RATE, _MOMENTUM = 0.005, 0.1, 0.9


def run(plan: Plan, images: Any, labels: Any) -> Results:
    """Return the results, which are complete on rank 0."""
    torch.set_num_threads(1)
    hvd.init()
    series = [Series(candidate) for candidate in choose(plan.only)]
    if any(each.candidate.is_peer for each in series):
        start_gloo(plan.timeout)
    digits = torch.tensor(images / 16, dtype=torch.float32), torch.tensor(labels)
    for each in _shuffled(series, 0, "the encoder"):
        if each.candidate.on_encoder:
            _time_encoder(plan, each)
    for seed in range(plan.seeds):
        for each in _shuffled(series, seed, f"the digits, seed {seed + 1} of {plan.seeds}"):
            if each.candidate.on_digits:
                _learn_digits(plan, each, seed, *digits)
    hvd.barrier()
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
    size = sum(parameter.nbytes for parameter in workload.encoder(plan.layers).parameters())
    versions = f"commlib {commlib.__version__}; PyTorch {torch.__version__}"
    return Results(plan, series, size, versions)


def _shuffled(series: list[Series], seed: int, title: str) -> Iterable[Series]:
    if hvd.rank() == 0:
        print(title, file=sys.stderr, flush=True)
    for each in random.Random(seed).sample(series, len(series)):
        gc.collect()  # the last candidate's hooks and buckets, and not during this one's turn
        yield each


def _time_encoder(plan: Plan, series: Series) -> None:
    candidate, rule = series.candidate, torch.optim.SGD
    if candidate.member == "QAdam":
        candidate, rule = replace(candidate, options={"warmup_steps": _WARM_UP}), torch.optim.Adam
    models = [workload.encoder(plan.layers) for _ in range(2)]
    alone, distributed = (TrainingSetup(model, rule(model.parameters(), 0.001)) for model in models)
    distributed = set_up(candidate, distributed.model, distributed.optimizer)
    data = workload.batches([hvd.rank()], (plan.batch, workload.TOKENS, workload.WIDTH), "cpu")
    batches = itertools.cycle(data)

    def seconds_of_a_step(who: TrainingSetup, period: int, at_least: float) -> float:
        """All ranks take as many whole periods as the slowest needs to fill the time."""
        hvd.barrier()
        start, steps, seconds = time.perf_counter(), 0, 0.0
        while not steps or seconds < at_least:
            more = (
                period * math.ceil((at_least / seconds - 1) * steps / period) if steps else period
            )
            for _ in range(more):
                _step(who, nn.functional.mse_loss, *next(batches))
            steps += more
            seconds = max(hvd.allgather_object(time.perf_counter() - start))
        return seconds / steps

    for who in alone, distributed:
        seconds_of_a_step(who, _WARM_UP, 0)
    for _ in range(plan.rounds):
        usual = seconds_of_a_step(alone, 1, _SECONDS_PER_MEASUREMENT)
        step = seconds_of_a_step(distributed, candidate.period, _SECONDS_PER_MEASUREMENT)
        series.rounds.append(Round(step, usual))
    _finish(series, distributed)


def _learn_digits(plan: Plan, series: Series, seed: int, images: Any, labels: Any) -> None:
    # One split, so that the accuracy to reach means the same for every seed.
    torch.manual_seed(0)
    held_out, training = torch.randperm(len(labels)).tensor_split([_HELD_OUT])
    torch.manual_seed(seed)  # the same weights and batches on every rank
    model = nn.Sequential(
        nn.Linear(64, 512), nn.ReLU(), nn.Linear(512, 256), nn.ReLU(), nn.Linear(256, 10)
    )
    shares = [
        batch[hvd.rank() :: hvd.size()]
        for _ in range(plan.epochs)
        for batch in training[torch.randperm(len(training))].split(_IMAGES_IN_A_STEP)
    ]
    distributed = _digits_setup(series.candidate, model)
    sizes = [parameter.nbytes for parameter in model.parameters()]
    series.spared = sum(size for size in sizes if size < distributed.min_bytes) / sum(sizes)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(distributed.optimizer, len(shares))

    # Rank 0's weights are judged afterwards. A pause for it would give the network free time.
    snapshots = []
    hvd.barrier()
    start = time.perf_counter()
    for step, rows in enumerate(shares, 1):
        _step(distributed, nn.functional.cross_entropy, images[rows], labels[rows])
        schedule.step()
        if hvd.rank() == 0 and step % _STEPS_BETWEEN_SNAPSHOTS == 0:
            snapshots.append((time.perf_counter() - start, _weights(model)))
    _finish(series, distributed)
    snapshots.append((time.perf_counter() - start, _weights(model)))

    curve = Curve([], [])
    for seconds, weights in snapshots if hvd.rank() == 0 else ():
        nn.utils.vector_to_parameters(weights, model.parameters())
        with torch.no_grad():
            hits = model(images[held_out]).argmax(dim=1) == labels[held_out]
        curve.seconds.append(seconds)
        curve.accuracies.append(hits.float().mean().item())
    series.curves.append(curve)


def _digits_setup(candidate: Candidate, model: Any) -> TrainingSetup:
    if candidate.optimizer == "Adam":
        return set_up(
            candidate, model, torch.optim.Adam(model.parameters(), _ADAM_RATE, fused=True)
        )
    if candidate.kind != "compression" or candidate.member == "none":
        sgd = torch.optim.SGD(model.parameters(), _SGD_RATE, momentum=_MOMENTUM, nesterov=True)
        return set_up(candidate, model, sgd)
    # The same rule, with the momentum before the compression.
    candidate = replace(candidate, options={**candidate.options, "momentum": _MOMENTUM})
    return set_up(candidate, model, torch.optim.SGD(model.parameters(), _SGD_RATE))


def _step(distributed: TrainingSetup, loss: Any, inputs: Any, targets: Any) -> None:
    distributed.optimizer.zero_grad()
    loss(distributed.model(inputs), targets).backward()
    distributed.optimizer.step()


def _weights(model: Any) -> Any:
    return nn.utils.parameters_to_vector(model.parameters()).detach()


def _finish(series: Series, distributed: TrainingSetup) -> None:
    distributed.finish()
    checksums = hvd.allgather_object(zlib.crc32(_weights(distributed.model).numpy()))
    series.wrong |= len(set(checksums)) > 1
