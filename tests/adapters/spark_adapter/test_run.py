"""`commlib.spark.run`."""

import atexit
import io
import os
import signal
import subprocess
import threading
import time
import uuid
from unittest import mock

import numpy as np
import pytest
from cluster_jobs import assert_same_as_any_job
from spawning import eventually

import commlib
from commlib.launch import RankError

pytest.importorskip("pyspark", "4.1")

from commlib.spark import run, run_elastic
from commlib.spark.executor_keys import ExecutorKeys
from commlib.spark.options import RunOptions
from commlib.spark.runner import launch


def test_results_come_in_rank_order_and_output_is_tagged(spark, nothing_left):
    def fn(base, *, factor):
        with commlib.init() as comm:
            print(f"I am {comm.rank}", end="")
            subprocess.Popen(["sleep", "600"])
            total = comm.allreduce(np.array(base + comm.rank)) * factor
            return comm.rank, comm.local_size, int(total), os.environ["GIVEN"], os.getpid()

    stdout = io.StringIO()
    with nothing_left() as env:
        results = run(fn, [10], {"factor": 2}, env=env | {"GIVEN": "a 'b' $c"}, stdout=stdout)
    assert [each[:4] for each in results] == [(rank, 3, 66, "a 'b' $c") for rank in range(3)]
    assert len({each[4] for each in results}) == 3
    assert sorted(stdout.getvalue().splitlines()) == [f"[{n}] I am {n}" for n in range(3)]
    # Spark's own workers, which it uses again, have none of the job's variables.
    tasks = spark.sparkContext.parallelize(range(3), 3)
    assert tasks.map(lambda _: os.environ.get("RANK")).collect() == [None] * 3


@pytest.mark.spark
@pytest.mark.parametrize("start", [run, run_elastic])
def test_a_slow_save_on_another_thread_is_waited_for(spark, tmp_path, start):
    def fn():
        with commlib.init() as comm:
            threading.Timer(13, (tmp_path / f"saved {comm.rank}").touch).start()

    start(fn, num_proc=2)
    assert sorted(path.name for path in tmp_path.glob("saved *")) == ["saved 0", "saved 1"]


def test_the_first_cause_comes_back_and_nothing_runs_twice(spark, nothing_left, tmp_path):
    def fn():
        comm = commlib.init()
        (tmp_path / uuid.uuid4().hex).touch()
        comm.barrier()
        if comm.rank == 0:
            comm.barrier()
        elif comm.rank == 1:
            time.sleep(600)
        comm.close()  # So that rank 0 is the first to raise.
        time.sleep(0.3)
        raise KeyError("no such sample")

    with nothing_left() as env, pytest.raises(RankError, match="no such sample") as caught:
        run(fn, env=env)
    assert caught.value.rank == 2
    assert 'raise KeyError("no such sample")' in caught.value.traceback
    assert isinstance(caught.value.__cause__, KeyError)
    assert len(list(tmp_path.iterdir())) == 3


@pytest.mark.parametrize("start", [run, run_elastic])
def test_the_variables_and_the_failure_report_are_those_of_any_job(spark, start):
    assert_same_as_any_job(lambda fn: start(fn, num_proc=2))


@pytest.mark.spark
@pytest.mark.parametrize("start", [run, run_elastic])
def test_results_are_kept_if_a_process_then_hangs_or_crashes(spark, nothing_left, start):
    def fn():
        rank = int(os.environ["RANK"])
        atexit.register(*[(time.sleep, 600), (os._exit, 3)][rank])
        return rank

    with nothing_left() as env:
        assert start(fn, num_proc=2, env=env | {"COMMLIB_TIMEOUT": "1"}) == [0, 1]


@pytest.mark.spark
@pytest.mark.parametrize("start", [run, run_elastic])
def test_a_result_is_kept_if_its_task_is_lost_before_the_process_has_ended(spark, start):
    def fn():
        atexit.register(time.sleep, 600)
        atexit.register(os.kill, os.getppid(), signal.SIGKILL)
        return "kept"

    assert start(fn, num_proc=1) == ["kept"]


def test_a_killed_rank_is_named_with_its_signal(spark):
    def fn():
        comm = commlib.init()
        if comm.rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        comm.barrier()

    with pytest.raises(RankError, match=r"rank 1 on .* was killed by SIGKILL") as caught:
        run(fn, num_proc=2)
    assert (caught.value.rank, caught.value.status) == (1, 137)


def test_more_ranks_than_slots_fail_at_the_start_timeout(spark, caplog):
    with pytest.raises(commlib.CommTimeoutError, match=r"4 Spark tasks.* 0.2 s.* room for 3"):
        run(os.getpid, num_proc=4, start_timeout=0.2)
    assert "waiting up to 0.2 s" in caplog.text


@pytest.mark.parametrize(
    ("arguments", "kind", "words"),
    [
        ({"fn": 3}, TypeError, "callable"),
        ({"args": [threading.Lock()]}, TypeError, "cannot be sent"),
        ({"num_proc": 0}, ValueError, "num_proc"),
        ({"num_proc": 1.5}, ValueError, "num_proc"),
        ({"start_timeout": 0}, ValueError, "start_timeout"),
        ({"env": {"A": 1}}, TypeError, "strings"),
    ],
)
def test_bad_arguments_start_nothing(spark, arguments, kind, words):
    with pytest.raises(kind, match=words):
        run(**{"fn": os.getpid} | arguments)


def test_no_secret_reaches_sparks_logs(spark, sparks):
    password = uuid.uuid4().hex

    def fn():
        with commlib.init():
            return os.environ["COMMLIB_SECRET"]

    spark.sparkContext.setLogLevel("DEBUG")
    try:
        secret, _ = run(fn, num_proc=2, env={"PASSWORD": password})
    finally:
        spark.sparkContext.setLogLevel("INFO")
    spark.sparkContext._jsc.sc().listenerBus().waitUntilEmpty()
    logs = [sparks.folder / "spark.log", *(sparks.folder / "events").rglob("events_*")]
    text = "".join(path.read_text(errors="replace") for path in logs)
    assert "commlib: 2 ranks" in text
    assert "barrier stage" in text
    assert " DEBUG " in text
    assert secret not in text
    assert password not in text


def test_the_stage_runs_again_on_a_new_executor_but_its_input_is_computed_once(spark, tmp_path):
    def compute(batches):
        (tmp_path / uuid.uuid4().hex).touch()
        yield from batches

    def count_rows():
        from commlib.spark import task

        return sum(map(len, task.partition()))

    frame = spark.range(0, 10, 1, 1).mapInArrow(compute, "id long")
    # The executor is then unknown, as one is that has just joined.
    with mock.patch.object(ExecutorKeys, "collect"):
        assert launch(RunOptions.of(2), count_rows, frame=frame) == [5, 5]
        assert run_elastic(lambda: 7, num_proc=1) == [7]
    assert len(list(tmp_path.iterdir())) == 1


@pytest.mark.spark
def test_slots_that_another_job_holds_fail_at_the_start_timeout(spark, tmp_path):
    def hold(_):
        (tmp_path / "held").touch()
        while not (tmp_path / "release").exists():
            time.sleep(0.1)

    other = threading.Thread(target=spark.sparkContext.parallelize([0], 1).foreach, args=[hold])
    other.start()
    try:
        eventually((tmp_path / "held").exists, 120)
        with pytest.raises(commlib.CommTimeoutError, match="Other jobs may be using"):
            run((tmp_path / "ran").touch, start_timeout=1)
        assert other.is_alive()
    finally:
        (tmp_path / "release").touch()
        other.join(120)
    assert run(lambda: 1) == [1, 1, 1]
    assert not (tmp_path / "ran").exists()


@pytest.mark.spark
def test_arguments_and_results_may_exceed_a_message(spark):
    data = np.random.default_rng(0).bytes(70 << 20)
    assert run(lambda given: given[::-1], [data], num_proc=1) == [data[::-1]]


@pytest.mark.spark
@pytest.mark.parametrize(
    ("fn", "words"),
    [(threading.Lock, "cannot pickle"), (lambda: os._exit(0), "exited before its function")],
)
def test_a_rank_with_no_result_is_an_error(spark, fn, words):
    with pytest.raises(RankError, match=words):
        run(fn, num_proc=1)


@pytest.mark.spark
def test_a_rank_that_cannot_start_says_why(spark):
    with pytest.raises(RankError, match="exited with status 1"):
        run(os.getpid, num_proc=2, env={"PYTHONIOENCODING": "no such codec"})


@pytest.mark.spark
@pytest.mark.parametrize("how", ["interrupt", "cancel"])
def test_stopping_the_caller_or_its_jobs_ends_the_ranks(spark, nothing_left, tmp_path, how):
    def fn():
        with commlib.init() as comm:
            comm.barrier()
            (tmp_path / "running").touch()
            time.sleep(600)

    def stop():
        eventually((tmp_path / "running").exists, 120)
        if how == "interrupt":
            os.kill(os.getpid(), signal.SIGINT)
        else:
            spark.sparkContext.cancelJobGroup("cell")

    spark.sparkContext.setJobGroup("cell", "as a notebook has")
    threading.Thread(target=stop).start()
    kind = KeyboardInterrupt if how == "interrupt" else RankError
    # PySpark's own handler would cancel every job, and leave nothing to test.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with nothing_left() as env, pytest.raises(kind):
            run(fn, num_proc=2, env=env)
    finally:
        signal.signal(signal.SIGINT, before)
        spark.sparkContext.setLocalProperty("spark.jobGroup.id", None)


@pytest.mark.spark
def test_lost_output_raises_and_keeps_the_results(spark):
    full = mock.Mock(encoding="utf-8", closed=False, **{"write.side_effect": OSError("no room")})
    with pytest.raises(OSError, match="cannot write to stdout: no room") as caught:
        run(lambda: print("lost") or 7, num_proc=1, stdout=full)
    assert caught.value.results == [7]


@pytest.mark.spark
def test_ranks_see_their_machines_gpus_and_know_their_own(sparks, tmp_path):
    script = tmp_path / "gpus.sh"
    script.write_text("""#!/bin/sh\necho '{"name": "gpu", "addresses": ["5", "7"]}'\n""")
    script.chmod(0o755)
    amounts = {"worker": 2, "executor": 2, "task": 1}
    settings = {f"spark.{owner}.resource.gpu.amount": count for owner, count in amounts.items()}
    settings["spark.worker.resource.gpu.discoveryScript"] = str(script)
    sparks.get("local-cluster[1,2,512]", **settings | {"spark.executor.memory": "512m"})

    def fn():
        from commlib.spark.task import get_available_devices

        return sorted(os.environ["CUDA_VISIBLE_DEVICES"].split(",")), get_available_devices()

    try:
        assert run(fn, num_proc=2) == [(["5", "7"], ["0"]), (["5", "7"], ["1"])]
    finally:
        sparks.stop()


@pytest.mark.spark
def test_dynamic_allocation_needs_no_barrier_stage(sparks):
    dynamic = {"enabled": "true", "testing": "true", "initialExecutors": "1"}
    sparks.get("local[3]", **{f"spark.dynamicAllocation.{k}": v for k, v in dynamic.items()})
    try:
        assert run(lambda: commlib.init().allgather_object(1), num_proc=2) == [[1, 1]] * 2
    finally:
        sparks.stop()
