"""A worker's side of a job that calls a function."""

import io
import mmap
import os
import pickle
import sys
from collections.abc import Callable
from typing import IO, TYPE_CHECKING, Any

import cloudpickle

from commlib._util import cleanup
from commlib.rendezvous import elastic, variables
from commlib.runtime import environment
from commlib.runtime.calls import Raised, Returned
from commlib.runtime.events import WorkerExited
from commlib.status import flight_record

if TYPE_CHECKING:
    from commlib.runtime.providers.base import WorkerSpec


def main(deliver: Callable[[bytes], bool] | None = None) -> None:
    """In a process of its own: make the call in one open file, and reply in the other.

    If the function returns, `deliver` may send the reply in another way, and says whether it did.
    """
    call_file, reply_file = map(int, os.environ.pop(environment.CALL_FILES).split())
    os.set_inheritable(reply_file, False)

    def load() -> Any:
        # A host's workers share this file's offset, which a mapping leaves alone.
        with open(call_file, "rb"), mmap.mmap(call_file, 0, prot=mmap.PROT_READ) as call:
            return pickle.loads(call)

    with open(reply_file, "r+b") as reply:
        if status := _make_call(load, reply):
            sys.exit(status)
        reply.seek(0)
        if deliver is not None and deliver(reply.read()):
            reply.truncate(0)


def run_in_process(worker: "WorkerSpec", call: bytes) -> WorkerExited:
    """In a cluster manager's process: be `worker`, and return the event to give the driver."""
    with environment.overridden(worker.env):
        connection, reply = elastic.connection(), io.BytesIO()
        try:
            status = _make_call(lambda: pickle.loads(call), reply)
        except SystemExit as exit:
            status = exit.code if isinstance(exit.code, int) else int(exit.code is not None)
        finally:
            # The process may live on, so nothing else would tell the others that it has left.
            cleanup.run()
            if connection is not None:
                connection.close()
    return WorkerExited(
        worker.id, os.getpid(), status % 256, reply=reply.getvalue(), record=flight_record()
    )


def attempt(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Returned | Raised:
    """Call `fn` in a process that outlives it. So `sys.exit` counts as an exception."""
    try:
        return Returned(fn(*args, **kwargs))
    except BaseException as error:
        return Raised.of(error)


def _make_call(load: Callable[[], Any], reply: IO[bytes]) -> int:
    """Make the call that `load` returns, write its outcome, and return an exit status."""
    # Read before the function can change them.
    worker, key = variables.worker(), os.fsencode(os.environ[environment.SECRET])
    number = variables.rank_and_size()[0] if worker is None else worker
    launcher = variables.launcher_endpoints()
    try:
        fn, args, kwargs = load()
        cloudpickle.dump(Returned(fn(*args, **kwargs)), reply)
    except SystemExit:
        raise
    except BaseException as error:
        raised = Raised.of(error, number)
        raised.report.send(launcher, key)
        reply.seek(0)
        reply.truncate()
        pickle.dump(raised, reply)
        return 1
    return 0
