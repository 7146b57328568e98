"""Gets the driver's token to Spark's tasks, and to nobody who only reads Spark's traffic.

The token is sealed to public keys that have reached the driver through Spark. A task can send the
driver nothing that way until it ends. So a key pair belongs to the executor, and a task that finds
no token for its executor reports the public key, ends, and is run again.
"""

import base64
import os
import pickle
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

from pyspark import AccumulatorParam, SparkContext, TaskContext

from commlib._rpc.keys import KeyPair
from commlib.runtime.addresses import JoinToken, SealedToken

# A property of the job and not a part of the closure. So the same stage can run again with more
# tokens, and Spark keeps the shuffle that feeds it.
_PROPERTY = "commlib.sealedTokens"
_KEY_FILE = "commlib-key"


class _Union(AccumulatorParam):  # type: ignore[misc]
    def zero(self, value: frozenset[bytes]) -> frozenset[bytes]:
        return frozenset()

    def addInPlace(self, first: frozenset[bytes], second: frozenset[bytes]) -> frozenset[bytes]:
        return first | second


class ExecutorKeys:
    """The driver's side."""

    def __init__(self, context: SparkContext, token: JoinToken) -> None:
        self.reported = context.accumulator(frozenset(), _Union())
        """The executors' public keys. Tasks pass it to `find_token`."""
        self._context, self._token = context, token
        self._sealed: dict[bytes, SealedToken] = {}

    @property
    def has_new_key(self) -> bool:
        """Whether a task has reported a key since the last `with_tokens`."""
        return not self.reported.value <= self._sealed.keys()

    def collect(self, tasks: int) -> None:
        """Run a Spark job that reports keys. Spark spreads its tasks over the free executors."""
        report = partial(_report_key, self.reported)
        self._context.parallelize([], tasks).mapPartitions(report).collect()

    def with_tokens(self, action: Callable[[], object]) -> Callable[[], None]:
        """Return an action whose tasks find a token, on each executor that is known by now."""
        for key in self.reported.value - self._sealed.keys():
            self._sealed[key] = self._token.seal(key)
        tokens = base64.b64encode(pickle.dumps(self._sealed)).decode()

        def perform() -> None:
            self._context.setLocalProperty(_PROPERTY, tokens)
            action()

        return perform


def find_token(reported: Any) -> JoinToken | None:
    """In a task: return the driver's token, or else report this executor's key."""
    key_pair = _key_pair()
    tokens = pickle.loads(base64.b64decode(TaskContext.get().getLocalProperty(_PROPERTY)))
    sealed: SealedToken | None = tokens.get(key_pair.public)
    if sealed is None:
        reported.add(frozenset([key_pair.public]))
        return None
    return sealed.unseal(key_pair)


def _report_key(reported: Any, rows: Iterable[Any]) -> Iterator[Any]:
    reported.add(frozenset([_key_pair().public]))
    return iter(rows)


def _key_pair() -> KeyPair:
    # These are the executor's own folders, which Spark removes when it ends.
    folder = os.environ["SPARK_LOCAL_DIRS"].split(",")[0]
    return KeyPair.kept_in(os.path.join(folder, _KEY_FILE))
