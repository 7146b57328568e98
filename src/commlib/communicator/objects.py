"""The collectives on picklable objects. Each sends the lengths, and then the pickles."""

import pickle
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from commlib import _core
from commlib._util.checks import index
from commlib.communicator.guards import breaking_on_failure, rejecting_on_failure
from commlib.communicator.messages import PICKLING_ERRORS
from commlib.communicator.privacy import PrivateCalls
from commlib.errors import CommError

# No user's tensor has this shape, so an object is never matched with a tensor by mistake.
_OBJECT_AXES = (1,) * 9


class ObjectCollectives(_core.Communicator):
    """The base of `Communicator` that has its collectives on objects."""

    def broadcast_object(self, obj: Any, root: int = 0) -> Any:
        """Send a picklable object from the root to every rank.

        Args:
            obj: The object. It is ignored on the other ranks.
            root: The rank that sends.

        Returns:
            `obj` itself on the root, and a copy of it elsewhere.

        Raises:
            TypeError, ValueError: `obj` cannot be pickled, or `root` is not a rank.
            CommError: The ranks made different calls, or a rank failed or timed out.
        """
        with rejecting_on_failure(self):
            is_root = index("root", root) == self.rank
            pickled = _pickle(obj) if is_root else b""
        with _moving_pickles(self):
            length = self.broadcast(_lengths([pickled]), root=root).item()
            data = _array(pickled) if is_root else np.empty(length, np.uint8)
            self.broadcast(data, root=root)
        return obj if is_root else pickle.loads(data.data)

    def allgather_object(self, obj: Any) -> list[Any]:
        """Collect a picklable object from every rank.

        Args:
            obj: This rank's object.

        Returns:
            A copy of every rank's object, in rank order.

        Raises:
            TypeError: `obj` cannot be pickled.
            CommError: The ranks made different calls, or a rank failed or timed out.
        """
        with rejecting_on_failure(self):
            pickled = _pickle(obj)
        with _moving_pickles(self):
            lengths, data = self.allgather(_lengths([pickled])), self.allgather(_array(pickled))
        return _unpickle_all(data, lengths)

    def gather_object(self, obj: Any, root: int = 0) -> list[Any] | None:
        """Collect a picklable object from every rank, on the root.

        Args:
            obj: This rank's object.
            root: The rank that gets the result.

        Returns:
            On the root, a copy of every rank's object, in rank order. None on the other ranks.

        Raises:
            TypeError, ValueError: `obj` cannot be pickled, or `root` is not a rank.
            CommError: The ranks made different calls, or a rank failed or timed out.
        """
        with rejecting_on_failure(self):
            root, pickled = index("root", root), _pickle(obj)
        with _moving_pickles(self):
            lengths = self.gather(_lengths([pickled]), root=root)
            data = self.gather(_array(pickled), root=root)
        return None if data is None or lengths is None else _unpickle_all(data, lengths)

    def scatter_object(self, objs: Iterable[Any] | None, root: int = 0) -> Any:
        """Send one of the root's picklable objects to each rank.

        Args:
            objs: An object for each rank, in rank order. It is ignored on the other ranks.
            root: The rank that sends.

        Returns:
            A copy of this rank's object.

        Raises:
            TypeError, ValueError: `objs` is not such a sequence, or `root` is not a rank.
            CommError: The ranks made different calls, or a rank failed or timed out.
        """
        with rejecting_on_failure(self):
            pickles = _pickle_each(objs, self.size) if index("root", root) == self.rank else []
            lengths, data = _lengths(pickles), _array(b"".join(pickles))
        with _moving_pickles(self):
            self.scatter(lengths, root=root, out=_lengths([b""]))
            mine = self.scatter(data, root=root, splits=lengths.ravel() if pickles else None)
        return pickle.loads(mine.data)


@contextmanager
def _moving_pickles(comm: _core.Communicator) -> Iterator[None]:
    # The first call raises ValueError for a root that is out of range.
    with breaking_on_failure(comm, CommError, ValueError), PrivateCalls(comm):
        yield


def _lengths(pickles: list[bytes]) -> NDArray[np.int64]:
    return np.array([len(each) for each in pickles], np.int64).reshape(-1, *_OBJECT_AXES[1:])


def _array(data: bytes) -> NDArray[np.uint8]:
    return np.frombuffer(data, np.uint8)


def _pickle(obj: Any) -> bytes:
    try:
        return pickle.dumps(obj, pickle.HIGHEST_PROTOCOL)
    except PICKLING_ERRORS as error:
        raise TypeError(f"obj cannot be pickled: {error}") from error


def _pickle_each(objs: Iterable[Any] | None, size: int) -> list[bytes]:
    if not isinstance(objs, Iterable):
        raise TypeError(f"objs must be a sequence on the root, not {type(objs).__name__}")
    pickles = [_pickle(obj) for obj in objs]
    if len(pickles) != size:
        raise ValueError(f"objs must have an object for each of {size} ranks, not {len(pickles)}")
    return pickles


def _unpickle_all(data: NDArray[np.uint8], lengths: NDArray[np.int64]) -> list[Any]:
    return [pickle.loads(part.data) for part in np.split(data, lengths.cumsum()[:-1])]
