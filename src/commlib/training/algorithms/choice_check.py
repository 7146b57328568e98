"""Making sure that all ranks have chosen the same algorithm, with the same options."""

import time

from commlib.errors import MismatchError
from commlib.training.negotiator import Negotiator
from commlib.training.operation import Operation
from commlib.training.signatures import Signature

_POLL_SECONDS = 0.002


class ChoiceCheck:
    """A rank that was given no algorithm announces none, and must get the error all the same.

    So the choice travels under the keys of that rank's first `Census`, which it then fails.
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
            # A census that fails asks again, for a better message.
            self._second = self._second or self._submit("check")
            self._second.wait()
            raise

    def wait_unless_needed(self) -> None:
        """Give up when a rank waits for something else, as one with no algorithm may at first."""
        while not self._first.done:
            tensor_table, me = self._negotiator.tensor_table, self._negotiator.rank
            absent = set(tensor_table.missing(self._first.signature.key))
            entries = [set(entry.copy()) for entry in list(tensor_table.entries.values())]
            is_needed = any(me not in ranks and ranks & absent for ranks in entries)
            # Another thread runs the rounds, so the absent ranks may have come and gone on.
            if is_needed and not self._first.done:
                return
            time.sleep(_POLL_SECONDS)
        self.wait()

    def _submit(self, kind: str) -> Operation[None]:
        key, arguments = f"{kind} {self._name!r}", (("algorithm", self._choice),)
        signature = Signature(key, 0, "DistributedOptimizer", "cpu", arguments, ())
        return self._negotiator.submit(signature, lambda _: None)
