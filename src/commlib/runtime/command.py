"""Running a command on several ranks."""

import os
from collections.abc import Sequence
from typing import Unpack

from commlib.errors import CommError
from commlib.runtime.job import Job, Options
from commlib.runtime.sinks import say


def launch(command: Sequence[str | os.PathLike[str]], n: int, **options: Unpack[Options]) -> int:
    """Run a command on `n` ranks, as `commlib run` does.

    Args:
        command: The program and its arguments. No shell sees them.
        n: The number of ranks. An elastic job starts when its hosts have this many slots.
        **options: Any of the following.

            - `env`: variables that are added to the caller's environment.
            - `hosts`: where the ranks run, as in `"a:4,b:4"`. By default they run here.
            - `ssh`: an `Ssh`, which says how to reach other hosts.
            - `forward`: further variables for other hosts, as names or patterns with `*`.
            - `start_timeout`: the seconds that hosts have to get ready; 120 by default.
            - `bind`: whether each rank is confined to its own cores; true by default.
            - `tag`: whether each line of output starts with its rank; true by default.
            - `output_folder`: a folder that gets a copy of each rank's output.
            - `grace`: the seconds that a rank has to obey a signal; 5 by default.
            - `timeout`: the seconds after which the job is stopped.
            - `servers`: parameter servers, as `--servers` takes them.
            - `min_np`, `max_np`, `host_discovery_script`, `slots_per_host`, `elastic_timeout`,
              `reset_limit`, `cooldown_range`: as the flags of an elastic job.

    Returns:
        The exit status that `commlib run` would have, or 124 after `timeout`. The cause of a
        failure is printed on stderr.

    Raises:
        TypeError: `command` is not a list, or an option is unknown or has the wrong type.
        ValueError: An option has a bad value.
    """
    if isinstance(command, str | bytes) or not command:
        raise TypeError(f"command must be a non-empty list of arguments, not {command!r}")
    return run_command(Job.of([os.fsdecode(argument) for argument in command], n, options))


def run_command(job: Job) -> int:
    """Run `job`, say on stderr why it failed if it did, and return its status."""
    # Imported late, because every command loads this module.
    from commlib.runtime.driver import run_job
    from commlib.runtime.events import HOST_FAILURE
    from commlib.runtime.process import explain_start_error
    from commlib.runtime.providers.ssh import provider_for

    try:
        result = run_job(job, provider_for(job))
    except OSError as error:
        message, status = explain_start_error(error, job.command[0])
        say([message])
        return status
    except CommError as error:
        say([str(error)])
        return HOST_FAILURE
    say(result.summary())
    return result.status
