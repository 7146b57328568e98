"""The scenarios of this folder's C++ files."""

import re
from pathlib import Path

import pytest


def scenarios_in(file):
    return re.findall(r'const Scenario \w+\(\s*"(\w+)"', Path(__file__).with_name(file).read_text())


@pytest.mark.parametrize("size", [1, 2, 5])
@pytest.mark.parametrize("scenario", scenarios_in("calls.cpp") + scenarios_in("messages.cpp"))
def test_calls(core, programs, scenario, transport, size):
    assert core.run(programs / "scenarios", scenario, transport, size) == "passed\n"


# Which of these a job takes by default depends on its processor, its cores and its sizes.
DATA_PATHS = {
    "direct reads": ("shm", {"THRESHOLDS": "shm_direct=4096,shm_ride=64"}),
    "staging": ("shm", {"THRESHOLDS": f"shm_direct={2**40},shm_step=16384,shm_piece=16384"}),
    "direct messages beside TCP": ("mixed", {"THRESHOLDS": "shm_direct=4096"}),
    "ring and chain": ("tcp", {"THRESHOLDS": "ring_cell=64,chain_broadcast=64,ride_total=1024"}),
    "halving and tree": ("tcp", {"THRESHOLDS": f"ring_cell={2**23},chain_broadcast={2**30}"}),
    "stripes": ("mixed", {"STREAMS": "3"}),
}


@pytest.mark.parametrize("size", [2, 5])
@pytest.mark.parametrize("path", DATA_PATHS)
def test_each_data_path(core, programs, path, size):
    way, variables = DATA_PATHS[path]
    for scenario in ("collectives", "layouts", "parts", "messages", "empty"):
        assert core.run(programs / "scenarios", scenario, way, size, env=variables) == "passed\n"


@pytest.mark.parametrize("seeds", [1, pytest.param(20, marks=pytest.mark.thorough)])
@pytest.mark.parametrize(("way", "size"), [("shm", 2), ("shm", 3), ("shm", 4), ("mixed", 5)])
def test_a_mix_of_calls_on_mapped_memory(core, programs, way, size, seeds):
    variables = {"SEEDS": str(seeds)}
    done = core.run(programs / "scenarios", "mix", way, size, env=variables, seconds=600)
    assert done == "passed\n"


@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize("scenario", scenarios_in("failures.cpp"))
def test_failures(core, programs, scenario, transport, size):
    assert core.run(programs / "scenarios", scenario, transport, size) == "passed\n"


@pytest.mark.parametrize(
    ("scenario", "way"),
    [
        *(
            (name, way)
            for name in ("failed_allocations", "sender_closes")
            for way in ("shm", "tcp")
        ),
        # These take for granted that a thread runs within a few tenths of a second.
        pytest.param("own_limit", "shm", marks=pytest.mark.silence),
        pytest.param("timeout", "shm", marks=pytest.mark.silence),
    ],
)
def test_injected_faults(core, programs, scenario, way):
    if core.sanitizer:
        pytest.skip("the sanitizers need operator new and clock_gettime for themselves")
    assert core.run(programs / "injected_faults", scenario, way, 2) == "passed\n"


def test_each_kernel(core, programs):
    kernels = core.run(programs / "scenarios").split()
    assert "portable" in kernels
    for kernel in kernels:
        assert core.run(programs / "scenarios", "kernels", "shm", 3, kernel) == "passed\n"
