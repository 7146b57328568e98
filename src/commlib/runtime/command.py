"""Running a command on several ranks."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Unpack

from commlib.errors import CommError
from commlib.runtime.events import HOST_TROUBLE
from commlib.runtime.execution import execute
from commlib.runtime.job import Job, Options
from commlib.runtime.limits import allow_files
from commlib.runtime.ranks import why_not_started
from commlib.runtime.sinks import say

if TYPE_CHECKING:
    from commlib.runtime.elastic.verdict import Verdict


def launch(command: Sequence[str | os.PathLike[str]], n: int, **options: Unpack[Options]) -> int:
    """Run `command` on `n` ranks as `commlib run` does, and return its status.

    `command` is an argument vector, which no shell sees. `env` is added to the caller's
    environment. The ranks fill the slots of `hosts`, or else run here; other hosts get the
    variables named in `forward` beside the usual ones, and have `start_timeout` seconds to get
    ready. `bind` confines each rank to its cores, `tag` starts each line of output with its rank,
    and `output_folder` gets a copy of it. Ranks that are told to stop are killed after `grace`
    seconds. A job that runs for more than `timeout` seconds is stopped, with status 124.
    `servers` adds parameter servers, as `--servers` does. `min_np`, `max_np`,
    `host_discovery_script`, `slots_per_host`, `elastic_timeout`, `reset_limit` and
    `cooldown_range` are as the flags of an elastic job.
    """
    if isinstance(command, str | bytes) or not command:
        raise TypeError(f"command must be a non-empty list of arguments, not {command!r}")
    return run_job(Job.of([os.fsdecode(argument) for argument in command], n, options))


def run_job(job: Job) -> int:
    """Run `job`, say on stderr why it failed if it did, and return its status."""
    allow_files(job.n)
    try:
        outcome = execute(job) if job.limits is None else _execute_elastic(job)
    except OSError as error:
        message, status = why_not_started(error, job.command[0])
        say([message])
        return status
    except CommError as error:
        say([str(error)])
        return HOST_TROUBLE
    say(outcome.summary())
    return outcome.status


def _execute_elastic(job: Job) -> "Verdict":
    # Imported late, because every command loads this module.
    from commlib.runtime.elastic import execution

    return execution.execute(job)
