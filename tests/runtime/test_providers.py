"""The driver with providers like Ray's and Spark's. The workers are real processes."""

import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import cloudpickle
import numpy as np
import pytest
from spawning import DEADLINE, eventually, state_of

import commlib
from commlib._rpc import Channel, Message, Server, keys, message
from commlib.runtime import addresses, calls, worker
from commlib.runtime.driver import run_job
from commlib.runtime.events import (
    HOST_FAILURE,
    HostLost,
    HostReady,
    WorkerExited,
    WorkerReleased,
    WorkerStarted,
)
from commlib.runtime.failures import WorkerFailure, root_cause_first
from commlib.runtime.function import rank_error, results
from commlib.runtime.job import Job
from commlib.runtime.providers import login
from commlib.runtime.providers.agents import AgentProvider
from commlib.runtime.providers.base import JobContext, Provider, WorkerSpec
from commlib.runtime.providers.cluster import MachineNames
from commlib.runtime.providers.connection import AgentConnection, start_message
from commlib.runtime.providers.local import LocalProvider
from commlib.runtime.result import Cause
from commlib.runtime.scaling import Scaling
from commlib.runtime.watchdog import Watchdog
from commlib.settings import Settings

cloudpickle.register_pickle_by_value(sys.modules[__name__])

_IN_PROCESS = """
import os, pickle, sys
from commlib.runtime.worker import run_in_process
exit = run_in_process(*pickle.load(sys.stdin.buffer))
assert not {"RANK", "COMMLIB_SECRET", "COMMLIB_LAUNCHER"} & os.environ.keys()
pickle.dump(exit, sys.stdout.buffer)
"""
_TASK = """
import pickle, sys
from commlib.runtime import addresses, agent, protocol
token, number = pickle.load(sys.stdin.buffer)
channel = addresses.dial_driver(token)
channel.send(protocol.Consumed(number))  # Any message with a number will do.
agent.Agent(channel).serve()
"""
FIXED_AND_ELASTIC = pytest.mark.parametrize("scaling", [None, Scaling(n=2, min_np=1)])


class Actors(Provider):
    """As with Ray, a worker is a process of the provider's, and no agent runs."""

    loopback = True

    def __init__(self, **hosts):
        self.hosts, self.processes, self.stopped = hosts, {}, set()

    def discover(self):
        return self.hosts

    def connect(self, host):
        self.context.report(HostReady(host, addresses.probe(self.context.token)))

    def start(self, worker):
        if worker.host == "broken":
            raise OSError("no room")
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        process = subprocess.Popen([sys.executable, "-c", _IN_PROCESS], **pipes)
        self.processes[worker.id] = process

        def attend():
            reply, _ = process.communicate(pickle.dumps((worker, self.context.job.call)))
            died = WorkerExited(worker.id, 0, HOST_FAILURE, lost="the actor died")
            self.context.report(pickle.loads(reply) if reply else died)

        threading.Thread(target=attend).start()

    def stop(self, workers, number, grace):
        for each in workers:
            self.stopped.add(each.id)
            if each.id in self.processes:
                self.processes[each.id].kill()
            self.context.report(WorkerReleased(each.id))


class Tasks(AgentProvider):
    """As with Spark, each task dials the driver, and is an agent with one slot."""

    loopback = True
    lost_reason = "its task was killed"

    def __init__(self, machines):
        listener, endpoints = addresses.listen(Settings.load(), remote=False, local=True)
        super().__init__(listener, b"secret")
        self.machines, self.arrived, self.processes = machines, set(), []
        token = addresses.JoinToken(endpoints, b"secret", None, None)
        for number in range(len(machines)):
            self.processes.append(subprocess.Popen([sys.executable, "-c", _TASK], stdin=-1))
            with self.processes[-1].stdin as pipe:
                pickle.dump((token, number), pipe)
        eventually(lambda: len(self.arrived) == len(machines))

    def on_message(self, channel, message: Message):
        self.adopt(str(message.size), channel)
        self.arrived.add(message.size)

    def discover(self):
        return {str(n): 1 for n in sorted(self.arrived, key=lambda n: (self.machines[n], n))}

    def locate(self, host, slot):
        machine = self.machines[int(host)]
        return machine, self.machines[: int(host)].count(machine)

    def close(self):
        super().close()
        for process in self.processes:
            process.wait(DEADLINE)


def run(provider, fn, n, **options):
    job = Job(n=n, command=calls.worker_command(), call=calls.dump_call(fn), **options)
    return results(run_job(job, provider))


def init_again_without_worker_0():
    with commlib.init() as comm:
        comm.barrier()
    if os.environ["COMMLIB_WORKER"] == "0":
        os._exit(1)
    with commlib.init() as comm:
        return comm.allgather_object(int(os.environ["COMMLIB_WORKER"]))


def fail_on_rank_1():
    try:
        with commlib.init() as comm:
            comm.barrier()
            if comm.rank == 1:
                raise KeyError("label")
            comm.barrier()
    except KeyError:
        time.sleep(0.3)  # So that the consequence is reported first.
        raise


def test_results_come_from_the_last_members(caplog):
    provider = Actors(a=2, b=1, broken=1)
    scaling = Scaling(n=3, min_np=2, cooldown=(600, 600))
    assert run(provider, init_again_without_worker_0, 3, scaling=scaling) == [[1, 2], [1, 2]]
    assert provider.stopped == {0, 1, 2, 3}
    assert "worker 0 (rank 0) on a was lost: the actor died" in caplog.text
    assert "cannot start ranks on broken: OSError('no room')" in caplog.text


@FIXED_AND_ELASTIC
@pytest.mark.parametrize("provider", [lambda: Actors(a=2), lambda: Tasks("aa")])
def test_every_kind_of_job_reports_the_cause_and_the_flight_records(provider, scaling):
    with pytest.raises(commlib.RankError, match="in fail_on_rank_1") as caught:
        run(provider(), fail_on_rank_1, 2, scaling=scaling)
    assert (caught.value.rank, repr(caught.value.__cause__)) == (1, "KeyError('label')")
    assert caught.value.__notes__ == [
        "the ranks diverged at collective #2:",
        "  rank 0  failed in #2 barrier",
        "  rank 1  finished #1 barrier",
    ]


def test_a_process_that_lives_on_leaves_its_training_session():
    def leave_early():
        import atexit

        from commlib.training import basics

        basics.init()
        # This runs after the call, and before the exit handler that would end the session.
        atexit.register(lambda: os._exit(3) if basics.is_initialized() else None)

    provider = Actors(a=1)
    provider.stop = lambda workers, *_: provider.context.report(WorkerReleased(workers[0].id))
    assert run(provider, leave_early, 1) == [None]
    assert provider.processes[0].returncode == 0


def test_too_few_slots_time_out():
    provider = Actors(a=1)
    with pytest.raises(commlib.CommTimeoutError, match="of the 2 slots"):
        run(provider, print, 2, scaling=Scaling(n=2, timeout=0.3))
    assert not provider.processes


def test_no_rank_starts_if_a_host_misses_the_start_timeout():
    class Slow(Actors):
        def connect(self, host):
            if host != "b":
                super().connect(host)

    provider = Slow(a=1, b=2)
    with pytest.raises(commlib.CommTimeoutError, match=r"^b was not ready within") as caught:
        run(provider, print, 3, start_timeout=0.2)
    assert (caught.value.ranks, provider.processes) == ([1, 2], {})


class Unreliable(Actors):
    """Host b cannot be reached the first `failures` times."""

    def __init__(self, failures, **hosts):
        super().__init__(**hosts)
        self.failures = failures

    def connect(self, host):
        if host == "b" and self.failures:
            self.failures -= 1
            return self.context.report(HostLost(host, "no route"))
        return super().connect(host)


def world_size():
    """As a script of torch.distributed's, it never calls `init`."""
    return os.environ["WORLD_SIZE"]


def test_a_host_that_never_started_is_not_the_cause_of_how_an_elastic_job_ends():
    scaling = Scaling(n=2, min_np=1)
    assert run(Unreliable(1, a=1, b=1), world_size, 2, scaling=scaling) == ["1"]
    with pytest.raises(commlib.RankError, match="ZeroDivisionError"):
        run(Unreliable(1, a=1, b=1), lambda: 1 / 0, 2, scaling=scaling)


def test_the_first_workers_wait_until_they_are_the_minimum():
    scaling = Scaling(n=2, cooldown=(0.1, 0.1))
    assert run(Unreliable(2, a=1, b=1), world_size, 2, scaling=scaling) == ["2", "2"]

    provider = Unreliable(1, a=1, b=1)
    with pytest.raises(commlib.CommTimeoutError, match="has 1 of the 2 workers"):
        run(provider, world_size, 2, scaling=Scaling(n=2, timeout=0.5, cooldown=(600, 600)))
    assert not provider.processes


def test_a_job_that_never_calls_init_gets_no_later_workers(tmp_path):
    class Growing(Actors):
        def discover(self):
            if self.processes:
                self.hosts = {"a": 1, "b": 1}
                self.offers += 1
            if self.offers > 1:
                (tmp_path / "offered").touch()
            return self.hosts

    def wait_for_the_offer():
        while not (tmp_path / "offered").exists():
            time.sleep(0.05)
        return world_size()

    provider = Growing(a=1)
    provider.offers = 0
    assert run(provider, wait_for_the_offer, 1, scaling=Scaling(n=1)) == ["1"]


def test_ranks_go_machine_by_machine_where_a_machine_has_several_agents():
    def place():
        names = "LOCAL_RANK", "LOCAL_WORLD_SIZE", "HOROVOD_HOSTNAME", "GIVEN"
        with commlib.init() as comm:
            return *map(os.environ.get, names), int(comm.allreduce(np.array(comm.rank)))

    assert run(Tasks("aba"), place, 3, env={"GIVEN": "a b"}, bind=False) == [
        ("0", "2", "a", "a b", 3),
        ("1", "2", "a", "a b", 3),
        ("0", "1", "b", "a b", 3),
    ]


def test_a_killed_agent_is_named_and_fails_the_init_of_the_others():
    def kill_agent():
        if os.environ["RANK"] == "1":
            os.kill(os.getppid(), signal.SIGKILL)
            time.sleep(100)
        commlib.init()

    with pytest.raises(commlib.RankError, match=r"^rank 1 on b .*was lost: its task was killed"):
        run(Tasks("ab"), kill_agent, 2)


def test_another_thread_can_cancel_a_job(tmp_path):
    link, cancel = tmp_path / "pid", threading.Event()
    job = Job(n=1, command=["sh", "-c", f"ln -s $$ {link}; exec sleep 100"])
    with ThreadPoolExecutor() as threads:
        future = threads.submit(run_job, job, LocalProvider(job), cancel)
        eventually(link.is_symlink)
        cancel.set()
        assert future.result(DEADLINE).cause is Cause.CANCELLED
    assert not state_of(int(os.readlink(link)))


def test_an_error_of_the_provider_leaves_no_worker(tmp_path):
    class Failing(LocalProvider):
        def poll(self, now):
            if link.is_symlink():
                raise KeyError("the cluster has gone")

    link = tmp_path / "pid"
    job = Job(n=1, command=["sh", "-c", f"ln -s $$ {link}; exec sleep 100"])
    with pytest.raises(KeyError):
        run_job(job, Failing(job))
    assert not state_of(int(os.readlink(link)))


def test_a_request_that_cannot_be_sent_to_an_agent_fails_the_job(monkeypatch):
    monkeypatch.setattr(message, "MAX_SIZE", 1 << 16)
    job = Job(n=1, command=["true"], env={"LARGE": "x" * message.MAX_SIZE})
    result = run_job(job, LocalProvider(job))
    assert result.status == HOST_FAILURE
    assert "a control message is limited to" in result.summary()[-1]


def test_a_local_agent_that_is_dropped_kills_its_workers_and_is_replaced(tmp_path):
    link, events = tmp_path / "pid", queue.SimpleQueue()
    job = Job(n=1)
    with closing(LocalProvider(job)) as provider, closing(Server()) as server:
        listener, endpoints = provider.listen(job.settings())
        server.listen(listener, b"secret")
        token = addresses.JoinToken(endpoints, b"secret", None, None)
        provider.open(JobContext(job, token, events.put, None))
        provider.connect("here")
        assert isinstance(events.get(timeout=DEADLINE), HostReady)
        command = ["sh", "-c", f"ln -s $$ {link}; exec sleep 100"]
        provider.start(WorkerSpec(1, "here", 0, 1, command, False))
        assert isinstance(events.get(timeout=DEADLINE), WorkerStarted)
        eventually(link.is_symlink)
        provider.drop("here")
        eventually(lambda: not state_of(int(os.readlink(link))))
        provider.connect("here")
        assert isinstance(events.get(timeout=DEADLINE), HostReady)


def test_an_idle_local_agent_is_polled_only_for_its_heartbeats():
    with closing(Channel(os.pipe())) as channel:
        agent = AgentConnection("here", channel)
        agent.poll(0.0)
        assert [agent.needs_poll(now) for now in (0.2, 1.0)] == [False, True]
        agent.stop([0], None, 0)
        assert agent.needs_poll(0.2)


def test_cancelling_a_login_does_not_wait_for_ssh(monkeypatch, tmp_path):
    monkeypatch.setattr(login, "_SECONDS_TO_EXIT", 600)
    link, outcomes, watchdog = tmp_path / "pid", [], Watchdog()
    # The login sees its output end, and then waits for the exit status.
    argv = ["sh", "-c", f"exec >&-; sleep 0.2; ln -s $$ {link}; exec sleep 600"]
    with ThreadPoolExecutor() as threads, ExitStack() as stack:
        stack.callback(watchdog.dismiss)
        attempt = stack.enter_context(closing(login.Login(argv, b"", watchdog, outcomes.append)))
        eventually(link.is_symlink)
        stack.callback(os.kill, int(os.readlink(link)), signal.SIGKILL)
        threads.submit(attempt.cancel).result(DEADLINE)
    assert not outcomes


def test_a_rank_that_is_lost_but_never_heard_of_is_blamed():
    def lose():
        raise commlib.PeerLostError("rank 1 is silent", [1])

    failure = WorkerFailure.raised(0, "first", worker.attempt(lose))
    assert isinstance(rank_error(failure).__cause__, commlib.PeerLostError)
    error = rank_error(root_cause_first([failure], {1: "second", 2: "third"})[0])
    assert error.rank == 1
    assert str(error).startswith("second was still running when rank 0 lost it")


def test_no_repr_shows_the_secret():
    spec = WorkerSpec(0, "here", 0, 1, ["true"], False, {"COMMLIB_SECRET": "hush"})
    assert "hush" not in repr((spec, start_message(spec, "none", False)))
    assert "hush" not in repr(addresses.JoinToken([], b"hush", None, None))


def test_only_the_receiver_can_open_a_sealed_token():
    token, receiver = addresses.JoinToken.new([], Settings()), keys.KeyPair()
    on_the_wire = pickle.dumps(token.seal(receiver.public))
    assert token.secret not in on_the_wire
    assert pickle.loads(on_the_wire).unseal(receiver) == token
    with pytest.raises(commlib.CommError, match="meant for another process"):
        pickle.loads(on_the_wire).unseal(keys.KeyPair())


def test_machines_that_share_a_host_name_get_names_of_their_own():
    names = MachineNames()
    machines = [("a", "first"), ("a", "second"), ("b", "third"), ("a", "first")]
    assert [names.name(*each) for each in machines] == ["a", "a-2", "b", "a"]
