"""Autotuning with a fake clock, so that its choice does not depend on the load."""

import contextlib
import io
import logging
import os
import types
from unittest import mock


@contextlib.contextmanager
def rigged_autotuner(best_streams, best_threshold, **variables):
    """On a rank, around `init` and `shutdown`: turn tuning on, and have these settings be best."""
    from commlib._util import log
    from commlib.communicator import Communicator
    from commlib.training import basics
    from commlib.training.autotune import tuner

    seen = types.SimpleNamespace(streams=[], now=0.0, output=io.StringIO())

    def set_streams(comm, count, real=Communicator.set_streams):
        seen.streams.append(count)
        real(comm, count)

    def clock():
        threshold = basics.global_process_set.negotiator().options.fusion_threshold
        misses = (seen.streams[-1:] != [best_streams]) + (threshold != best_threshold)
        seen.now += 100**misses  # which outweighs any change in the number of operations
        return seen.now

    with (
        mock.patch.dict(os.environ, {"COMMLIB_AUTOTUNE": "1", **variables}),
        mock.patch.object(Communicator, "set_streams", set_streams),
        mock.patch.object(tuner, "time", types.SimpleNamespace(monotonic=clock)),
        mock.patch.object(log.logger, "handlers", [logging.StreamHandler(seen.output)]),
    ):
        yield seen


def tuned_settings(train):
    """On a rank of a running engine: tune while `train(steps)` runs, and return what is printed."""
    from commlib.training import basics

    basics.shutdown()
    with rigged_autotuner(1, 8 << 20) as seen:
        basics.init()
        train(50)
        basics.shutdown()
    basics.init()
    return seen.output.getvalue().rpartition("To pin the choice: ")[2].strip()
