"""One worker of a run. It trains, injects the plan's faults, and logs what it commits."""

import json
import os
import signal
import sys
import threading
import time
import zlib
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from commlib import elastic
from tools.chaos.elastic.plan import FEWEST, Fault, Plan

HOSTS = "hosts"
"""A folder in the run's, with a file for each host that holds its number of slots."""
BATCH = 3
_STEPS_BETWEEN = 6
# The first is called in a backward pass of DDP.
_COMMIT = ("get_future", "_commit", "_have_hosts_changed", "complete")
_RECOVERY = (
    "reconnect",
    "report",
    "connect_ranks",
    "_adopt",
    "_run_ready",
    "resume",
    "_reopen",
    "replace_reducer",
    "_roll_back",
    "_sync_from",
)


def gradient(samples: list[int], count: int) -> NDArray[np.int64]:
    """Integers, so that any order of summing gives the same bits."""
    return np.arange(1, count + 1) * sum((sample + 1) ** 2 for sample in samples)


def digest(steps: list[Any]) -> int:
    return zlib.crc32(json.dumps(steps).encode())


def work(plan: Plan, folder: Path) -> tuple[list[Any], NDArray[Any]]:
    elastic.init()
    values: dict[str, Any] = {
        "sampler": elastic.ElasticSampler(range(plan.samples), seed=plan.seed),
        "steps": [],  # the epoch of each, with every rank's samples
        "incident": 0,
        "due": _STEPS_BETWEEN,
        "awaited": {},  # whether each of these hosts should have a rank
    }
    if plan.model is None:
        state = elastic.ObjectState(weights=np.zeros(plan.weights, np.int64), **values)

        def add(samples: list[int]) -> None:
            state.weights += elastic.allreduce(gradient(samples, plan.weights), elastic.Sum)

        elastic.run(_Rank(plan, folder, add).train)(state)
        return state.steps, state.weights

    from commlib.torch.elastic import TorchState
    from tools.chaos.ddp.training import Training

    training = Training(plan.model)
    training.distribute()
    state = TorchState(training.model, training.optimizer, scheduler=training.scheduler, **values)
    elastic.run(_Rank(plan, folder, training.step).train)(state)
    return state.steps, training.weights()


class _Rank:
    def __init__(self, plan: Plan, folder: Path, learn: Callable[[list[int]], None]) -> None:
        self._plan, self._folder, self._learn = plan, folder, learn
        self._host = os.environ["COMMLIB_HOST_ID"]
        self._armed: Fault | None = None

    def train(self, state: Any) -> None:
        while True:
            mine = list(state.sampler)
            for start in range(0, len(mine), BATCH):
                if self._follow_plan(state):
                    return
                self._step(state, mine[start : start + BATCH])
            state.sampler.set_epoch(state.sampler.epoch + 1)

    def _step(self, state: Any, samples: list[int]) -> None:
        self._learn(samples)
        state.steps.append([state.sampler.epoch, elastic.allgather_object(samples)])
        state.sampler.record_batch(0, BATCH)
        if len(state.steps) % self._plan.steps_per_commit == 0:
            state.commit()
            self._log("committed", len(state.steps), digest(state.steps))

    def _follow_plan(self, state: Any) -> bool:
        """Return whether the run is over."""
        hosts, incidents = elastic.allgather_object(self._host), self._plan.incidents
        if any((host in hosts) != is_wanted for host, is_wanted in state.awaited.items()):
            state.due = len(state.steps) + _STEPS_BETWEEN
            time.sleep(0.05)
        elif self._armed and len(state.steps) >= state.due - 1:
            self._inject(self._armed)  # its point never came
        elif len(state.steps) >= state.due:
            state.awaited = {}
            if state.incident == len(incidents):
                return True
            if len(hosts) >= FEWEST:
                self._begin_incident(state, hosts)
            else:
                time.sleep(0.05)
        return False

    def _begin_incident(self, state: Any, hosts: list[str]) -> None:
        number = state.incident
        kind, faults = self._plan.incidents[number]
        state.incident, state.due = number + 1, len(state.steps) + _STEPS_BETWEEN
        if kind.startswith(("join", "leave")):
            state.awaited[f"late{number}"] = True
        if kind == "leave" and len(set(hosts)) > 1:
            state.awaited[hosts[0]] = False
        for role, fault in enumerate(faults):
            # A rollback brings the ranks here again.
            marker = self._folder / f"fault{number}.{role}"
            if fault.rank % len(hosts) == elastic.rank() and not marker.exists():
                marker.touch()
                self._armed = fault
        if elastic.rank() == 0:
            for host, is_wanted in state.awaited.items():
                (self._folder / HOSTS / host).write_text(str(FEWEST * is_wanted))
        elastic.barrier()
        if self._armed:
            self._count_down(self._armed, _RECOVERY if state.awaited else _COMMIT + _RECOVERY)

    def _count_down(self, fault: Fault, names: tuple[str, ...]) -> None:
        passed = 0

        def watch(frame: FrameType, event: str, _: object) -> None:
            nonlocal passed
            passed += event == "call" and frame.f_code.co_name in names
            if passed >= fault.point:
                sys.setprofile(None)
                if fault.delay:
                    threading.Timer(fault.delay, self._inject, [fault]).start()
                else:
                    self._inject(fault)

        sys.setprofile(watch)

    def _inject(self, fault: Fault) -> None:
        if self._armed:
            self._armed = None
            self._log("frozen" if fault.freezes else "killed", time.monotonic())
            os.kill(os.getpid(), signal.SIGSTOP if fault.freezes else signal.SIGKILL)

    def _log(self, *event: object) -> None:
        with (self._folder / f"{os.getpid()}.events").open("a") as file:
            file.write(json.dumps(event) + "\n")
