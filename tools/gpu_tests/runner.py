"""Runs one stage within its time: the build, unless that is done, and then its tests."""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from tools.gpu_tests import build, host, process
from tools.gpu_tests.results import Result
from tools.gpu_tests.stages import Stage, files_of

ROOT = Path(__file__).parents[2]
#: With the time that stopping a command may take, a stage ends within eight minutes.
STAGE_SECONDS = 465.0
#: How long a test waits for its ranks. It then shows their stacks, so pytest's limit is longer.
TEST_SECONDS = 60
_SECONDS_FOR_STACKS = 25

Write = Callable[[str], None]


@dataclass
class Runner:
    #: Holds the build.
    folder: Path
    #: Gets a log for each stage, and the benchmarks' figures.
    logs: Path
    pytest_arguments: Sequence[str] = ()
    seconds: float = STAGE_SECONDS
    tests: Path = ROOT / "tests"
    _built: bool | None = field(default=None, init=False)

    def run(self, stage: Stage, write: Write) -> Result:
        result, start = Result(stage.name), time.monotonic()
        try:
            self._run(stage, result, start + self.seconds, write)
        except host.NoGpuError as error:
            result.problem = str(error)
        result.seconds = time.monotonic() - start
        return result

    def _run(self, stage: Stage, result: Result, deadline: float, write: Write) -> None:
        try:
            gpus = host.gpu_architectures()
        except host.NoGpuError:
            if stage.patterns:
                raise
            gpus = []
        write(f"GPUs: {', '.join(gpus) or 'none'}\n{sys.executable}: {host.describe_packages()}\n")
        with self._importing(stage.imports, deadline):
            if self._built is None:
                self._built = self._build(gpus, deadline, write)
        if not stage.patterns:
            result.tests["the build"] = ("passed" if self._built else "failed"), ""
        if not self._built:
            result.problem = "the build failed"
        elif stage.patterns:
            self._test(stage, result, deadline, write)

    def _variables(self) -> dict[str, str]:
        return {**os.environ, **build.python_variables(self.folder)}

    def _build(self, gpus: Sequence[str], deadline: float, write: Write) -> bool:
        command = [sys.executable, "-m", build.__name__, str(ROOT), str(self.folder)]
        env = self._variables() | build.build_variables(gpus)
        status = process.run(command, env, ROOT, deadline, write)
        if status is None:
            write(f"\nThe build did not end in {self.seconds:g} s.\n")
        return status == 0

    @contextlib.contextmanager
    def _importing(self, modules: Sequence[str], deadline: float) -> Iterator[None]:
        """Import modules meanwhile. One that is missing is for the tests to report."""
        deadline, children = min(deadline, time.monotonic() + TEST_SECONDS), []
        with contextlib.ExitStack() as stack:
            for module in modules:
                command = [sys.executable, "-c", f"import {module}"]
                silent = subprocess.DEVNULL
                child = subprocess.Popen(
                    command, env=self._variables(), stdout=silent, stderr=silent
                )
                children.append(stack.enter_context(child))
                stack.callback(child.kill)
            yield
            with contextlib.suppress(subprocess.TimeoutExpired):
                for child in children:
                    child.wait(max(0, deadline - time.monotonic()))

    def _test(self, stage: Stage, result: Result, deadline: float, write: Write) -> None:
        defaults = {"TEST_DEADLINE": str(TEST_SECONDS), "NCCL_DEBUG": "WARN"}
        env = defaults | self._variables() | {"TEST_NEEDS_GPU": "1", "OUT": str(self.logs)}
        # The host's other plugins would slow the start, or clash with our options.
        env["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
        limit = float(env["TEST_DEADLINE"]) + _SECONDS_FOR_STACKS
        with tempfile.NamedTemporaryFile() as outcomes:
            command = [sys.executable, "-m", "pytest", "-m", "gpu", "--verbose", "--tb=short"]
            command += ["-p", "tools.gpu_tests.recorder", f"--outcomes={outcomes.name}"]
            command += ["-p", "pytest_timeout", f"--timeout={limit}", "-p", "no:cacheprovider"]
            command += ["--no-summary", "--continue-on-collection-errors"]
            command += ["--capture=no"] * stage.prints
            if stage.workers > 1 and host.version_of("pytest-xdist"):
                command += ["-p", "xdist.plugin", f"-n{stage.workers}", "--dist=loadgroup"]
            command += [*self.pytest_arguments, *map(str, files_of(stage, self.tests))]
            status = process.run(command, env, ROOT, deadline, write)
            result.read(Path(outcomes.name))
        if status is None:
            result.problem = f"it was stopped after {self.seconds:g} s"
        elif status and not result.count("failed"):
            result.problem = f"pytest ended with status {status}"
