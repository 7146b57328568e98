"""`ObjectState`: a state of named values, and the base class of the adapters' states."""

import pickle
from typing import TYPE_CHECKING, Any, NamedTuple

from commlib.training import basics
from commlib.training.compression import LossyCompressor
from commlib.training.elastic import frameworks, serialization
from commlib.training.elastic.calls import run_collective
from commlib.training.elastic.serialization import Serialized
from commlib.training.elastic.state import State


class _Snapshot(NamedTuple):
    contents: dict[str, Serialized]
    targets: dict[str, Any]  # the objects that are restored in place


def _stateful_inside(value: Any, depth: int = 4) -> Any:
    """Return something in a container that can only be restored in place, or None."""
    items = value.values() if isinstance(value, dict) else value
    for item in items if depth and isinstance(value, dict | list | tuple) else ():
        found = item if frameworks.handler_of(item) else _stateful_inside(item, depth - 1)
        if found is not None:
            return found
    return None


class ObjectState(State):
    """A state of named values. Each is an attribute that is committed, restored and synchronized.

    A model, an optimizer or anything else with `state_dict` and `load_state_dict` is restored in
    place. Any other value must be picklable, and is replaced by a copy.

    Args:
        bcast_object, get_rank: Accepted for compatibility with Horovod, and ignored.
        **values: The attributes, with their initial values.

    Raises:
        TypeError: A value cannot be pickled, or is a container of objects that can only be
            restored in place.
        ValueError: A name is already an attribute of the class, such as `commit`.
    """

    def __init__(self, bcast_object: object = None, get_rank: object = None, **values: Any) -> None:
        super().__init__()
        self._names: list[str] = []
        for name, value in values.items():
            if name in vars(self) or hasattr(ObjectState, name):
                raise ValueError(f"a state has its own {name!r}: give that value another name")
            if not frameworks.handler_of(value) and (inner := _stateful_inside(value)) is not None:
                raise TypeError(
                    f"the state's {name!r} holds a {type(inner).__name__}, which would be replaced "
                    "by a copy that nothing trains: give each such object a keyword of its own"
                )
            setattr(self, name, value)
        # A compressor's residuals must stay on their rank, and every commit saves them anyway.
        self._names = [name for name, x in values.items() if not isinstance(x, LossyCompressor)]
        self._snapshot = self._capture()

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...
        def __setattr__(self, name: str, value: Any) -> None: ...

    def save(self) -> None:
        self._snapshot = self._capture()

    def restore(self) -> None:
        self._apply(self._snapshot)

    def sync(self) -> None:
        self._share(0, list(range(basics.size())))

    def _has_custom_methods(self) -> bool:
        methods = ("save", "restore", "sync")
        return any(getattr(type(self), name) is not getattr(ObjectState, name) for name in methods)

    def _sync_from(self, root: int, receivers: list[int]) -> None:
        if self._has_custom_methods():
            self.sync()
        elif receivers:
            self._share(root, receivers)

    def _share(self, root: int, receivers: list[int]) -> None:
        frameworks.drain()
        mine = self._capture().contents if basics.rank() == root else {}
        contents = run_collective(
            "state.sync()",
            lambda comm: serialization.broadcast(comm, mine, root),
            values=", ".join(sorted(self._names)),
        )
        if basics.rank() in receivers:
            values = {name: getattr(self, name) for name in self._names}
            targets = {name: x for name, x in values.items() if frameworks.handler_of(x)}
            self._snapshot = _Snapshot(contents, targets)
            self._apply(self._snapshot)

    def _capture(self) -> _Snapshot:
        snapshot = _Snapshot({}, {})
        for name in self._names:
            value = getattr(self, name)
            if handler := frameworks.handler_of(value):
                snapshot.targets[name], value = value, handler.read(value)
            try:
                snapshot.contents[name] = Serialized.of((handler is not None, value))
            except (pickle.PicklingError, TypeError) as error:
                raise TypeError(f"the state's {name!r} cannot be pickled: {error}") from error
        return snapshot

    def _apply(self, snapshot: _Snapshot) -> None:
        for name, content in snapshot.contents.items():
            is_content, value = content.load()
            if is_content:
                target = snapshot.targets.get(name)
                if (handler := frameworks.handler_of(target)) is None:
                    raise TypeError(
                        f"the state's {name!r} is restored in place on other ranks, but here it "
                        f"is a {type(getattr(self, name)).__name__}: make it before elastic.run"
                    )
                handler.write(target, value)
                value = target
            setattr(self, name, value)
