"""An elastic commit never keeps the result of an aborted call."""

import os
import signal
import time

import gpu_arrays as gpu
import numpy as np
import pytest

import commlib
from commlib import elastic


@pytest.mark.parametrize("owner", ["the job", "the program"])
def test_a_commit_raises_and_training_goes_on_from_the_one_before(machine, owner):
    """The program's own communicator stays open and broken, as a process group would."""

    def train_on_rank(rank):
        elastic.init()
        own = commlib.init()
        entries, x = [], gpu.array(np.ones(5000))

        class State(elastic.State):
            """It has one copy, so a commit that fails halfway cannot be undone."""

            step = saved = 0

            def save(self):
                self.saved = self.step

            def restore(self):
                self.step = self.saved

            def sync(self):
                self.step = elastic.broadcast_object(self.step)

        @elastic.run
        def train(state):
            entries.append((state.step, elastic.size()))
            while state.step < 4:
                is_fatal = state.step == 2 and len(entries) == 1
                if len(entries) == 1:
                    gpu.delay(100 * (is_fatal and rank == 2))
                    comm = (
                        elastic.global_process_set.negotiator().comm if owner == "the job" else own
                    )
                    comm.allreduce(x, out=x)
                    elastic.barrier()
                if is_fatal and rank == 2:
                    time.sleep(0.3)  # The others are inside `commit` by then.
                    os.kill(os.getpid(), signal.SIGKILL)
                state.step += 1
                state.commit()
            return state.step

        return train(State()), entries

    job = machine.new_job(3)
    job.start(train_on_rank, connect=False)
    assert job.results([0, 1]) == [(4, [(0, 3), (2, 2)])] * 2
