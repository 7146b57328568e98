"""The calls that the harness makes: timed steps of the encoder, and trainings on the digits."""

import gc
import itertools
import math
import time
import zlib
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import nn

import commlib
import commlib.torch as hvd

from ..protocol import ProgramSpec
from ..training import models
from .methods import METHODS, TrainingMethod
from .setups import TrainingSetup, set_up, start_gloo

# DDP and commlib lay out their buckets in the first two steps, and PowerSGD cannot start sooner.
_WARM_UP = 2
_SECONDS_PER_MEASUREMENT = 0.2
_HELD_OUT, _IMAGES_IN_A_STEP, _STEPS_BETWEEN_SNAPSHOTS = 357, 120, 3
_ADAM_RATE, _SGD_RATE, _MOMENTUM = 0.005, 0.1, 0.9


class Rank:
    """All methods run in these same processes. A call names one by its index in `METHODS`."""

    def __init__(self, spec: ProgramSpec) -> None:
        torch.set_num_threads(1)
        hvd.init()

    def hello(self) -> dict[str, Any]:
        version = f"commlib {commlib.__version__}; PyTorch {torch.__version__}"
        return {"rank": hvd.rank(), "size": hvd.size(), "version": version}

    def start_gloo(self, timeout: float) -> None:
        start_gloo(timeout)

    def set_digits(self, images: bytes, labels: bytes) -> None:
        """Take a byte for each pixel, from 0 to 16, and one for each label."""
        pixels = np.frombuffer(images, np.uint8).reshape(len(labels), -1)
        self._images = torch.tensor(pixels / 16, dtype=torch.float32)
        self._labels = torch.tensor(list(labels))

    def time_encoder(self, index: int, layers: int, batch: int, rounds: int) -> dict[str, Any]:
        """Return each round's seconds for a step, and for one with no communication before it."""
        gc.collect()  # The last method's hooks and buckets, and not while this one is timed.
        method, rule = METHODS[index], torch.optim.SGD
        if method.member == "QAdam":
            method, rule = replace(method, options={"warmup_steps": _WARM_UP}), torch.optim.Adam
        pair = [models.encoder(layers) for _ in range(2)]
        alone, distributed = (TrainingSetup(each, rule(each.parameters(), 0.001)) for each in pair)
        distributed = set_up(method, distributed.model, distributed.optimizer)
        data = models.batches([hvd.rank()], (batch, models.TOKENS, models.WIDTH), "cpu")
        batches = itertools.cycle(data)

        def seconds_of_a_step(setup: TrainingSetup, period: int, at_least: float) -> float:
            """All ranks take as many whole periods as the slowest needs to fill the time."""
            hvd.barrier()
            start, steps, seconds = time.perf_counter(), 0, 0.0
            while not steps or seconds < at_least:
                periods = math.ceil((at_least / seconds - 1) * steps / period) if steps else 1
                for _ in range(periods * period):
                    _step(setup, nn.functional.mse_loss, *next(batches))
                steps += periods * period
                seconds = max(hvd.allgather_object(time.perf_counter() - start))
            return seconds / steps

        for setup in alone, distributed:
            seconds_of_a_step(setup, _WARM_UP, 0)
        baseline, steps = [], []
        for _ in range(rounds):
            baseline.append(seconds_of_a_step(alone, 1, _SECONDS_PER_MEASUREMENT))
            steps.append(seconds_of_a_step(distributed, method.period, _SECONDS_PER_MEASUREMENT))
        return {
            "wrong": not _finishes_equal(distributed),
            "steps": steps,
            "baseline": baseline,
            "bytes": sum(parameter.nbytes for parameter in alone.model.parameters()),
        }

    def learn_digits(self, index: int, seed: int, epochs: int) -> dict[str, Any] | None:
        """On rank 0, return the seconds and the accuracy of each snapshot of the weights."""
        gc.collect()
        images, labels = self._images, self._labels
        # One split, so that the accuracy to reach means the same for every seed.
        torch.manual_seed(0)
        held_out, training = torch.randperm(len(labels)).tensor_split([_HELD_OUT])
        torch.manual_seed(seed)  # the same weights and batches on every rank
        model = nn.Sequential(
            nn.Linear(64, 512), nn.ReLU(), nn.Linear(512, 256), nn.ReLU(), nn.Linear(256, 10)
        )
        shares = [
            batch[hvd.rank() :: hvd.size()]
            for _ in range(epochs)
            for batch in training[torch.randperm(len(training))].split(_IMAGES_IN_A_STEP)
        ]
        setup = _digits_setup(METHODS[index], model)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(setup.optimizer, len(shares))

        # Rank 0's weights are scored afterwards. A pause for it would give the network free time.
        snapshots = []
        hvd.barrier()
        start = time.perf_counter()
        for step, rows in enumerate(shares, 1):
            _step(setup, nn.functional.cross_entropy, images[rows], labels[rows])
            schedule.step()
            if hvd.rank() == 0 and step % _STEPS_BETWEEN_SNAPSHOTS == 0:
                snapshots.append((time.perf_counter() - start, _weights(model)))
        wrong = not _finishes_equal(setup)
        snapshots.append((time.perf_counter() - start, _weights(model)))
        if hvd.rank() != 0:
            return None

        accuracies = []
        for _, weights in snapshots:
            nn.utils.vector_to_parameters(weights, model.parameters())
            with torch.no_grad():
                hits = model(images[held_out]).argmax(dim=1) == labels[held_out]
            accuracies.append(hits.float().mean().item())
        return {"wrong": wrong, "seconds": [at for at, _ in snapshots], "accuracies": accuracies}

    def close(self) -> None:
        hvd.barrier()
        if torch.distributed.is_initialized():
            torch.distributed.destroy_process_group()
        hvd.shutdown()


def _digits_setup(method: TrainingMethod, model: Any) -> TrainingSetup:
    if method.optimizer == "Adam":
        return set_up(method, model, torch.optim.Adam(model.parameters(), _ADAM_RATE, fused=True))
    if method.kind != "compression" or method.member == "none":
        sgd = torch.optim.SGD(model.parameters(), _SGD_RATE, momentum=_MOMENTUM, nesterov=True)
        return set_up(method, model, sgd)
    # The same rule, with the momentum before the compression.
    method = replace(method, options={**method.options, "momentum": _MOMENTUM})
    return set_up(method, model, torch.optim.SGD(model.parameters(), _SGD_RATE))


def _step(setup: TrainingSetup, loss: Any, inputs: Any, targets: Any) -> None:
    setup.optimizer.zero_grad()
    loss(setup.model(inputs), targets).backward()
    setup.optimizer.step()


def _weights(model: Any) -> Any:
    return nn.utils.parameters_to_vector(model.parameters()).detach()


def _finishes_equal(setup: TrainingSetup) -> bool:
    """End the training, and return whether all ranks have the same weights."""
    setup.finish()
    return len(set(hvd.allgather_object(zlib.crc32(_weights(setup.model).numpy())))) == 1
