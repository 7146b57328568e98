"""The exceptions of elastic training, and telling a rank failure from a program's own error."""

from commlib.errors import CommError


class HostsUpdatedInterrupt(RuntimeError):
    """Hosts are joining or leaving. All ranks raise it in the same call, and `run` catches it."""

    def __init__(self, skip_sync: bool = False) -> None:
        super().__init__("the job's hosts have changed: let this reach elastic.run")
        self.skip_sync = skip_sync  # Horovod's. Only the ranks that lack the state ever get it.


class StateLostError(CommError):
    """Every rank that held the training state is gone."""


def is_caused_by(error: BaseException, failure: BaseException) -> bool:
    """Return whether `error` is the form in which the engine's `failure` reached the program.

    A compiled graph replaces an exception with one of the framework's own, and keeps only its
    type's name and its text. An error that the program raised while it handled the failure does
    not count.
    """
    kind = type(failure)
    if isinstance(error, kind):
        return True
    is_reaction = isinstance(error.__cause__ or error.__context__, CommError)
    return not is_reaction and f"{kind.__name__}: " in str(error)
