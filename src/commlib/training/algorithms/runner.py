"""Runs an algorithm on a replica: calls its methods at the right times, and saves its state."""

import copy
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from commlib.errors import CommError
from commlib.training import collectives
from commlib.training.algorithms.choice_check import ChoiceCheck
from commlib.training.algorithms.interface import Algorithm, Replica
from commlib.training.algorithms.peers import Peers
from commlib.training.algorithms.registry import choose
from commlib.training.negotiator import Negotiator
from commlib.training.process_sets import ProcessSet
from commlib.training.signatures import Spec

STATE_VERSION = 1


class AlgorithmRunner:
    """Runners are numbered as reducers are, so all ranks must make them in the same order."""

    def __init__(
        self,
        choice: object,
        replica: Replica,
        process_set: ProcessSet,
        check: Callable[[Algorithm], None],
    ) -> None:
        """`check` is the adapter's, and raises if the algorithm does not suit its arguments."""
        self._replica, self._process_set = replica, process_set
        self._negotiator: Negotiator | None = None
        self._layout: list[Spec] | None = None  # the last one that the ranks compared
        self._shapes: list[list[int | None]] | None = None  # of the state's parameters
        self._has_started, self._has_finished = False, True
        try:
            self.algorithm = choose(choice)
            check(self.algorithm)
            self.algorithm.check(replica)
        except (TypeError, ValueError) as error:
            if process_set.included():
                with suppress(CommError):  # this rank's own error says more
                    self._announce(f"rejected: {error}")
                    self._choice_check.wait_unless_needed()
            raise
        # A newcomer to an elastic job cannot communicate yet, and announces at its first step.
        if process_set.included() and not process_set.negotiator().failure:
            self._announce(repr(self.algorithm))
            self._choice_check.wait_unless_needed()

    def agree(self) -> None:
        """Wait until the ranks are known to run one algorithm."""
        if self._process_set.included() is False:
            return
        if self._process_set.negotiator() is not self._negotiator:
            # What was in flight belonged to a job that has been shut down.
            self._replica.scratch.clear()
            self._layout, self._has_started = None, False
            self._announce(repr(self.algorithm))
        self._choice_check.wait()

    def step(self) -> None:
        if self._process_set.included() is False:
            return self._replica.update()
        self._prepare()
        self._has_finished = False
        self.algorithm.step(self._replica, self._peers)
        self._replica.steps += 1

    def finish(self) -> None:
        if self._process_set.included() is False:
            return
        self._prepare()
        self.algorithm.finish(self._replica, self._peers)
        self._has_started, self._has_finished = False, True

    def restart(self) -> None:
        """Have `start` called again before the next step, since the weights may be replaced."""
        self._has_started = False

    def save(self) -> dict[str, Any]:
        return {
            "version": STATE_VERSION,
            "name": type(self.algorithm).__name__,
            "shapes": copy.deepcopy(self._shapes),
            "steps": self._replica.steps,
            "state": copy.deepcopy(self._replica.state),
        }

    def check_saved(self, saved: Mapping[str, Any]) -> None:
        if (version := saved.get("version")) != STATE_VERSION:
            raise ValueError(
                f"the algorithm's state has version {version!r}, and this commlib reads only "
                f"version {STATE_VERSION}"
            )
        if missing := sorted({"name", "shapes", "steps", "state"} - saved.keys()):
            raise ValueError(f"the algorithm's state lacks {', '.join(missing)}")
        if saved["name"] != (name := type(self.algorithm).__name__):
            raise ValueError(
                f"the state was saved by {saved['name']}, and this optimizer runs {name}: "
                "delete its entry 'algorithm' to load the rest"
            )
        if saved["state"] and saved["shapes"] != _shapes(self._replica.layout()):
            raise ValueError(f"the state of {name} was saved for other trained parameters")

    def load(self, saved: Mapping[str, Any] | None) -> None:
        """Load a state that `check_saved` accepts. With None, the algorithm begins anew."""
        saved = copy.deepcopy(saved) or {"shapes": None, "steps": 0, "state": {}}
        self._replica.steps, self._replica.state = saved["steps"], dict(saved["state"])
        self._shapes, self._has_started = saved["shapes"], False

    def _announce(self, choice: str) -> None:
        self._negotiator = negotiator = self._process_set.negotiator()
        name = f"optimizer {next(negotiator.optimizer_numbers)}"
        replica = self._replica
        self._peers = Peers(negotiator, f"the algorithm of {name}", lambda: replica.steps)
        self._name, self._choice_check = name, ChoiceCheck(negotiator, name, choice)

    def _prepare(self) -> None:
        self.agree()
        if (layout := self._replica.layout()) != self._layout:
            self._adopt(layout)
        if not self._has_started:
            self.algorithm.start(self._replica, self._peers)
            self._has_started = True

    def _adopt(self, layout: list[Spec]) -> None:
        replica, shapes = self._replica, _shapes(layout)
        has_changed = self._layout is not None and _names(layout) != _names(self._layout)
        if (has_changed or shapes != self._shapes) and (replica.state or replica.scratch):
            if not self._has_finished:
                raise RuntimeError(
                    f"the parameters that {type(self.algorithm).__name__} trains have changed: "
                    "call optimizer.finish() before adding, freezing or unfreezing any"
                )
            replica.steps, replica.state, replica.scratch = 0, {}, {}
        if not self.algorithm.averages_gradients:  # whose buckets have a check of their own
            collectives.agree(f"the parameters of {self._name}", layout, self._process_set).wait()
        self._layout, self._shapes, self._has_started = layout, shapes, False


def _shapes(layout: list[Spec]) -> list[list[int | None]]:
    return [list(shape) for _, _, shape in layout]


def _names(layout: list[Spec]) -> list[str]:
    return [name for name, _, _ in layout]
