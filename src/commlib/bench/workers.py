"""The ranks of one launch, which stay alive and work when they are asked."""

import contextlib
import hmac
import json
import os
import secrets
import selectors
import socket
import subprocess
import time
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any, Protocol

from commlib.bench import processes, ucx
from commlib.bench.candidates import Candidate, Setting
from commlib.bench.plan import Plan
from commlib.bench.worker.protocol import (
    START_TIMEOUT,
    VARIABLE,
    ConnectInfo,
    UnsupportedError,
    encode,
)
from commlib.errors import CommError
from commlib.runtime.execution import listen
from commlib.settings import Settings

# How often a wait looks whether the launcher has ended. Seldom, to leave the cores to the ranks.
_POLL_SECONDS = 0.25
_SECONDS_TO_END = 5


class WorkersError(Exception):
    """The ranks failed, and must not be asked again. The message says why."""


class Workers(Protocol):
    def ask(self, method: str, timeout: float, /, **arguments: Any) -> list[Any]:
        """Call a method of `worker.rank.Rank` on every rank. The answers come in no order."""

    def pause(self) -> None:
        """Leave the cores to others until the next request."""

    def close(self, *, failed: bool) -> set[str]:
        """End the ranks, and return what UCX says that they used."""


def value_of(reply: dict[str, Any]) -> Any:
    if "error" in reply:
        raise WorkersError(reply["error"])
    if "missing" in reply:
        raise UnsupportedError(reply["missing"])
    return reply["value"]


class LaunchedWorkers:
    """A workers in processes of its own, which connect back to this one."""

    def __init__(self, plan: Plan, candidate: Candidate, setting: Setting) -> None:
        self._polls = candidate.polls
        self._links: list[socket.socket] = []
        with contextlib.ExitStack() as stack:
            self._folder = folder = stack.enter_context(processes.scratch())
            listener, connect_info = _listen(plan, folder)
            stack.enter_context(listener)
            # A TCP store would listen on every address, which only other hosts need.
            store = "env://" if plan.hosts else (folder / "store").as_uri()
            spec = plan.worker_spec(candidate.library, variant=setting.variant, store=store)
            env = {**setting.env, VARIABLE: json.dumps(asdict(connect_info))}
            if plan.transport == "ucx" and not plan.hosts:
                env |= ucx.logging_into(folder)
            command = setting.launcher + processes.worker_command(candidate.python, "serve", spec)
            self._process = processes.start(command, env, folder)
            stack.callback(processes.stop, self._process)
            stack.callback(self._hang_up)
            self._admit(listener, connect_info.token.encode(), plan.ranks)
            listener.close()
            self._stack = stack.pop_all()

    def ask(self, method: str, timeout: float, /, **arguments: Any) -> list[Any]:
        self._tell(encode({"method": method, "arguments": arguments}))
        deadline = time.monotonic() + timeout
        unread = dict.fromkeys(self._links, b"")
        replies: list[dict[str, Any]] = []
        with selectors.DefaultSelector() as selector:
            for link in self._links:
                selector.register(link, selectors.EVENT_READ, link)
            while len(replies) < len(self._links):
                for link in self._ready(selector, deadline, f"no result in {timeout:g} s"):
                    unread[link] += self._receive(link)
                    if unread[link].endswith(b"\n"):
                        selector.unregister(link)
                        replies.append(json.loads(unread[link]))
                        if "error" in replies[-1]:  # The others may wait for that rank for ever.
                            value_of(replies[-1])
        return [value_of(reply) for reply in replies]

    def pause(self) -> None:
        if self._polls:
            self._tell(encode({"method": "pause"}))

    def close(self, *, failed: bool) -> set[str]:
        with self._stack:
            if not failed:
                with contextlib.suppress(WorkersError, subprocess.TimeoutExpired):
                    self.ask("close", _SECONDS_TO_END)
                    self._hang_up()
                    self._process.wait(_SECONDS_TO_END)
            return ucx.usage_logged_in(self._folder)

    def _admit(self, listener: socket.socket, token: bytes, ranks: int) -> None:
        deadline = time.monotonic() + START_TIMEOUT
        late = f"its ranks did not start in {START_TIMEOUT:g} s"
        unproven: dict[socket.socket, bytes] = {}
        with selectors.DefaultSelector() as selector, contextlib.ExitStack() as strangers:
            strangers.callback(_close_all, unproven)
            selector.register(listener, selectors.EVENT_READ, listener)
            while len(self._links) < ranks:
                for link in self._ready(selector, deadline, late):
                    if link is listener:
                        unproven[link := listener.accept()[0]] = b""
                        selector.register(link, selectors.EVENT_READ, link)
                        continue
                    part = b""
                    with contextlib.suppress(OSError):
                        part = link.recv(len(token) - len(unproven[link]))
                    unproven[link] += part
                    if not part or len(unproven[link]) == len(token):
                        selector.unregister(link)
                        if hmac.compare_digest(unproven.pop(link), token):
                            self._links.append(link)
                        else:
                            link.close()

    def _ready(
        self, selector: selectors.BaseSelector, deadline: float, late: str
    ) -> list[socket.socket]:
        # Looked at before the sockets, so that a rank's last words are not missed.
        has_ended, is_late = self._process.poll() is not None, time.monotonic() > deadline
        if ready := selector.select(_POLL_SECONDS):
            return [key.data for key, _ in ready]
        if has_ended:
            raise self._ended()
        if is_late:
            raise WorkersError(late)
        if self._polls:
            self._tell(b"\n")  # For a rank that stopped just after its request came.
        return []

    def _receive(self, link: socket.socket) -> bytes:
        with contextlib.suppress(OSError):
            if data := link.recv(1 << 20):
                return data
        raise self._ended()

    def _ended(self) -> WorkersError:
        self._hang_up()
        with contextlib.suppress(subprocess.TimeoutExpired):
            status = self._process.wait(_SECONDS_TO_END)
            return WorkersError(f"exit status {status}: {processes.last_line(self._folder)}")
        return WorkersError("a rank ended")

    def _tell(self, line: bytes) -> None:
        for link in self._links:
            with contextlib.suppress(OSError):  # Reading then finds that the rank has ended.
                link.sendall(line)

    def _hang_up(self) -> None:
        _close_all(self._links)


def _close_all(links: Iterable[socket.socket]) -> None:
    for link in links:
        link.close()


def _listen(plan: Plan, folder: Path) -> tuple[socket.socket, ConnectInfo]:
    token = secrets.token_hex(16)
    try:
        if not plan.hosts:
            path = os.fspath(folder / "socket")
            return socket.create_server(path, family=socket.AF_UNIX), ConnectInfo(token, path)
        listener, endpoints = listen(Settings.load(), remote=True, local=True)
        return listener, ConnectInfo(
            token, "", [each.host for each in endpoints], endpoints[0].port
        )
    except (OSError, CommError) as error:
        raise WorkersError(f"cannot listen for the ranks: {error}") from None
