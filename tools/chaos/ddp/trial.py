"""Runs one plan of a job that goes on with `shrink`, with ranks that are started by hand."""

import faulthandler
import multiprocessing
import os
import socket
import tempfile
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection
from pathlib import Path

from tools.chaos.ddp import rank
from tools.chaos.ddp.checks import problems_in
from tools.chaos.ddp.plan import Plan
from tools.chaos.trial import HANG_SECONDS

# Forks of one warm process need not import PyTorch.
_PROCESSES = multiprocessing.get_context("forkserver")


def run(plan: Plan) -> list[str]:
    """Return what went wrong, followed by the evidence. A good run gives nothing."""
    _PROCESSES.set_forkserver_preload(["torch._dynamo", __name__])
    with tempfile.TemporaryDirectory(prefix="commlib-chaos-") as name:
        folder = Path(name)
        try:
            problems = problems_in(plan, _results(plan, folder))
        except ChildProcessError as error:
            problems = [str(error)]
        return problems and problems + [
            f"{log.stem}: {line}"
            for log in sorted(folder.glob("*.log"))
            for line in log.read_text(errors="replace").splitlines()[-30:]
        ]


def _results(plan: Plan, folder: Path) -> list[rank.Result]:
    with ExitStack() as stack:
        # Bound but not listening: rank 0 can use the port, and nobody else is given it.
        port = stack.enter_context(socket.socket())
        port.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        port.bind(("127.0.0.1", 0))
        ranks = []
        for number in range(plan.size):
            ours, theirs = _PROCESSES.Pipe(duplex=False)
            arguments = plan, number, port.getsockname()[1], folder, theirs
            process = _PROCESSES.Process(target=_serve, args=arguments)
            process.start()
            theirs.close()
            stack.callback(process.join, HANG_SECONDS)
            stack.callback(process.kill)
            ranks.append((process, ours))

        results = []
        for number in plan.survivors:
            process, pipe = ranks[number]
            if pipe.poll(HANG_SECONDS):
                with suppress(EOFError):
                    results.append(pipe.recv())
                process.join(HANG_SECONDS)
            if process.exitcode != 0:
                fate = "hangs" if process.exitcode is None else f"ended with {process.exitcode}"
                raise ChildProcessError(f"rank {number} {fate}")
        return results


def _serve(plan: Plan, number: int, port: int, folder: Path, pipe: Connection) -> None:
    os.dup2(os.open(folder / f"rank{number}.log", os.O_WRONLY | os.O_CREAT), 2)
    for name in [name for name in os.environ if name.startswith("COMMLIB_")]:
        del os.environ[name]
    os.environ.update(plan.variables, RANK=str(number), WORLD_SIZE=str(plan.size))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    # Shows where a job hangs, shortly before it is given up.
    faulthandler.dump_traceback_later(HANG_SECONDS - 5)
    pipe.send(rank.work(plan, number))
