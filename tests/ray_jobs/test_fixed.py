"""A fixed number of workers, on the real Ray."""

import ctypes
import gc
import io
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import redirect_stderr, redirect_stdout
from unittest import mock

import numpy as np
import pytest
from cluster_jobs import assert_same_as_any_job
from harness import SHORT_TIMEOUT
from spawning import eventually

import commlib
from commlib._rpc.message import MAX_SIZE

ray = pytest.importorskip("ray")

from commlib.ray import RayExecutor, ray_logger  # noqa: E402


def place():
    with commlib.init() as comm:
        assert os.environ["LOCAL_RANK"] == str(comm.local_rank)
        total = int(comm.allreduce(np.array(10**comm.rank)))
        visible = os.environ["CUDA_VISIBLE_DEVICES"].split(",")
        own = [str(each) for each in ray.get_runtime_context().get_accelerator_ids()["GPU"]]
        return comm.rank, socket.gethostname(), comm.local_rank, visible, own, total


def test_ranks_go_host_by_host_and_a_local_rank_picks_the_workers_own_gpu(on_driver, ray_cluster):
    @on_driver
    def places(_):
        with RayExecutor(num_workers=4, use_gpu=True) as executor:
            executor.start()
            return executor.run(place)

    ranks, hosts, local_ranks, *_ = zip(*places, strict=True)
    assert (ranks, local_ranks) == ((0, 1, 2, 3), (0, 1, 0, 1))
    assert hosts[0] == hosts[1] != hosts[2] == hosts[3]
    for _, host, local_rank, visible, own, total in places:
        assert sorted(visible) == {"host0": ["0", "1"], "host1": ["5", "7"]}[host]
        assert ([visible[local_rank]], total) == (own, 1111)


def test_num_hosts_spreads_workers_that_would_fit_on_one(on_driver):
    @on_driver
    def places(_):
        with RayExecutor(num_hosts=2, use_gpu=True, gpus_per_worker=2) as executor:
            executor.start()
            return executor.run(place)

    found = {host: (local_rank, sorted(visible)) for _, host, local_rank, visible, *_ in places}
    assert found == {"host0": (0, ["0", "1"]), "host1": (0, ["5", "7"])}


def test_the_variables_and_the_failure_report_are_those_of_any_job(on_driver):
    @on_driver
    def _(_):
        nodes = [node for node in ray.nodes() if node["NodeManagerHostname"] == "host0"]
        here = [{"ray.io/node-id": nodes[0]["NodeID"]}]
        group = ray.util.placement_group([{"CPU": 2}], bundle_label_selector=here)
        in_group = mock.patch("ray.util.get_current_placement_group", return_value=group)
        with in_group, RayExecutor(num_workers=2) as executor:
            executor.start()
            assert_same_as_any_job(executor.run)
            # The calls of that failure do not explain a later one.
            with pytest.raises(commlib.RankError, match="ZeroDivisionError") as caught:
                executor.run(lambda: 1 / 0)
            assert not hasattr(caught.value, "__notes__")
        ray.util.remove_placement_group(group)


def test_every_way_to_call(on_driver, ray_cluster, tmp_path):
    class Counter:
        def __init__(self, start, *, step):
            from commlib.training import basics as hvd

            hvd.init()
            self.hvd, self.value, self.step = hvd, start + hvd.rank(), step

        def advance(self):
            self.value += self.step
            ray_logger.log({"value": self.value})
            return self.hvd.allgather_object(self.value)

    def scaled(x, *, by):
        return x * by * int(os.environ["RANK"]), os.environ["GIVEN"]

    @on_driver
    def secret(_):
        del os.environ["COMMLIB_SECRET"]  # The harness's own.
        settings = RayExecutor.create_settings(timeout_s=120, nics={"eth0"})
        with RayExecutor(settings, num_workers=2) as executor:
            env = {"GIVEN": 7, "HOROVOD_TIMELINE": tmp_path / "trace.json"}
            executor.start(Counter, [10], {"step": 5}, env)
            with pytest.raises(commlib.CommError, match="started already"):
                executor.start()
            assert executor.execute(Counter.advance) == [[15, 16]] * 2
            heard = []
            callbacks = [lambda info: info["absent"], heard.append]
            assert executor.execute(Counter.advance, callbacks) == [[20, 21]] * 2
            assert sorted(info["value"] for info in heard) == [20, 21]
            assert executor.execute_single(lambda counter: counter.value) == 20
            assert executor.run(scaled, [2], {"by": 3}) == [(0, "7"), (6, "7")]
            assert ray.get(executor.run_remote(scaled, [1], {"by": 4})) == [(0, "7"), (4, "7")]
            assert executor.run(lambda: os.environ["COMMLIB_INTERFACE"]) == ["eth0"] * 2
            backwards = executor.run(lambda: os.environ["COMMLIB_SECRET"][::-1])[0]
        with pytest.raises(commlib.CommError, match=r"call start\(\) first"):
            executor.run(print)
        return backwards[::-1]

    assert json.loads((tmp_path / "trace.json").read_text())
    logs = [path for path in ray_cluster.folder.rglob("*") if path.is_file()]
    assert len(secret) == 64
    assert any(path.name.startswith("worker-") for path in logs)
    assert not [path for path in logs if secret.encode() in path.read_bytes()]
    assert secret not in ray_cluster.driver.stderr(0)
    assert "a callback raised KeyError('absent')" in ray_cluster.driver.stderr(0)


def test_references_in_calls_and_results_stay_valid(on_driver):
    class Custom:
        def __reduce__(self):
            raise TypeError("only the registered serializer will do")

    class Keeper:
        def read(self):
            return "kept"

    def keep(given, custom):
        os.kept = given  # Beyond this call, and beyond the driver's own references.
        return custom, ray.put(np.full(50_000, int(os.environ["RANK"])))

    def read_kept():
        reference, actor = os.kept
        return int(ray.get(reference).sum()), ray.get(actor.read.remote())

    @on_driver
    def _(_):
        ray.util.register_serializer(Custom, serializer=lambda _: 7, deserializer=str)
        with RayExecutor(num_hosts=2) as executor:
            executor.start()
            given = ray.put(np.ones(50_000)), ray.remote(num_cpus=0)(Keeper).remote()
            results = executor.run(keep, [given, Custom()])
            results += ray.get(executor.run_remote(keep, [given, Custom()]))
            del given
            gc.collect()
            assert executor.run(read_kept) == [(50_000, "kept")] * 2
            found = [(custom, ray.get(made)[-1]) for custom, made in results]
            assert found == [("7", 0), ("7", 1)] * 2
            assert executor.execute_single(lambda _: bytes(MAX_SIZE + 1)) == bytes(MAX_SIZE + 1)
            unfinished = executor.run_remote(lambda: time.sleep(0.3) or 20)
        # They outlive the workers, and are arguments for any task.
        assert ray.get(ray.remote(lambda a, b: a + b).remote(*unfinished)) == 40


def test_output_is_tagged_and_survives_a_crash(on_driver):
    def talk():
        # More than a pipe holds, from C code that keeps the GIL.
        ctypes.PyDLL(None).write(1, b"line\n" * 50_000, 250_000)
        subprocess.run(["sh", "-c", "echo from a child >&2"], check=True)

    def crash():
        os.write(2, b"last words")
        os.kill(os.getpid(), signal.SIGKILL)

    @on_driver
    def streams(_):
        with redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()) as err:
            executor = RayExecutor(num_workers=1)
            executor.start()
            executor.run(talk)
            with pytest.raises(commlib.RankError, match="died"):
                executor.run(crash)
        return out.getvalue(), err.getvalue()

    assert streams[0].count("[0] line\n") == 50_000
    assert "[0] from a child\n[0] last words" in streams[1]


def fail_on_rank_one():
    try:
        with commlib.init() as comm:
            if comm.rank == 1:
                raise KeyError("no such column")
            comm.barrier()
    except KeyError:
        time.sleep(0.3)  # So that the other rank fails first.
        raise


def test_the_cause_comes_back_and_the_workers_can_go_on(on_driver):
    class Unloadable:
        def __reduce__(self):
            return __import__, ("no_such_module",)

    @on_driver
    def _(_):
        with RayExecutor(num_workers=2) as executor:
            executor.start()
            with pytest.raises(commlib.RankError, match=r"^rank 1 on host.* KeyError") as caught:
                executor.run(fail_on_rank_one)
            assert caught.value.rank == 1
            assert "in fail_on_rank_one" in caught.value.traceback
            assert caught.value.__cause__.args == ("no such column",)

            with pytest.raises(commlib.RankError, match="raised SystemExit: 3"):
                executor.run(sys.exit, [3])
            with pytest.raises(commlib.RankError, match=r"(?s)send its result.*_thread\.lock"):
                executor.run(lambda: threading.Lock())
            with pytest.raises(commlib.RankError, match=r"(?s)load the call.*no_such_module"):
                executor.run(print, [Unloadable()])
            with pytest.raises(commlib.RankError, match=r"driver cannot load .*no_such_module"):
                executor.run(Unloadable)
            with pytest.raises(TypeError, match=r"_thread\.lock"):
                executor.run(print, [threading.Lock()])
            assert executor.run(lambda: os.environ["RANK"]) == ["0", "1"]

            with pytest.raises(commlib.RankError, match=r"rank 1 on host.* KeyError") as caught:
                ray.get(executor.run_remote(fail_on_rank_one))
            assert caught.value.rank == 1


def test_a_dead_worker_is_named_and_the_executor_starts_again(on_driver):
    def die():
        with commlib.init() as comm:
            if comm.rank == 1:
                os.kill(os.getpid(), signal.SIGKILL)
            comm.barrier()

    def leave_the_other_waiting():
        if os.environ["RANK"] == "0":
            raise OSError("no data")
        commlib.init()

    @on_driver
    def _(_):
        executor = RayExecutor(num_workers=2)
        executor.start()
        pid = executor.run(os.getpid)[1]
        with pytest.raises(commlib.RankError, match=rf"^rank 1 on host\d \(pid {pid}\) died"):
            executor.run(die)
        # No shutdown: a failure that loses or strands a worker must itself leave nothing.
        with pytest.raises(commlib.RankError, match=r"^rank 0 .* OSError: no data") as caught:
            executor.start(leave_the_other_waiting)
        assert "workers were stopped" in caught.value.__notes__[0]


def test_no_rank_waits_in_init_for_one_that_died_under_run_remote(on_driver):
    def die_before_init():
        if os.environ["RANK"] == "1":
            os._exit(1)
        with pytest.raises(commlib.CommError) as caught:
            commlib.init()
        return str(caught.value)

    @on_driver
    def _(_):
        with RayExecutor(num_workers=2) as executor:
            executor.start()
            first, second = executor.run_remote(die_before_init)
            with pytest.raises(ray.exceptions.RayActorError):
                ray.get(second, timeout=100)
            assert "rank 1" in ray.get(first, timeout=100)


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ({"num_workers": 5}, "5 workers of 1 CPU within 0.3 s. .* 4 CPU on 2 nodes, .* for 4,"),
        (
            {"num_workers": 1, "use_gpu": True, "gpus_per_worker": 3},
            "1 worker of 1 CPU and 3 GPU .* 4 CPU and 4 GPU on 2 nodes, which is room for 0,",
        ),
        ({"num_hosts": 1, "num_workers_per_host": 3}, "3 on each of 1 node, .* 3 on 0 of them"),
        ({"min_workers": 5}, "5 workers of 1 CPU within 0.3 s. .* room for 4,"),
    ],
)
def test_too_many_workers(on_driver, asked, message):
    @on_driver
    def _(_):
        executor = RayExecutor(RayExecutor.create_settings(timeout_s=0.3), **asked)
        with pytest.raises(commlib.CommTimeoutError, match=message):
            executor.start()


def test_workers_share_the_callers_placement_group(on_driver):
    def trial():
        with RayExecutor(num_workers=2) as executor:
            executor.start()
            found = executor.run(lambda: ray.util.get_current_placement_group().id.hex())
        executor = RayExecutor(RayExecutor.create_settings(0.5), num_workers=3)
        with pytest.raises(commlib.CommTimeoutError, match=r"(?s)of 3 workers.*caller's placement"):
            executor.start()
        return found

    @on_driver
    def _(_):
        group = ray.util.placement_group([{"CPU": 1}] * 3)
        where = ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy(group, 0)
        found = ray.get(ray.remote(trial).options(scheduling_strategy=where).remote())
        assert found == [group.id.hex()] * 2
        assert ray.util.placement_group_table(group)["state"] == "CREATED"
        ray.util.remove_placement_group(group)


def test_ctrl_c_ends_the_workers(on_driver, ray_cluster, tmp_path):
    def hang():
        with commlib.init() as comm:
            (tmp_path / str(comm.rank)).touch()
            comm.barrier() if comm.rank else time.sleep(600)

    def drive(_):
        signal.signal(signal.SIGINT, signal.default_int_handler)
        executor = RayExecutor(num_workers=2)
        executor.start()
        with pytest.raises(KeyboardInterrupt):
            executor.run(hang)

    driver = ray_cluster.driver
    driver.start(drive, connect=False)
    eventually(lambda: len(list(tmp_path.iterdir())) == 2, 120)
    assert len(ray_cluster.workers()) == 2
    os.kill(driver.pid(0), signal.SIGINT)
    driver.results()


@pytest.mark.silence
def test_a_frozen_worker_is_named_and_ended(on_driver):
    def freeze():
        with commlib.init(heartbeat_timeout=SHORT_TIMEOUT) as comm:
            if comm.rank == 1:
                os.kill(os.getpid(), signal.SIGSTOP)
            comm.barrier()

    @on_driver
    def _(_):
        executor = RayExecutor(num_workers=2)
        executor.start()
        with pytest.raises(commlib.RankError, match=r"^rank 1 .* still running when rank 0 lost"):
            executor.run(freeze)


@pytest.mark.silence
def test_a_killed_driver_leaves_nothing(on_driver, ray_cluster):
    def drive(_):
        executor = RayExecutor(num_workers=2)
        executor.start()
        executor.run(time.sleep, [600])

    ray_cluster.driver.start(drive, connect=False)
    eventually(lambda: len(ray_cluster.workers()) == 2, 120)
    ray_cluster.driver.stop()
