"""Shows on stderr how far a benchmark has come."""

import contextlib
import sys
from collections.abc import Callable, Iterator

#: Takes a label, and the fraction that is done.
Progress = Callable[[str, float], None]

_TENTHS = 10


def hidden(label: str, done: float) -> None:
    pass


@contextlib.contextmanager
def shown() -> Iterator[Progress]:
    """Yield a progress bar. In a log, or behind a launcher, it is a line for each tenth."""
    if not sys.stderr.isatty():
        yield _Lines()
        return
    from rich import console, progress

    # Drawn only between measurements: a thread that redraws it would take time from the ranks.
    terminal = console.Console(stderr=True)
    with progress.Progress(console=terminal, auto_refresh=False, transient=True) as bar:
        task = bar.add_task("", total=1)
        yield lambda label, done: bar.update(task, description=label, completed=done, refresh=True)


class _Lines:
    _tenths = 0

    def __call__(self, label: str, done: float) -> None:
        if int(done * _TENTHS) > self._tenths:
            self._tenths = int(done * _TENTHS)
            print(f"{done:4.0%} {label}", file=sys.stderr, flush=True)
