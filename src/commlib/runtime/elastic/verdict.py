"""How an elastic job ended, as an exit status and in words."""

import signal
from collections.abc import Sequence
from typing import NamedTuple

from commlib.runtime.failures import WorkerFailure
from commlib.runtime.lost_output import LOST_OUTPUT_STATUS
from commlib.runtime.result import TIMEOUT_STATUS
from commlib.runtime.supervisor import Cause


class Loss(NamedTuple):
    worker: int
    failure: WorkerFailure
    """Its rank is the last that the worker had, or else the worker's number."""
    decisive: bool
    """Whether it fails a job whose other members finish without noticing it."""


class Verdict(NamedTuple):
    cause: Cause
    reason: str = ""
    loss: Loss | None = None
    """With FAILURE, the one that ended the job; otherwise the latest, which may explain it."""
    finishers: Sequence[int] = ()
    """The workers that finished, in rank order."""
    signal: int | None = None
    lost_output: str | None = None

    @property
    def status(self) -> int:
        if self.cause is Cause.FAILURE and self.loss is not None:
            return self.loss.failure.status
        if self.signal is not None:
            return 128 + self.signal
        fixed = {
            Cause.FINISHED: LOST_OUTPUT_STATUS if self.lost_output else 0,
            Cause.TIMEOUT: TIMEOUT_STATUS,
            Cause.CLOSED_OUTPUT: 128 + signal.SIGPIPE,
        }
        return fixed.get(self.cause, 1)

    def summary(self) -> list[str]:
        """Return the launcher's last words, which end with the cause."""
        lost = [self.lost_output] if self.lost_output else []
        return self._account() + lost if self.cause is Cause.FINISHED else lost + self._account()

    def _account(self) -> list[str]:
        reason = [self.reason] if self.reason else []
        if self.loss is None:
            return reason
        headline, *details = self.loss.failure.description.splitlines()
        if self.cause is Cause.FAILURE:
            return [*reason, f"first failure: {headline}", *(f"  {line}" for line in details)]
        return [f"latest failure: {headline}", *reason]
