"""`commlib.spark.run_elastic`."""

import os
import signal
import sys
import time
from pathlib import Path

import cloudpickle
import numpy as np
import pytest

from commlib import CommTimeoutError, elastic
from commlib.launch import RankError

pytest.importorskip("pyspark", "4.1")

from commlib.spark import run_elastic


def record_sizes(folder, fail):
    """Rank 0 fails at step 3. Later steps are taken by two ranks, until there are three again."""

    @elastic.run
    def train(state):
        while len(state.sizes) < 5 or (state.sizes[-1] < 3 and not (folder / "enough").exists()):
            if len(state.sizes) == 3 and elastic.rank() == 0 and not (folder / "failed").exists():
                (folder / "failed").touch()
                fail()
            state.sizes.append(int(elastic.allreduce(np.array(1), elastic.Sum)))
            state.commit()
            time.sleep(0.05)
        return state.sizes

    elastic.init()
    return train(elastic.ObjectState(sizes=[]))


def executor_of(pid):
    while b"CoarseGrainedExecutorBackend" not in Path(f"/proc/{pid}/cmdline").read_bytes():
        pid = int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])
    return pid


@pytest.fixture(autouse=True)
def _by_value():
    cloudpickle.register_pickle_by_value(sys.modules[__name__])


def test_training_survives_a_killed_rank(spark, nothing_left, tmp_path):
    (tmp_path / "enough").touch()
    arguments = tmp_path, lambda: os.kill(os.getpid(), signal.SIGKILL)
    with nothing_left() as env:
        results = run_elastic(record_sizes, arguments, num_proc=3, min_num_proc=2, env=env)
    assert results == [[3, 3, 3, 2, 2]] * 2


@pytest.mark.spark
def test_a_lost_executor_is_replaced(sparks, nothing_left, tmp_path):
    sparks.get("local-cluster[3,1,512]", **{"spark.executor.memory": "512m"})
    arguments = (
        tmp_path,
        lambda: os.kill(executor_of(os.getpid()), signal.SIGKILL) or time.sleep(99),
    )
    with nothing_left() as env:
        first, *others = run_elastic(record_sizes, arguments, num_proc=3, min_num_proc=2, env=env)
    assert first[:4] == [3, 3, 3, 2]
    assert first[-1] == 3
    assert others == [first] * 2


@pytest.mark.spark
def test_an_exception_comes_back_with_its_traceback(spark):
    def fn():
        elastic.init()
        raise KeyError("no such sample")

    with pytest.raises(RankError, match="no such sample") as caught:
        run_elastic(fn, num_proc=2)
    assert 'raise KeyError("no such sample")' in caught.value.traceback


@pytest.mark.spark
def test_more_ranks_than_slots_fail_at_the_start_timeout(spark):
    with pytest.raises(CommTimeoutError, match=r"\b5\b"):
        run_elastic(print, num_proc=5, start_timeout=3)
