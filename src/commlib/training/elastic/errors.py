"""The exceptions of elastic training, and telling a rank failure from a program's own error."""

from commlib.errors import CommError
from commlib.training.callback_errors import original_of
from commlib.training.elastic import frameworks


class HostsUpdatedInterrupt(RuntimeError):
    """Hosts are joining or leaving. All ranks raise it in the same call, and `run` catches it."""

    def __init__(self, skip_sync: bool = False) -> None:
        super().__init__("the job's hosts have changed: let this reach elastic.run")
        self.skip_sync = skip_sync  # Horovod's. Only the ranks that lack the state ever get it.


class StateLostError(CommError):
    """Every rank that held the training state is gone."""


def is_caused_by(error: BaseException, failure: BaseException) -> bool:
    """Return whether `error` is the form in which the engine's `failure` reached the program.

    A compiled graph replaces the exception of a callback with one of the framework's own. An error
    that the program raised while it handled the failure does not count.
    """
    if isinstance(error, CommError):
        return isinstance(error, type(failure))
    if isinstance(error.__cause__ or error.__context__, CommError):
        return False
    if original := original_of(str(error)):
        return isinstance(original, type(failure))
    # The program's own callbacks keep no original. If the error has another cause, it will recur.
    return isinstance(error, tuple(frameworks.callback_error_types))
