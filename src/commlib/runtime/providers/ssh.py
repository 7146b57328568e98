"""Workers on the hosts that the user names. Each other host gets one ssh connection."""

import dataclasses
import functools
import os
import shutil
import socket
import sys
import time
from collections.abc import Mapping
from contextlib import ExitStack

from commlib._rpc import Channel, Endpoint
from commlib._util.deadline import Deadline
from commlib.runtime import addresses, environment, layout, protocol, servers, ssh
from commlib.runtime.discovery import DiscoveryScript
from commlib.runtime.events import HostLost
from commlib.runtime.job import Job
from commlib.runtime.providers.base import WorkerSpec
from commlib.runtime.providers.local import LocalProvider
from commlib.runtime.providers.login import Login
from commlib.runtime.watchdog import Watchdog
from commlib.settings import Settings

# ssh gets this long to end by itself, or sshd would log a broken connection.
_SECONDS_TO_LOG_OUT = 2.0


def provider_for(job: Job) -> LocalProvider:
    """Return the provider of `commlib run`."""
    is_local = job.hosts is None and job.discovery_script is None and job.servers is None
    return LocalProvider(job) if is_local else SshProvider(job)


class SshProvider(LocalProvider):
    """The driver's own host may be among the hosts, and needs no ssh."""

    def __init__(self, job: Job) -> None:
        self._watchdog = Watchdog()
        super().__init__(job)
        self._cleanup = ExitStack()
        self._cleanup.callback(self._watchdog.dismiss)
        self._logins: dict[str, Login] = {}
        self._logging_out: dict[Login, Deadline] = {}
        self._script: DiscoveryScript | None = None
        if job.discovery_script is not None:
            self._script = DiscoveryScript(job.discovery_script, job.slots_per_host, self._watchdog)
            self._cleanup.callback(self._script.close)
        self._slots_of = functools.lru_cache(1)(layout.slots_of)  # A name is slow to look up.

    def listen(self, settings: Settings) -> tuple[socket.socket, list[Endpoint]]:
        if self._script is not None:
            return addresses.listen(settings, remote=True, local=False)
        hosts = list(self.discover())
        hosts += servers.place(hosts, self.job.servers)
        remote = any(host != self.this_host for host in hosts)
        return addresses.listen(settings, remote=remote, local=self.this_host in hosts)

    def discover(self) -> Mapping[str, int]:
        hosts = self._script() if self._script is not None else self.job.hosts
        if hosts is None:
            return super().discover()
        slots = self._slots_of(tuple(hosts))
        return slots if self.job.scaling else layout.first_slots(slots, self.job.n)

    def connect(self, host: str) -> None:
        if host == self.this_host:
            return super().connect(host)
        argv = self.job.ssh.argv(host)
        if shutil.which(argv[0]) is None:
            reason = f"ranks on other hosts need {argv[0]!r}, which is not installed here"
            return self.context.report(HostLost(host, reason))
        script = ssh.script(_working_folder(), environment.interpreter_variables())
        on_login = functools.partial(self._on_login, host)
        self._logins[host] = Login(argv, script, self._watchdog, on_login)

    def progress(self, host: str) -> str:
        return self._logins[host].progress() if host in self._logins else super().progress(host)

    def explain_loss(self, host: str) -> str:
        login = self._logins.get(host)
        return login.explain_end() if login else super().explain_loss(host)

    def heartbeat_timeout(self, host: str) -> float:
        if host == self.this_host:
            return super().heartbeat_timeout(host)
        return self.job.settings().heartbeat_timeout

    def disconnect(self, host: str) -> None:
        if login := self._logins.pop(host, None):
            login.cancel()
            self.drop(host)
            self._logging_out[login] = Deadline(_SECONDS_TO_LOG_OUT if login.has_agent else 0)

    def stdin(self, worker: WorkerSpec) -> protocol.Stdin:
        if worker.host == self.this_host:
            return super().stdin(worker)
        # A function's caller goes on afterwards, and keeps its input.
        wanted = worker.id == 0 and self.job.call is None and sys.__stdin__ is not None
        return "forwarded" if wanted else "none"

    def start(self, worker: WorkerSpec) -> None:
        if worker.host != self.this_host:
            worker = dataclasses.replace(worker, env=self._forwarded | dict(worker.env))
        super().start(worker)

    def poll(self, now: float) -> None:
        super().poll(now)
        self._close_finished_logins()

    def close(self) -> None:
        with self._cleanup:
            try:
                for host in list(self._logins):
                    self.disconnect(host)
                while self._close_finished_logins():
                    time.sleep(0.005)
            finally:
                for login in self._logging_out:
                    self._cleanup.callback(login.close)
                self._logging_out.clear()
                super().close()

    @functools.cached_property
    def _forwarded(self) -> dict[str, str]:
        return environment.forwarded(self.job.forward)

    def _on_login(self, host: str, outcome: Channel | str) -> None:
        if isinstance(outcome, str):
            self.context.report(HostLost(host, outcome))
        else:
            self.attach(host, outcome)
            self.prepare(host)

    def _close_finished_logins(self) -> bool:
        """Return whether any is still logging out."""
        for login, deadline in list(self._logging_out.items()):
            if not login.process or login.process.exit_code() is not None or deadline.expired:
                del self._logging_out[login]
                login.close()
        return bool(self._logging_out)


def _working_folder() -> str:
    # As the user knows it: a link such as /home/me/work may lead elsewhere on each host.
    typed = os.environ.get("PWD", "")
    if os.path.isabs(typed) and os.path.exists(typed) and os.path.samefile(typed, "."):
        return typed
    return os.getcwd()
