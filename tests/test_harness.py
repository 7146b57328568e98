"""A failure that cannot be repeated leaves only its report, so that must say enough."""

import threading

import pytest
from harness import wait_until


def test_a_late_rank_shows_the_stacks_of_its_threads(new_job, tmp_path):
    stuck = tmp_path / "stuck"

    def stuck_in_a_thread():
        stuck.touch()
        threading.Event().wait()

    def stuck_in_a_join(_):
        thread = threading.Thread(target=stuck_in_a_thread)
        thread.start()
        thread.join()

    job = new_job(1)
    job.start(stuck_in_a_join, connect=False)
    wait_until(stuck.exists)
    with pytest.raises(AssertionError, match="rank 0 did not finish") as failure:
        job.results(seconds=0)
    assert "in stuck_in_a_thread" in str(failure.value)
    assert "in stuck_in_a_join" in str(failure.value)
    assert job.stopped
