"""The deadline of a wait in `init`, and its stall warning."""

from commlib._util import log
from commlib._util.deadline import Deadline
from commlib.settings import Settings


class InitDeadline(Deadline):
    """Warns and expires as the core's own waits do."""

    def __init__(self, settings: Settings) -> None:
        warn_after = min(settings.stall_warning, settings.timeout / 2)
        super().__init__(settings.timeout, warn_after)
        self._is_quiet = settings.log_level == "error"

    def warn(self, rank: int, missing: str) -> None:
        """Log that `rank` is still waiting for `missing`."""
        if not self._is_quiet:
            text = "rank %d has waited %.1f s in init for %s"
            log.logger.warning(text, rank, self.elapsed, missing)
