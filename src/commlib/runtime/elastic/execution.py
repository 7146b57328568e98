"""Running an elastic job of the launcher's, from its first process to its last."""

import os
import socket
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from functools import lru_cache

from commlib.rendezvous.elastic_server import ElasticServer
from commlib.rendezvous.secret import new_secret
from commlib.runtime import addresses, environment, signals
from commlib.runtime.call import Call
from commlib.runtime.elastic.discovery import Script, polling
from commlib.runtime.elastic.driver import Driver
from commlib.runtime.elastic.events import Events
from commlib.runtime.elastic.processes import Processes, Site
from commlib.runtime.elastic.verdict import Verdict
from commlib.runtime.events import OutputClosed, Signalled
from commlib.runtime.execution import listen
from commlib.runtime.hosts import Host
from commlib.runtime.job import Job
from commlib.runtime.layout import lay_out
from commlib.runtime.relay import OutputRelay
from commlib.runtime.supervisor import Cause
from commlib.runtime.watchdog import Watchdog


def execute(job: Job, call: Call | None = None) -> Verdict:
    """Run `job`, leaving no process behind. An OSError or a CommError means that it never began."""
    assert job.limits is not None
    settings, events = job.settings(), Events()
    with ExitStack() as stack:
        stack.enter_context(
            signals.intercepted(lambda n: events.put(Signalled(n, time.monotonic())))
        )
        watchdog = Watchdog()
        stack.callback(watchdog.dismiss)
        discover = _discovery(job, watchdog, stack)
        remote = job.discovery_script is not None or list(discover()) != [socket.gethostname()]
        listener, endpoints = listen(settings, remote=remote, local=not remote)
        stack.enter_context(listener)
        secret = settings.secret or new_secret()
        hub = ElasticServer(listener, os.fsencode(secret), events.put)
        hub.serve_job()
        stack.callback(hub.close)

        relay = OutputRelay(0, job.tag, {}, lambda: events.put(OutputClosed()))
        relay.start()
        patient = False
        stack.callback(relay.finish, lambda: patient and not _was_signalled(events))
        request = addresses.JoinToken(endpoints, secret, settings.interface, settings.ports)
        site = Site(job, request, events, relay, call, watchdog)
        with closing(Processes(site)) as processes, polling(discover, events.put):
            env = {environment.SECRET: secret}
            driver = Driver(job.limits, processes, hub, events, env, settings, job.grace)
            verdict = driver.run(job.timeout)
        patient = verdict.cause not in (Cause.SIGNAL, Cause.TIMEOUT)
    if verdict.cause is Cause.FINISHED and relay.unread:
        verdict = Verdict(Cause.CLOSED_OUTPUT)  # The reader left while the last output was shown.
    return verdict._replace(lost_output=relay.lost.summary())


def _discovery(job: Job, watchdog: Watchdog, stack: ExitStack) -> Callable[[], Mapping[str, int]]:
    assert job.limits is not None

    @lru_cache(1)  # Names are looked up again only when they change.
    def slots_of(hosts: Sequence[Host]) -> dict[str, int]:
        layout = lay_out(sum(host.slots for host in hosts), hosts)
        return {share.host: len(share.ranks) for share in layout}

    if job.discovery_script is None:
        here = Host("localhost", job.limits.max_np or job.n)
        return lambda: slots_of(tuple(job.hosts or [here]))
    script = stack.enter_context(
        closing(Script(job.discovery_script, job.slots_per_host, watchdog))
    )
    return lambda: slots_of(tuple(script()))


def _was_signalled(events: Events) -> bool:
    news = (events.get() for _ in range(events.qsize()))
    return any(isinstance(each, Signalled) and each.number in signals.STOPPING for each in news)
