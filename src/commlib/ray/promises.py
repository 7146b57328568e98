"""ObjectRefs for results that reach the driver outside Ray.

Only a task or an actor can make an ObjectRef whose value comes later. This actor is on the driver's
node, so the value crosses no network unless the caller passes the ObjectRef on.
"""

import asyncio
import itertools
from collections import defaultdict
from typing import Any

import ray
from ray.exceptions import RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from commlib.ray.serialization import Serialized, deserialize

# Each promise is a running call until it has its value, and at the limit none could get one.
_MOST_CALLS = 1_000_000


class _Lazy:
    """Becomes the result when Ray unpickles it, so the actor needs none of its modules or GPUs."""

    def __init__(self, returned: Serialized) -> None:
        self._returned = returned

    def __reduce__(self) -> tuple[Any, ...]:
        return _load_result, (self._returned,)


def _load_result(returned: Serialized) -> Any:
    return deserialize(*returned).value


class CommlibPromises:
    def __init__(self) -> None:
        self._outcomes: dict[int, asyncio.Future[Any]] = defaultdict(asyncio.Future)

    async def result(self, number: int) -> Any:
        outcome = await self._outcomes[number]
        del self._outcomes[number]
        return outcome

    async def resolve(self, number: int, returned: Serialized) -> None:
        self._outcomes[number].set_result(_Lazy(returned))

    async def reject(self, number: int, errors: list[Exception], delay: float) -> None:
        """The error is in a list, since Ray would raise one of its own that is an argument."""
        await asyncio.sleep(delay)
        # Returned, because Ray sends the text of what is raised to the head node.
        text = f"{type(errors[0]).__name__}: {errors[0]}"
        self._outcomes[number].set_result(RayTaskError("run_remote", text, errors[0]))


class Promise:
    """Gives one ObjectRef its value. It is of no more use once a method has returned."""

    def __init__(self, actor: Any, number: int) -> None:
        self._actor, self._number = actor, number

    def resolve(self, returned: Serialized) -> None:
        self._actor.resolve.remote(self._number, returned)
        del self._actor  # An error's traceback may keep this object, and so the actor too.

    def reject(self, error: Exception, delay: float) -> None:
        """Have `ray.get` raise `error`, but not for `delay` seconds."""
        self._actor.reject.remote(self._number, [error], delay)
        del self._actor


class Promises:
    """Ray ends the actor once this is dropped, and every ObjectRef has its value."""

    def __init__(self) -> None:
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), False)
        options = {"num_cpus": 0, "scheduling_strategy": here, "max_concurrency": _MOST_CALLS}
        self._actor = ray.remote(CommlibPromises).options(**options).remote()
        self._numbers = itertools.count()

    def new(self) -> tuple[Any, Promise]:
        """Return an ObjectRef that has no value yet, and its promise."""
        number = next(self._numbers)
        return self._actor.result.remote(number), Promise(self._actor, number)
