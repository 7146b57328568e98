"""Making sure that all ranks have chosen the same algorithm, with the same options."""

import time

from commlib.errors import MismatchError
from commlib.training.negotiator import Negotiator
from commlib.training.operation import Operation
from commlib.training.signatures import Signature

_POLL_SECONDS = 0.002


class ChoiceCheck:
    """Compares the ranks' algorithms, and detects a rank that was given none.

    Such a rank announces no algorithm. So the choice is submitted under the keys of that rank's
    first `GradientUsage` exchange, which then fails with a mismatch too.
    """

    def __init__(self, negotiator: Negotiator, name: str, choice: str) -> None:
        self._negotiator, self._name, self._choice = negotiator, f"{name}: parameters", choice
        self._first = self._submit("allreduce").in_background()
        self._second: Operation[None] | None = None

    def wait(self) -> None:
        """Raise a MismatchError if the ranks differ."""
        try:
            self._first.wait()
        except MismatchError:
            # After a mismatch, `GradientUsage` submits a second operation, for a better message.
            self._second = self._second or self._submit("check")
            self._second.wait()
            raise

    def wait_unless_needed(self) -> None:
        """Wait, but stop if a missing rank is waiting for this one in another operation."""
        while not self._first.done:
            tensor_table, me = self._negotiator.tensor_table, self._negotiator.rank
            absent = set(tensor_table.missing(self._first.signature.key))
            entries = [set(entry.copy()) for entry in list(tensor_table.entries.values())]
            is_needed = any(me not in ranks and ranks & absent for ranks in entries)
            # Another thread runs the rounds, so the check may have finished meanwhile.
            if is_needed and not self._first.done:
                return
            time.sleep(_POLL_SECONDS)
        self.wait()

    def _submit(self, kind: str) -> Operation[None]:
        key, arguments = f"{kind} {self._name!r}", (("algorithm", self._choice),)
        signature = Signature(key, 0, "DistributedOptimizer", "cpu", arguments, ())
        return self._negotiator.submit(signature, lambda _: None)
