"""The program that each rank of `commlib.run` runs."""

import mmap
import os
import pickle
import sys
import traceback
from collections.abc import Callable
from typing import IO, Any, NamedTuple

import cloudpickle

from commlib.rendezvous import variables
from commlib.rendezvous.exit_report import ExitReport
from commlib.runtime.call import VARIABLE
from commlib.runtime.environment import SECRET


class Returned(NamedTuple):
    value: Any


class Raised(NamedTuple):
    traceback: str
    exception: bytes
    """Pickled apart, so that the traceback survives an exception that does not load."""

    @classmethod
    def of(cls, error: BaseException) -> "Raised":
        """The frame that caught `error` is left out of the traceback."""
        return cls(_format(error), _pickled(error))


def main() -> None:
    """Make the call that one open file holds, and write what came of it to the other."""
    call_file, reply_file = map(int, os.environ.pop(VARIABLE).split())
    os.set_inheritable(reply_file, False)

    def load() -> Any:
        # The ranks share this file's offset, which a mapping leaves alone.
        with open(call_file, "rb"), mmap.mmap(call_file, 0, prot=mmap.PROT_READ) as call:
            return pickle.loads(call)

    with open(reply_file, "wb") as reply:
        if status := answer(load, reply):
            sys.exit(status)


def answer(load: Callable[[], Any], reply: IO[bytes]) -> int:
    """Make the call that `load` returns, write what came of it, and return an exit status."""
    # Read before the function can change them.
    worker, key = variables.worker(), os.fsencode(os.environ[SECRET])
    number = variables.rank_and_size()[0] if worker is None else worker
    launcher = variables.launcher_endpoints()
    try:
        fn, args, kwargs = load()
        cloudpickle.dump(Returned(fn(*args, **kwargs)), reply)
    except SystemExit:
        raise
    except BaseException as error:
        ExitReport.of(number, error).send(launcher, key)
        reply.seek(0)
        reply.truncate()
        pickle.dump(Raised.of(error), reply)
        return 1
    return 0


def _format(error: BaseException) -> str:
    below_main = error.__traceback__.tb_next if error.__traceback__ else None
    return "".join(traceback.format_exception(type(error), error, below_main))


def _pickled(error: BaseException) -> bytes:
    try:
        return bytes(cloudpickle.dumps(error))
    except Exception:
        return pickle.dumps(None)
