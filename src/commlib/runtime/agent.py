"""The launcher's representative on another host. It lives as long as its link does."""

import fcntl
import os
import queue
import select
import signal
from contextlib import closing, suppress
from typing import Any

from commlib.errors import CommError
from commlib.runtime import addresses
from commlib.runtime.call import Call
from commlib.runtime.events import HOST_TROUBLE, Exit
from commlib.runtime.limits import allow_files
from commlib.runtime.link import GREETING, PROTOCOL, WINDOW, Link, Message, Say
from commlib.runtime.order import Order
from commlib.runtime.ranks import LocalRanks, why_not_started

_READ_SIZE = 1 << 16
_FIRST_PATIENCE = 60.0
_LEFTOVER_NAP = 0.1


class _Agent:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._ranks = LocalRanks(self._on_exit)
        self._exits: queue.SimpleQueue[Exit] = queue.SimpleQueue()
        self._running: set[int] = set()
        self._lingering = False  # The ranks have ended, but perhaps not all that they started.
        self._suspended = False
        self._finished = False
        self._call: Call | None = None
        self._outputs: dict[int, tuple[int, int]] = {}  # A pipe's rank, and 0 or 1 for out or err.
        self._untaken = 0
        self._stdin: int | None = None
        self._input = bytearray()
        self._input_ended = False

    def serve(self) -> None:
        """Return when the job is over or the launcher is gone, and no rank is left either way."""
        with closing(self._ranks):
            while self._launcher_is_there() and not self._finished:
                self._step()
        if self._finished:
            self._report_the_rest()

    def _launcher_is_there(self) -> bool:
        # After Ctrl-Z the launcher is as silent as the ranks are.
        link = self._link
        return not link.ended and (self._suspended or link.silence < link.patience)

    def _step(self) -> None:
        watched = dict.fromkeys(self._outputs if self._untaken < WINDOW else (), select.POLLIN)
        if self._stdin is not None and self._input:
            watched[self._stdin] = select.POLLOUT
        for pipe in self._link.step(watched, _LEFTOVER_NAP if self._lingering else 1.0):
            if pipe in self._outputs:
                self._forward(pipe, _READ_SIZE)
        for message in self._link.messages():
            self._obey(message)
        self._feed_stdin()
        self._report_exits()
        self._report_if_idle()

    def _obey(self, message: Message) -> None:
        kind, fields, payload = message
        if kind is Say.PREPARE:
            self._prepare(fields)
        elif kind is Say.CALL and self._call is not None:
            self._call.request.write(payload)
        elif kind is Say.START:
            self._start(Order.from_fields(fields))
        elif kind is Say.TAKEN:
            self._untaken -= fields["size"]
        elif kind is Say.INPUT:
            self._input += payload
            self._input_ended = not payload
        elif kind is Say.SIGNAL:
            self._suspended = fields["number"] == signal.SIGSTOP
            self._ranks.send(fields["number"])
        elif kind is Say.REBIND:
            self._ranks.rebind(**fields)
        elif kind is Say.FINISH:
            self._finished = True

    def _prepare(self, fields: Any) -> None:
        self._link.patience = fields["patience"]
        allow_files(len(fields["ranks"]))
        try:
            self._call = Call(fields["ranks"]) if fields["call"] else None
            route = addresses.probe(addresses.JoinToken.from_fields(fields["request"]))
        except (CommError, OSError) as error:
            self._link.send(Say.FAILED, message=str(error), status=HOST_TROUBLE)
        else:
            self._link.send(Say.READY, **route._asdict())

    def _start(self, order: Order) -> None:
        stdin, self._stdin = os.pipe()
        os.set_blocking(self._stdin, False)
        try:
            self._ranks.start(order, self._open_outputs, self._call, stdin)
        except OSError as error:
            message, status = why_not_started(error, order.command[0])
            self._link.send(Say.FAILED, message=message, status=status)
        finally:
            os.close(stdin)
        self._running = set(self._ranks.pids)
        self._link.send(Say.STARTED, pids=list(self._ranks.pids.items()))

    def _open_outputs(self, rank: int) -> tuple[int, int]:
        (out, stdout), (err, stderr) = os.pipe(), os.pipe()
        for which, pipe in enumerate((out, err)):
            os.set_blocking(pipe, False)
            self._outputs[pipe] = rank, which
        return stdout, stderr

    def _forward(self, pipe: int, size: int) -> None:
        with suppress(BlockingIOError):
            data = os.read(pipe, size)
            rank, which = self._outputs[pipe]
            self._link.send(Say.OUTPUT, data, rank=rank, which=which)
            self._untaken += len(data)
            if not data:
                del self._outputs[pipe]
                os.close(pipe)

    def _feed_stdin(self) -> None:
        if self._stdin is None:
            return
        # If rank 0 has closed its end, nothing more is taken, and the launcher stops reading.
        try:
            if self._input:
                size = os.write(self._stdin, self._input)
                del self._input[:size]
                self._link.send(Say.TAKEN, size=size)
        except BlockingIOError:
            return
        except BrokenPipeError:
            self._input.clear()
            self._input_ended = True
        if self._input_ended and not self._input:
            os.close(self._stdin)
            self._stdin = None

    def _on_exit(self, exit: Exit) -> None:
        self._exits.put(exit)
        self._link.wake()

    def _report_exits(self) -> None:
        while not self._exits.empty():
            exit = self._exits.get()
            if self._call is not None:
                reply = self._call.replies[exit.rank].fileno()
                self._link.send_file(Say.REPLY, reply, rank=exit.rank)
            self._running.discard(exit.rank)
            self._lingering = not self._running
            self._report_if_idle()  # First, or the launcher would take the host for one to stop.
            self._link.send(Say.EXIT, **exit._asdict())

    def _report_if_idle(self) -> None:
        if self._lingering and not self._ranks.any_alive():
            self._lingering = False
            self._link.send(Say.IDLE)

    def _report_the_rest(self) -> None:
        self._report_exits()
        # One read empties a pipe. Waiting for its end could take for ever, if a daemon has it.
        for pipe in list(self._outputs):
            self._forward(pipe, fcntl.fcntl(pipe, fcntl.F_GETPIPE_SZ))
        self._link.send(Say.DONE, records=list(self._ranks.records.items()))
        self._link.step({}, 0)
        while self._link.has_unsent and self._launcher_is_there():
            self._link.step({})


def main() -> None:
    reader, writer = os.dup(0), os.dup(1)
    # Nothing else in this process, nor any that it starts, may touch the link.
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    link = Link(reader, writer, _FIRST_PATIENCE, greeted=True)
    link.write(GREETING + PROTOCOL)
    _Agent(link).serve()
