"""What a capture shows of a job on a standalone cluster, whose own encryption is off.

The driver and the master are on host0. host1 and host2 each have an executor with one core.
"""

import io
import os
import signal
import subprocess
import zipfile
from contextlib import ExitStack, suppress
from unittest import mock

import numpy as np
import pytest
from capture import Capture
from harness import Job
from private_jobs import PrivateJob, recorded_secrets
from spawning import eventually

from tools import cluster

pytest.importorskip("pyspark", "4.1")

from commlib.spark import run, run_elastic
from commlib.spark.executor_keys import ExecutorKeys

pytestmark = pytest.mark.spark


@pytest.fixture(scope="module")
def standalone(sparks, tmp_path_factory):
    """Yield the network, and a function that runs another one on the driver."""
    if problem := cluster.problem():
        pytest.skip(problem)
    folder = tmp_path_factory.mktemp("standalone")
    with cluster.Cluster(3) as network, ExitStack() as stack:
        head = network.hosts[0]
        master = f"spark://{head.address}:7077"

        def variables(host):
            names = f" -Djdk.net.hosts.file={network.hosts_file(host)}"
            return sparks.variables | {
                "SPARK_LOCAL_IP": host.address,
                "SPARK_LOCAL_DIRS": str(folder / host.name),
                "JAVA_TOOL_OPTIONS": sparks.variables["JAVA_TOOL_OPTIONS"] + names,
            }

        def start(host, name, *words):
            program = f"{sparks.variables['SPARK_HOME']}/bin/spark-class"
            command = host.command(program, f"org.apache.spark.deploy.{name}", *words)
            stack.enter_context(subprocess.Popen(command, env=os.environ | variables(host)))
            stack.callback(_empty, host)

        start(head, "master.Master", "--host", head.address)
        for host in network.hosts[1:]:
            start(host, "worker.Worker", master, "-c", "1", "-m", "512m", "-d", folder / host.name)
        driver, own = Job(1, folder, hosts=[head]), variables(head)
        stack.callback(driver.stop)

        def connect(_):
            from pyspark.sql import SparkSession

            os.environ.update(own)
            os.chdir(folder)
            settings = {"spark.executor.memory": "512m", "spark.ui.enabled": "false"}
            spark = SparkSession.Builder().master(master).config(map=settings).getOrCreate()
            executors = spark.sparkContext._jsc.sc().statusTracker().getExecutorInfos
            eventually(lambda: len(executors()) == 3, 200)

        driver.run(connect, connect=False)
        yield network, lambda fn: driver.run(fn, connect=False)[0]


def _empty(host):
    def is_empty():
        for pid in (inside := host.processes()):
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        return not inside

    eventually(is_empty)


@pytest.mark.parametrize(("start", "encryption"), [(run, None), (run_elastic, None), (run, "off")])
def test_only_sparks_own_jobs_show(standalone, start, encryption):
    (network, on_driver), job = standalone, PrivateJob(encryption)
    function, in_closure = job.function, os.urandom(16)

    def drive(_):
        from pyspark import SparkContext

        del os.environ["COMMLIB_SECRET"]  # The harness's own.
        SparkContext.getOrCreate().parallelize([0]).map(lambda _: len(in_closure)).collect()
        output = io.StringIO()
        with recorded_secrets() as secrets:
            results = start(function, job.args, num_proc=2, env=job.env, stdout=output)
            with pytest.raises(Exception, match=job.markers["exception"]):
                start(function, job.args, {"fail": True}, num_proc=2, env=job.env)
        return results, output.getvalue(), secrets

    with Capture(network) as capture:
        outcome = on_driver(drive)
    job.check(capture, *outcome)
    assert capture.shows(in_closure)  # So Spark's own traffic can be read.


def test_a_fit_shows_no_weights(standalone, tmp_path):
    pytest.importorskip("torch")
    network, on_driver = standalone
    weights = np.random.default_rng().random(64, "f4")

    def drive(_):
        import torch
        from pyspark.sql import SparkSession

        from commlib.spark.torch import TorchEstimator

        model = torch.nn.Linear(64, 1, bias=False)
        model.weight.data[0] = torch.from_numpy(weights.copy())
        frame = SparkSession.active().createDataFrame([([1.0] * 64, 0.0)] * 8, ["x", "y"])
        estimator = TorchEstimator(
            model=model,
            optimizer=torch.optim.SGD(model.parameters(), 0.001),
            loss=torch.nn.MSELoss(),
            feature_cols=["x"],
            label_cols=["y"],
            num_proc=2,
            store=str(tmp_path),
        )
        return estimator.fit(frame).getModel().weight.detach().numpy()[0]

    with Capture(network) as capture:
        trained = on_driver(drive)
    assert (trained != weights).all()
    with zipfile.ZipFile(next(tmp_path.rglob("epoch-*.zip"))) as checkpoint:
        assert any(trained.tobytes() in checkpoint.read(name) for name in checkpoint.namelist())
    capture.assert_hidden(initial=weights[:8].tobytes(), trained=trained[:8].tobytes())


def test_a_task_on_a_known_executor_makes_way_for_one_on_a_new_executor(standalone):
    def drive(_):
        collect = ExecutorKeys.collect
        with mock.patch.object(ExecutorKeys, "collect", lambda keys, _: collect(keys, 1)):
            return run(lambda: os.uname().nodename, num_proc=2)

    assert sorted(standalone[1](drive)) == ["host1", "host2"]
