"""What a capture between the nodes shows of a job on the real Ray, whose own TLS is off."""

import contextlib
import io
import os
from types import SimpleNamespace

import pytest
from capture import Capture
from private_jobs import PrivateJob, recorded_secrets

import commlib

ray = pytest.importorskip("ray")

from commlib.ray import RayExecutor, ray_logger  # noqa: E402


def on_both_nodes(is_elastic):
    if not is_elastic:
        return RayExecutor(num_hosts=2)
    settings = RayExecutor.create_settings()
    hosts = {"host0": 1, "host1": 1}
    settings.discovery = SimpleNamespace(find_available_hosts_and_slots=lambda: hosts)
    return RayExecutor(settings, min_workers=2, override_discovery=False)


@pytest.mark.parametrize(
    ("is_elastic", "encryption"),
    [(False, None), (True, None), pytest.param(False, "off", marks=pytest.mark.thorough)],
)
def test_only_the_users_own_objects_show(on_driver, ray_cluster, is_elastic, encryption):
    job = PrivateJob(encryption)
    function, logged, state, stored = job.function, *(os.urandom(16) for _ in range(3))

    class Trainer:
        def __init__(self, state, references):
            self.state, self.stored = state, ray.get(references[0])

        def train(self):
            assert (self.state, self.stored) == (state, stored)
            ray_logger.log(logged)
            # A child needs a connection of its own, and must leave its parent's intact.
            if not (child := os.fork()):
                try:
                    ray_logger.log(logged)
                finally:
                    os._exit(0)
            os.waitpid(child, 0)
            return function(*args)

    def drive(_):
        del os.environ["COMMLIB_SECRET"]  # The harness's own.
        output, heard = io.StringIO(), []
        with (
            contextlib.redirect_stdout(output),
            recorded_secrets() as secrets,
            on_both_nodes(is_elastic) as executor,
        ):
            executor.start(Trainer, [state, [ray.put(stored)]], extra_env_vars=job.env)
            results = executor.execute(Trainer.train, [heard.append])
            if not is_elastic:
                results += ray.get(executor.run_remote(function, args))
                with pytest.raises(commlib.RankError, match=job.markers["exception"]):
                    executor.run(function, args, {"fail": True})
                for failed in executor.run_remote(function, args, {"fail": True}):
                    with pytest.raises(commlib.RankError, match=job.markers["exception"]):
                        ray.get(failed)
        assert heard == [logged] * 4
        return results, output.getvalue(), secrets

    args = job.args
    with Capture(ray_cluster.network) as capture:
        outcome = on_driver(drive)
    job.check(capture, *outcome)
    capture.assert_hidden(logged=logged, state=state)
    assert capture.shows(stored)  # So Ray's own traffic can be read.
