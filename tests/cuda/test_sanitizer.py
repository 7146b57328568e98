"""The plugin's kernels under compute-sanitizer."""

import os
import shutil
import sys
from pathlib import Path

import pytest
from harness import DEADLINE, DTYPES
from spawning import COMMLIB

HERE = Path(__file__).parent

MEMCHECK = [
    "--tool=memcheck",
    "--error-exitcode=9",
    # NCCL's kernels would take minutes to instrument, and it makes CUDA calls that may fail.
    "--kernel-name=kns=commlib",
    "--report-api-errors=no",
    # Or else it gives up on a program that is slow to reach its first CUDA call.
    "--launch-timeout=0",
]


def run_kernels(spawn, machine, wrapper=()):
    """Return the finished launcher of two ranks, each of which runs under `wrapper`."""
    program = [sys.executable, HERE / "kernel_calls.py", str(machine.devices)]
    path = os.pathsep.join(filter(None, [str(HERE.parent), os.environ.get("PYTHONPATH")]))
    command = [*COMMLIB, "run", "-n", "2", *wrapper, *program]
    launcher = spawn.start(command, machine.variables | {"PYTHONPATH": path})
    try:
        launcher.wait(2 * DEADLINE)
    finally:
        print(launcher.out[-6000:], launcher.err[-6000:])
    return launcher


def assert_both_finished(launcher):
    assert launcher.returncode == 0
    assert launcher.out.count(f"checked {len(DTYPES)} dtypes") == 2


def test_the_sanitizers_program_runs_on_the_double(spawn, double_machine):
    assert_both_finished(run_kernels(spawn, double_machine))


@pytest.mark.gpu
@pytest.mark.timeout(2 * DEADLINE + 10)
def test_no_kernel_touches_memory_that_it_must_not(spawn, real_machine):
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    path = os.pathsep.join([os.environ["PATH"], str(toolkit)])
    if not (sanitizer := shutil.which("compute-sanitizer", path=path)):
        pytest.skip("compute-sanitizer is not installed")
    launcher = run_kernels(spawn, real_machine, [sanitizer, *MEMCHECK])
    if "Device not supported" in launcher.out:
        pytest.skip("compute-sanitizer does not support this device")
    assert_both_finished(launcher)
    assert launcher.out.count("ERROR SUMMARY: 0 errors") == 2
