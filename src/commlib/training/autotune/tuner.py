"""Trying settings on one process set, between its operations."""

import time
from dataclasses import replace

import numpy as np

from commlib._util import log
from commlib.communicator import Communicator
from commlib.settings import variable_name
from commlib.training.autotune.search import Choice, search
from commlib.training.autotune.steps import StepDetector
from commlib.training.options import EngineOptions
from commlib.training.signatures import Signature

_CANDIDATES = {"streams": (2, 4, 8), "fusion_threshold": (8 << 20, 2 << 20, 512 << 10)}
# A trial's first step is not timed: it runs partly on the old setting, and opens connections.
_SETTLING_STEPS, _TIMED_STEPS = 1, 6


class Tuner:
    """Changes the settings at the same point on all ranks, while no data is in flight.

    That needs no negotiation, since all ranks run the operations in one order, joined ranks too.
    """

    def __init__(self, comm: Communicator, options: EngineOptions) -> None:
        self._comm, self._options = comm, options
        default = {"fusion_threshold": options.fusion_threshold}
        if "tcp" in comm.transport:
            default = {"streams": 1, **default}
        self._choice = {name: value for name, value in default.items() if name in options.unpinned}
        self._search = search(self._choice, {name: _CANDIDATES[name] for name in self._choice})
        self._steps = StepDetector()
        self.is_done = not self._choice or comm.size == 1
        if not self._choice:
            self._log("has nothing to choose: each setting is pinned, or has no effect here")
        next(self._search)

    def after(self, signature: Signature) -> EngineOptions:
        """Note that an operation has run, and return the options for the next."""
        if not self.is_done:
            self._steps.note(signature, time.monotonic())
            if len(self._steps.seconds) == _SETTLING_STEPS + _TIMED_STEPS:
                self._end_trial()
        return self._options

    def _end_trial(self) -> None:
        # The same bits on every rank, and so the same decisions.
        seconds = self._comm.allreduce(np.array(self._steps.seconds[_SETTLING_STEPS:]), "mean")
        self._steps.seconds.clear()
        try:
            choice = self._search.send(float(np.median(seconds)))
        except StopIteration as end:
            choice, ratio = end.value
            self.is_done = True
            self._report(choice, ratio)
        if "streams" in choice:
            self._comm.set_streams(choice["streams"])
        if "fusion_threshold" in choice:
            self._options = replace(self._options, fusion_threshold=choice["fusion_threshold"])

    def _report(self, choice: Choice, ratio: float) -> None:
        settings = " ".join(f"{variable_name(name)}={value}" for name, value in choice.items())
        gain = f"a step takes {ratio:.0%} of the time" if ratio < 1 else "nothing beat the defaults"
        self._log(f"is done, and {gain}. To pin the choice: {settings}")

    def _log(self, text: str) -> None:
        if self._comm.rank == 0 and self._comm.size > 1:
            # The user has asked for this result, and a lower level would be hidden by default.
            log.for_rank(0).warning("autotuning on %d ranks %s", self._comm.size, text)
