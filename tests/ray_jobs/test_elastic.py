"""Workers that come and go with the nodes of the real Ray."""

import os
import socket
import time
from types import SimpleNamespace

import numpy as np
import pytest
from cluster_jobs import assert_same_as_any_job
from spawning import eventually

import commlib

ray = pytest.importorskip("ray")

from commlib.ray import RayExecutor, ray_logger  # noqa: E402


def only(hosts):
    settings = RayExecutor.create_settings()
    settings.discovery = SimpleNamespace(find_available_hosts_and_slots=lambda: hosts)
    return {"settings": settings, "override_discovery": False}


def test_training_follows_a_node_that_joins_and_then_dies(on_driver, ray_cluster, tmp_path):
    def train():
        from commlib import elastic

        elastic.init()
        own = ray.get_runtime_context().get_accelerator_ids()["GPU"]
        visible = os.environ["CUDA_VISIBLE_DEVICES"].split(",")
        assert [visible[elastic.local_rank()]] == own
        assert sorted(visible) == {"host0": ["0", "1"], "host2": ["3", "4"]}[socket.gethostname()]

        @elastic.run
        def loop(state):
            while 3 not in state.sizes or state.sizes[-1] != 1:
                state.total += int(elastic.allreduce(np.array(1), elastic.Sum))
                state.sizes.append(elastic.size())
                state.commit()
                (tmp_path / str(elastic.size())).touch()
                time.sleep(0.05)
            ray_logger.log("done")
            return state.sizes, state.total

        return loop(elastic.ObjectState(sizes=[], total=0))

    spare = ray_cluster.hosts[2]
    hosts = {"host0": 1, spare.address: 8}

    def drive(_):
        with RayExecutor(min_workers=1, use_gpu=True, **only(hosts)) as executor:
            executor.start()
            heard = []
            return executor.run(train, callbacks=[heard.append]), heard

    driver = ray_cluster.driver
    driver.start(drive, connect=False)
    try:
        eventually((tmp_path / "1").exists, 120)
        ray_cluster.add_node(spare, "3,4")
        eventually((tmp_path / "3").exists, 120)
    except AssertionError:
        driver.results(seconds=1)
        raise
    finally:
        ray_cluster.remove_node(spare)
    [([(sizes, total)], heard)] = driver.results()
    assert (sizes[0], max(sizes), sizes[-1]) == (1, 3, 1)
    assert (total, heard) == (sum(sizes), ["done"])


def test_the_variables_and_the_failure_report_are_those_of_any_job(on_driver):
    @on_driver
    def _(_):
        with RayExecutor(min_workers=2, **only({"host0": 2})) as executor:
            executor.start()
            assert_same_as_any_job(executor.run)


def test_the_job_takes_the_room_that_others_leave_and_reports_a_failure(on_driver):
    class Trainer:
        def __init__(self, data):
            self.data = ray.get(data[0])

        def fail(self):
            with commlib.init() as comm:
                comm.barrier()
                raise KeyError(f"{self.data} on {comm.size}")

    @on_driver
    def _(_):
        others = ray.util.placement_group([{"CPU": 1}] * 2)
        assert others.wait(120)
        eventually(lambda: ray.available_resources()["CPU"] == 2)
        with RayExecutor(min_workers=2, cooldown_range=[600, 600]) as executor:
            executor.start(Trainer, [[ray.put("digits")]])
            with pytest.raises(commlib.RankError, match=r"\(rank \d\) on host\d") as caught:
                executor.execute(Trainer.fail)
            assert "in fail" in caught.value.traceback
            assert caught.value.__cause__.args == ("digits on 2",)
            with pytest.raises(NotImplementedError, match="run_remote needs a fixed job"):
                executor.run_remote(print)
        ray.util.remove_placement_group(others)
